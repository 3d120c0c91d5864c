// What `roundel run` and the supervisor of each rank say to each other, over one TCP connection:
//
//   launcher                supervisor
//   kGreeting        ->                        so that the secret goes to nobody else
//                    <-     kSecret, kHello
//   kStart           ->                        once every rank has said hello
//   kSignal          ->
//   kNewHosts        ->
//                    <-     kOutput, kErrors, kMilestone, kExit
//                    <-     end of data        once nothing of the rank is left
//   end of data      ->                        once that holds for all
//
// The driver only starts the supervisors. Each kind has its own ways with odd arguments, signals,
// partial lines and exit statuses, and so none of those goes through it.
#pragma once

#include "launcher/plan/layout.hpp"
#include "launcher/system/process.hpp"

namespace roundel::launcher {

enum class MessageKind : char {
  kGreeting = 'G',
  kSecret = 'P',
  kHello = 'H',
  kStart = 'S',
  kSignal = 'K',
  kNewHosts = 'N',
  kOutput = 'O',
  kErrors = 'E',
  kMilestone = 'M',
  kExit = 'X',
};

// All that follows are plain values, apart from Connection.

struct Message {
  MessageKind kind;
  std::string body;
};

/// How a supervisor finds the launcher. It travels in the environment, which others cannot read.
struct Invitation {
  static constexpr const char* kVariable = "_ROUNDEL_INVITATION";

  std::string greeting;
  std::string secret;
  int port = 0;
  Words addresses;

  [[nodiscard]] std::string text() const;
  static std::optional<Invitation> parse(std::string_view text);
};

/// Unguessable, and safe in a file's name.
std::string random_token();

struct Hello {
  /// Names a file that the launcher has put in a folder which all hosts must share.
  static constexpr const char* kProbeVariable = "_ROUNDEL_PROBE";

  std::string version;
  int rank = 0;
  int size = 0;
  std::string host;
  int free_port = 0;  // from rank 0
  Shape shape;        // in a survey
  bool lacks_shared_folder = false;

  [[nodiscard]] std::string encode() const;
  static Hello decode(std::string_view body);
};

struct Start {
  Words command;  // empty in a survey
  std::string folder;
  Environment variables;
  Words unset;  // what the driver may have made up
  std::vector<int> gpus;
  bool shares_cores = true;
  int allotted_cpus = 0;
  int grace_seconds = 0;
  int columns = 80;
  int rows = 24;
  bool errors_go_to_terminal = false;

  [[nodiscard]] std::string encode() const;
  static Start decode(std::string_view body);
};

struct RankExit {
  Exit exit;
  /// It had been told to end by somebody other than the launcher.
  bool was_interrupted = false;

  [[nodiscard]] std::string encode() const;
  static RankExit decode(std::string_view body);
};

/// Frames messages on a socket.
class Connection {
 public:
  Connection() = default;
  explicit Connection(Descriptor socket) : socket_(std::move(socket)) {}

  [[nodiscard]] const Descriptor& socket() const { return socket_; }
  [[nodiscard]] bool is_open() const { return socket_.is_open(); }
  /// Whether the other side has ended its data, or broken the rules.
  [[nodiscard]] bool has_ended() const { return has_ended_; }

  /// Blocks while the other side is behind. A failure shows as has_ended(), after a read.
  void send(MessageKind kind, std::string_view body) const;
  void end_sending() const;

  /// Call this when the socket is readable, and then next() until it gives nothing.
  void read();
  /// Ends the connection at a message whose body is over `most_bytes`.
  std::optional<Message> next(std::size_t most_bytes = 64 << 20);

 private:
  Descriptor socket_;
  std::string received_;
  std::size_t taken_ = 0;
  bool has_ended_ = false;
};

}  // namespace roundel::launcher
