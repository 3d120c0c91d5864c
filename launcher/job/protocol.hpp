// What `roundel run` and the supervisor of each rank say to each other, over one TCP connection:
//
//   launcher                supervisor
//                    <-     kKnock
//   kGreeting        ->                        proves who it is, before the secret is sent
//                    <-     kSecret, kHello
//   kStart           ->                        once every rank has said hello
//   kSignal          ->
//   kNewHosts        ->
//   kWindDown        ->                        the job has failed, so end the rank
//                    <-     kOutput, kErrors, kMilestone, kNote, kWaiting, kExit
//                    <-     end of data        once nothing of the rank is left
//   end of data      ->                        once that holds for all
//
// The MPI launcher only starts the supervisors. mpirun, srun and jsrun differ in how they treat odd
// arguments, signals, partial lines and exit statuses, so all of those go over this connection.
//
// Output travels as raw bytes. Hello, Start and RankExit are MessagePack, and their decode() throws
// LaunchError for a body that is malformed.
#pragma once

#include "launcher/plan/layout.hpp"
#include "launcher/system/process.hpp"

namespace roundel::launcher {

/// The first byte of a message.
enum class MessageKind : char {
  // An empty first message from the client. If the listen backlog overflows, the server's kernel
  // may drop a connection that the client sees as established. TCP recovers from that only if the
  // client has data to retransmit.
  kKnock = 'C',
  kGreeting = 'G',
  kSecret = 'P',
  kHello = 'H',
  kStart = 'S',
  kSignal = 'K',
  kNewHosts = 'N',
  kWindDown = 'W',  // the body is the milliseconds until a rank that has no work is killed
  kOutput = 'O',
  kErrors = 'E',
  kMilestone = 'M',
  kNote = 'T',     // a message for the user about the rank
  kWaiting = 'A',  // the supervisor is still giving the rank time
  kExit = 'X',
  kDisconnected = 'D',  // stands for a supervisor's end of data, within the launcher and its relays
};

/// One framed message. A plain value.
struct Message {
  MessageKind kind;
  std::string body;
};

/// The bytes of a message: one for its kind, four for its size, and then its body.
std::string framed(MessageKind kind, std::string_view body);

/// What a client needs to reach the launcher's Listener and to authenticate. It travels in the
/// environment, which other users cannot read. A plain value.
struct ConnectInfo {
  static constexpr const char* kVariable = "_ROUNDEL_INVITATION";

  std::string greeting;
  std::string secret;
  int port = 0;
  Words addresses;

  [[nodiscard]] std::string text() const;
  static std::optional<ConnectInfo> parse(std::string_view text);
};

/// 128 random bits in hexadecimal: unguessable, and safe in a file's name.
std::string random_token();

/// The body of kHello, in which a supervisor says which rank and host it is. A plain value.
struct Hello {
  /// The variable that names a file which the launcher has put in the state folder. A supervisor
  /// that cannot see the file sets `lacks_shared_folder`.
  static constexpr const char* kProbeVariable = "_ROUNDEL_PROBE";

  std::string version;
  int rank = 0;
  int size = 0;
  std::string host;
  int free_port = 0;  // for MASTER_PORT; only rank 0 sends one
  Hardware hardware;  // only in a survey, a launch that just asks the hosts for their hardware
  bool lacks_shared_folder = false;

  [[nodiscard]] std::string encode() const;
  static Hello decode(std::string_view body);
};

/// The body of kStart: the command to run, and how to run it. A plain value.
struct Start {
  Words command;  // empty in a survey
  std::string folder;
  Environment variables;
  Words unset;  // variables to remove, which the MPI launcher may have set by itself
  std::vector<int> gpus;
  bool shares_cores = true;
  int allotted_cpus = 0;
  int grace_seconds = 0;
  int columns = 80;
  int rows = 24;
  bool errors_go_to_terminal = false;
  std::string preload{};     // an entry at the start of LD_PRELOAD that is for mpirun alone
  std::string rendezvous{};  // as in LaunchInfo

  [[nodiscard]] std::string encode() const;
  static Start decode(std::string_view body);
};

/// The body of kExit: how a rank or a trial ended. A plain value.
struct RankExit {
  Exit exit;
  /// Whether something other than the launcher had told it to end.
  bool was_interrupted = false;

  [[nodiscard]] std::string encode() const;
  static RankExit decode(std::string_view body);
};

/// Sends and receives messages on a socket.
class Connection {
 public:
  static constexpr std::size_t kLongestBody = 64 << 20;

  Connection() = default;
  explicit Connection(Descriptor socket) : socket_(std::move(socket)) {}

  [[nodiscard]] const Descriptor& socket() const { return socket_; }
  [[nodiscard]] bool is_open() const { return socket_.is_open(); }
  /// Whether the peer has closed its side, the socket has failed, or a message was too long.
  [[nodiscard]] bool has_ended() const { return has_ended_; }

  /// Blocks while the socket's buffer is full. A failure shows as has_ended(), after a read().
  void send(MessageKind kind, std::string_view body) const;
  void end_sending() const;

  /// Call this when the socket is readable, and then next() until it gives nothing.
  void read();
  /// Takes the next whole message, if one has arrived. A body of over `most_bytes` ends the
  /// connection.
  std::optional<Message> next(std::size_t most_bytes = kLongestBody);

 private:
  Descriptor socket_;
  std::string received_;
  std::size_t taken_ = 0;
  bool has_ended_ = false;
};

}  // namespace roundel::launcher
