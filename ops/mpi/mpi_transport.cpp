#include "ops/mpi/mpi_transport.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <mpi.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <set>
#include <sstream>
#include <thread>

#include "ops/mpi/oob_endpoint.hpp"
#include "roundel/types.hpp"

namespace roundel::mpi {
namespace {

// MPI can be initialised only once in a process, so this state outlives any one transport.
std::atomic<pid_t> starting_process{0};
std::atomic<int> unclosed_transports{0};

void check(int code, std::string_view call, int peer = -1) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  const std::string partner = peer < 0 ? "" : fmt::format(" with rank {}", peer);
  throw CollectiveError(fmt::format("{}{} failed: {}", call, partner, text.data()));
}

/// The MPI library's name and version, followed by pages of build details.
std::string library_description() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  return text.data();
}

bool is_finalised() {
  int flag = 0;
  MPI_Finalized(&flag);
  return flag != 0;
}

/// An allreduce in which, after shutdown(), each rank says whether it is calling init() again or
/// exiting. Without it, a rank that starts again would wait for ever for one that has exited.
class RestartHandshake {
 public:
  /// Collective. The first call only sets up the handshake. Later calls throw if a rank is exiting.
  void announce_restart(const std::function<void()>& check_interrupt) {
    if (world_ == MPI_COMM_NULL) return open();
    if (!is_broken_ && all_restart(1, check_interrupt)) return;
    is_broken_ = true;
    throw CollectiveError(
        "init() cannot start again, because another rank has exited or an earlier init() was "
        "interrupted; after shutdown(), every rank must call it");
  }

  void announce_exit() {
    if (all_announce_exit_ != 0 && !is_broken_) all_restart(0, {});
  }

 private:
  void open() {
    check(MPI_Comm_dup(MPI_COMM_WORLD, &world_), "MPI_Comm_dup");
    // Where the program itself started MPI, our exit handler is not installed.
    all_announce_exit_ = starting_process == getpid() ? 1 : 0;
    check(MPI_Allreduce(MPI_IN_PLACE, &all_announce_exit_, 1, MPI_INT, MPI_MIN, world_),
          "MPI_Allreduce");
  }

  bool all_restart(int restarts, const std::function<void()>& check_interrupt) {
    restarts_ = restarts;
    MPI_Request request = MPI_REQUEST_NULL;
    check(MPI_Iallreduce(MPI_IN_PLACE, &restarts_, 1, MPI_INT, MPI_MIN, world_, &request),
          "MPI_Iallreduce");
    // If check_interrupt throws, these two stay set, because the request then stays pending for
    // ever.
    is_broken_ = true;
    ++unclosed_transports;
    for (int ended = 0; ended == 0;) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      if (check_interrupt) check_interrupt();
      check(MPI_Test(&request, &ended, MPI_STATUS_IGNORE), "MPI_Test");
    }
    --unclosed_transports;
    is_broken_ = false;
    return restarts_ != 0;
  }

  MPI_Comm world_ = MPI_COMM_NULL;
  int all_announce_exit_ = 0;
  int restarts_ = 0;
  bool is_broken_ = false;
};

RestartHandshake restart_handshake;  // one thread at a time: whichever connects or exits

// MPI_Finalize waits for every rank. After a failure that could be for ever, whereas leaving
// without it makes the launcher end the job.
void finalise_after_success(int status, void* /*unused*/) {
  if (status == 0 && unclosed_transports == 0 && starting_process == getpid() && !is_finalised()) {
    restart_handshake.announce_exit();
    MPI_Finalize();
  }
}

// Open MPI 4's plugins need libmpi's symbols to be global, and Python loads extensions locally.
void make_symbols_global() {
  Dl_info library{};
  if (dladdr(reinterpret_cast<void*>(&MPI_Init_thread), &library) != 0) {
    dlopen(library.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);
  }
}

void check_world_ranks(const std::vector<int>& ranks) {
  const std::set<int> distinct(ranks.begin(), ranks.end());
  const std::string comm = fmt::format("comm is [{}]", fmt::join(ranks, ", "));
  if (*distinct.begin() < 0 || *distinct.rbegin() >= world_size()) {
    throw UsageError(fmt::format("{}, but the ranks go from 0 to {}", comm, world_size() - 1));
  }
  if (distinct.size() < ranks.size()) throw UsageError(comm + ", which repeats a rank");
  int own = 0;
  check(MPI_Comm_rank(MPI_COMM_WORLD, &own), "MPI_Comm_rank");
  if (!distinct.contains(own)) {
    throw UsageError(fmt::format(
        "{}, but this is rank {}; give each rank a list that has it, or call init() on those "
        "listed only",
        comm, own));
  }
}

