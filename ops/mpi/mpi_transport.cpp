#include "ops/mpi/mpi_transport.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <sstream>
#include <thread>

#include "ops/mpi/abi.hpp"
#include "ops/mpi/oob_endpoint.hpp"
#include "roundel/types.hpp"

namespace roundel::mpi {
namespace {

// MPI can be initialised only once in a process, so this state outlives any one transport.
std::atomic<pid_t> starting_process{0};
std::atomic<int> unclosed_transports{0};

/// An allreduce in which, after shutdown(), each rank says whether it is calling init() again or
/// exiting. Without it, a rank that starts again would wait for ever for one that has exited.
class RestartHandshake {
 public:
  /// Collective. The first call only sets up the handshake. Later calls throw if a rank is exiting.
  void announce_restart(const Api& api, const std::function<void()>& check_interrupt) {
    if (!is_open_) return open(api);
    if (!is_broken_ && all_restart(api, 1, check_interrupt)) return;
    is_broken_ = true;
    throw CannotStartAgain("another rank has exited or an earlier init() was interrupted");
  }

  void announce_exit(const Api& api) {
    if (do_all_announce_exit_ && !is_broken_) all_restart(api, 0, {});
  }

 private:
  void open(const Api& api) {
    world_ = api.duplicate(api.world());
    is_open_ = true;
    // Where the program itself started MPI, our exit handler is not installed.
    do_all_announce_exit_ = api.minimum(world_, starting_process == getpid() ? 1 : 0) != 0;
  }

  bool all_restart(const Api& api, int restarts, const std::function<void()>& check_interrupt) {
    restarts_ = restarts;
    std::optional request = api.begin_minimum(world_, &restarts_, &all_restart_);
    // If check_interrupt throws, these two stay set, because the request then stays pending for
    // ever.
    is_broken_ = true;
    ++unclosed_transports;
    do {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      if (check_interrupt) check_interrupt();
    } while (!api.test(request, std::nullopt));
    --unclosed_transports;
    is_broken_ = false;
    return all_restart_ != 0;
  }

  Comm world_{};
  int restarts_ = 0;
  int all_restart_ = 0;
  bool is_open_ = false;
  bool do_all_announce_exit_ = false;
  bool is_broken_ = false;
};

RestartHandshake restart_handshake;  // one thread at a time: whichever connects or exits

// MPI_Finalize waits for every rank. After a failure that could be for ever, whereas leaving
// without it makes the launcher end the job.
void finalise_after_success(int status, void* started) {
  const Api& api = *static_cast<const Api*>(started);
  if (status != 0 || unclosed_transports != 0 || starting_process != getpid()) return;
  if (api.is_finalised()) return;
  restart_handshake.announce_exit(api);
  api.finalise();
}

Comm private_communicator(const Api& api, const Membership& membership) {
  const Comm world = api.world();
  membership.check(api.rank(world), api.size(world));
  if (!membership.world_ranks.empty()) return api.subset(world, membership.world_ranks);
  const std::optional<int>& handle = membership.communicator;
  return api.duplicate(handle ? api.from_fortran(*handle) : world);
}

/// A Transfer that wraps an MPI_Request.
class MpiTransfer final : public Transfer {
 public:
  MpiTransfer(const Api& api, Request request, int peer)
      : api_(&api), request_(request), peer_(peer) {}
  MpiTransfer(const MpiTransfer&) = delete;
  MpiTransfer& operator=(const MpiTransfer&) = delete;
  ~MpiTransfer() override {
    if (request_) api_->cancel(*request_);
  }

  bool finished() override { return api_->test(request_, peer_); }

 private:
  const Api* api_;
  std::optional<Request> request_;
  int peer_;
};

/// A Transport over a private MPI communicator.
class MpiTransport final : public Transport {
 public:
  MpiTransport(const Api& api, const Membership& membership)
      : api_(&api), world_(private_communicator(api, membership)), rank_(api.rank(world_)) {
    ++unclosed_transports;
    api.return_errors(world_);
    const Comm host = api.split_by_host(world_);
    hosts_ = api.allgather(world_, api.minimum(host, rank_));
    api.free(host);
  }
  MpiTransport(const MpiTransport&) = delete;
  MpiTransport& operator=(const MpiTransport&) = delete;
  ~MpiTransport() override {
    // A communicator that may have messages in flight is never freed: a later communicator could
    // reuse its context id, and would then receive those messages.
    if (abandoned_) return;
    if (!api_->is_finalised() && std::ranges::none_of(oob_endpoints_, &OobEndpoint::has_sent))
      api_->free(world_);
    --unclosed_transports;
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] const std::vector<int>& hosts() const override { return hosts_; }
  [[nodiscard]] std::string_view name() const override { return "MPI"; }

  std::unique_ptr<Transfer> send(int to, int tag, std::span<const std::byte> data) override {
    return std::make_unique<MpiTransfer>(*api_, api_->send(world_, to, tag, data), to);
  }
  std::unique_ptr<Transfer> receive(int from, int tag, std::span<std::byte> data) override {
    return std::make_unique<MpiTransfer>(*api_, api_->receive(world_, from, tag, data), from);
  }
  std::optional<std::size_t> probe(int from, int tag) override {
    const std::optional<Envelope> envelope = api_->probe(world_, from, tag);
    return envelope ? std::optional(envelope->size) : std::nullopt;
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

  const Api* api_;
  Comm world_;
  int rank_;
  std::array<OobEndpoint, 3> oob_endpoints_{{{*api_, world_, OobQueue::kWatchdog},
                                             {*api_, world_, OobQueue::kTrace},
                                             {*api_, world_, OobQueue::kMessages}}};
  std::vector<int> hosts_;
  bool abandoned_ = false;
};

}  // namespace

std::string library_name(const Api& api) {
  const std::string text = api.description();
  std::istringstream line(text.substr(0, text.find_first_of(",\n")));
  std::string name;
  for (std::string word; line >> word;) {
    if (word != "Version:") name += (name.empty() ? "" : " ") + word;
  }
  return name;
}

void finish(const Api& api) { finalise_after_success(0, const_cast<Api*>(&api)); }

void start(const Api& api, bool wants_all_threads) {
  if (api.is_finalised()) {
    throw CollectiveError(
        "MPI has been finalised and cannot start again; call MPI_Finalize only after Roundel's "
        "last shutdown()");
  }
  if (!api.is_initialised()) {
    api.initialise(wants_all_threads ? kThreadMultiple : kThreadSerialized);
    starting_process = getpid();
    on_exit(finalise_after_success, const_cast<Api*>(&api));
  }
  if (api.thread_level() < kThreadSerialized) {
    throw CollectiveError(
        "MPI was started for one thread only, but Roundel calls it from a background thread; "
        "start it with MPI_Init_thread and MPI_THREAD_MULTIPLE, or let Roundel start it");
  }
}

bool allows_all_threads(const Api& api) { return api.thread_level() == kThreadMultiple; }

std::string transport_name(const Api& api) {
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
  std::istringstream words(api.description());
  std::string word;
  while (words >> word && word != "Device:") {
  }
  return words >> word ? word : "";
}

std::unique_ptr<Transport> connect(const Api& api, const Membership& membership,
                                   const std::function<void()>& check_interrupt) {
  if (membership.is_default()) restart_handshake.announce_restart(api, check_interrupt);
  return std::make_unique<MpiTransport>(api, membership);
}

}  // namespace roundel::mpi