MPI_Comm private_communicator(const Membership& membership) {
  MPI_Comm result = MPI_COMM_NULL;
  const std::vector<int>& ranks = membership.world_ranks;
  if (ranks.empty()) {
    const auto& handle = membership.communicator;
    check(MPI_Comm_dup(handle ? MPI_Comm_f2c(*handle) : MPI_COMM_WORLD, &result), "MPI_Comm_dup");
    return result;
  }
  check_world_ranks(ranks);
  MPI_Group world = MPI_GROUP_NULL;
  MPI_Group group = MPI_GROUP_NULL;
  check(MPI_Comm_group(MPI_COMM_WORLD, &world), "MPI_Comm_group");
  check(MPI_Group_incl(world, static_cast<int>(ranks.size()), ranks.data(), &group),
        "MPI_Group_incl");
  check(MPI_Comm_create_group(MPI_COMM_WORLD, group, 0, &result), "MPI_Comm_create_group");
  MPI_Group_free(&group);
  MPI_Group_free(&world);
  return result;
}

/// A Transfer that wraps an MPI_Request.
class MpiTransfer final : public Transfer {
 public:
  MpiTransfer(std::string_view call, int peer) : call_(call), peer_(peer) {}
  MpiTransfer(const MpiTransfer&) = delete;
  MpiTransfer& operator=(const MpiTransfer&) = delete;
  ~MpiTransfer() override {
    if (request_ == MPI_REQUEST_NULL || is_finalised()) return;
    MPI_Cancel(&request_);
    MPI_Request_free(&request_);
  }

  template <typename Start>
  void start(Start start_request) {
    check(start_request(&request_), call_, peer_);
  }

  bool finished() override {
    int flag = 0;
    check(MPI_Test(&request_, &flag, MPI_STATUS_IGNORE), call_, peer_);
    return flag != 0;
  }

 private:
  std::string_view call_;
  int peer_;
  MPI_Request request_ = MPI_REQUEST_NULL;
};

/// A Transport over a private MPI communicator.
class MpiTransport final : public Transport {
 public:
  explicit MpiTransport(const Membership& membership) : world_(private_communicator(membership)) {
    ++unclosed_transports;
    check(MPI_Comm_set_errhandler(world_, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
    check(MPI_Comm_rank(world_, &rank_), "MPI_Comm_rank");
    find_hosts();
  }
  MpiTransport(const MpiTransport&) = delete;
  MpiTransport& operator=(const MpiTransport&) = delete;
  ~MpiTransport() override {
    // A communicator that may have messages in flight is never freed: a later communicator could
    // reuse its context id, and would then receive those messages.
    if (abandoned_) return;
    if (!is_finalised() && std::ranges::none_of(oob_endpoints_, &OobEndpoint::has_sent))
      MPI_Comm_free(&world_);
    --unclosed_transports;
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] const std::vector<int>& hosts() const override { return hosts_; }

  std::unique_ptr<Transfer> send(int to, int tag, std::span<const std::byte> data) override {
    auto transfer = std::make_unique<MpiTransfer>("MPI_Isend", to);
    transfer->start([&](MPI_Request* request) {
      return MPI_Isend(data.data(), length_of(data), MPI_BYTE, to, tag, world_, request);
    });
    return transfer;
  }

  std::unique_ptr<Transfer> receive(int from, int tag, std::span<std::byte> data) override {
    auto transfer = std::make_unique<MpiTransfer>("MPI_Irecv", from);
    transfer->start([&](MPI_Request* request) {
      return MPI_Irecv(data.data(), length_of(data), MPI_BYTE, from, tag, world_, request);
    });
    return transfer;
  }

  std::optional<std::size_t> probe(int from, int tag) override {
    int arrived = 0;
    MPI_Status status;
    check(MPI_Iprobe(from, tag, world_, &arrived, &status), "MPI_Iprobe", from);
    if (arrived == 0) return std::nullopt;
    int length = 0;
    check(MPI_Get_count(&status, MPI_BYTE, &length), "MPI_Get_count", from);
    return static_cast<std::size_t>(length);
  }

  void send_oob(OobQueue queue, int to, std::string text) override {
    oob_endpoint(queue).send_oob(to, std::move(text));
  }
  std::optional<OobMessage> receive_oob(OobQueue queue) override {
    return oob_endpoint(queue).receive_oob();
  }

  void abandon() override { abandoned_ = true; }

 private:
  OobEndpoint& oob_endpoint(OobQueue queue) {
    return oob_endpoints_[static_cast<std::size_t>(queue)];
  }

  static int length_of(std::span<const std::byte> data) {
    if (data.size() > kMaxMessage) throw CollectiveError("an MPI message is limited to 1 GiB");
    return static_cast<int>(data.size());
  }

  void find_hosts() {
    MPI_Comm host = MPI_COMM_NULL;
    check(MPI_Comm_split_type(world_, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &host),
          "MPI_Comm_split_type");
    int lowest = rank_;
    check(MPI_Bcast(&lowest, 1, MPI_INT, 0, host), "MPI_Bcast");
    check(MPI_Comm_free(&host), "MPI_Comm_free");
    int size = 0;
    check(MPI_Comm_size(world_, &size), "MPI_Comm_size");
    hosts_.resize(static_cast<std::size_t>(size));
    check(MPI_Allgather(&lowest, 1, MPI_INT, hosts_.data(), 1, MPI_INT, world_), "MPI_Allgather");
  }

  MPI_Comm world_;
  std::array<OobEndpoint, 2> oob_endpoints_{
      {{world_, OobQueue::kWatchdog}, {world_, OobQueue::kTrace}}};
  int rank_ = 0;
  std::vector<int> hosts_;
  bool abandoned_ = false;
};

}  // namespace

bool is_started() {
  int flag = 0;
  MPI_Initialized(&flag);
  return flag != 0;
}

std::string library_name() {
  const std::string text = library_description();
  std::istringstream line(text.substr(0, text.find_first_of(",\n")));
  std::string name;
  for (std::string word; line >> word;) {
    if (word != "Version:") name += (name.empty() ? "" : " ") + word;
  }
  return name;
}

void start(bool wants_all_threads) {
  if (is_finalised()) {
    throw CollectiveError(
        "MPI has been finalised and cannot start again; call MPI_Finalize only after Roundel's "
        "last shutdown()");
  }
  int level = MPI_THREAD_SINGLE;
  if (is_started()) {
    check(MPI_Query_thread(&level), "MPI_Query_thread");
  } else {
    make_symbols_global();
    const int wanted = wants_all_threads ? MPI_THREAD_MULTIPLE : MPI_THREAD_SERIALIZED;
    check(MPI_Init_thread(nullptr, nullptr, wanted, &level), "MPI_Init_thread");
    starting_process = getpid();
    on_exit(finalise_after_success, nullptr);
  }
  if (level < MPI_THREAD_SERIALIZED) {
    throw CollectiveError(
        "MPI was started for one thread only, but Roundel calls it from a background thread; "
        "start it with MPI_Init_thread and MPI_THREAD_MULTIPLE, or let Roundel start it");
  }
}

int world_size() {
  int size = 0;
  check(MPI_Comm_size(MPI_COMM_WORLD, &size), "MPI_Comm_size");
  return size;
}

bool allows_all_threads() {
  int level = MPI_THREAD_SINGLE;
  check(MPI_Query_thread(&level), "MPI_Query_thread");
  return level == MPI_THREAD_MULTIPLE;
}

std::string transport_name() {
  // Open MPI has no call for this, but exports the record of the PML component that it chose. This
  // struct mirrors the start of its mca_base_component_t, which is unchanged since version 2.
  struct Component {
    std::array<int, 3> version;
    std::array<char, 16> project;
    std::array<int, 3> project_version;
    std::array<char, 32> type;
    std::array<int, 3> type_version;
    std::array<char, 64> name;
  };
  const auto* chosen =
      static_cast<const Component*>(dlsym(RTLD_DEFAULT, "mca_pml_base_selected_component"));
  if (chosen != nullptr && std::string_view(chosen->type.data(), 3) == "pml")
    return chosen->name.data();
  // MPICH's device is fixed when it is built, and is listed in its version string.
  std::istringstream words(library_description());
  std::string word;
  while (words >> word && word != "Device:") {
  }
  return words >> word ? word : "";
}

std::unique_ptr<Transport> connect(const std::function<void()>& check_interrupt,
                                   const Membership& membership) {
  start();
  if (membership.is_default()) restart_handshake.announce_restart(check_interrupt);
  return std::make_unique<MpiTransport>(membership);
}

}  // namespace roundel::mpi
