#include "ops/mpi/api.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include <array>
#include <bit>
#include <type_traits>
#include <utility>

#include "ops/mpi/abi.hpp"
#include "ops/transport.hpp"
#include "roundel/types.hpp"

namespace roundel::mpi {
namespace {

/// One function of MPI's, which returns an error code.
template <typename... Arguments>
class Function {
 public:
  explicit Function(const char* name)
      : name_(name), call_(reinterpret_cast<int (*)(Arguments...)>(address_of(name))) {}

  void operator()(Arguments... arguments) const { with_peer(std::nullopt, arguments...); }
  void with_peer(std::optional<int> peer, Arguments... arguments) const {
    const int code = call_(arguments...);
    if (code == 0) return;
    std::array<char, kLongestText> text{};
    int length = 0;
    Function<int, char*, int*>("MPI_Error_string").quietly(code, text.data(), &length);
    const std::string partner = peer ? fmt::format(" with rank {}", *peer) : "";
    throw CollectiveError(fmt::format("{}{} failed: {}", name_, partner, text.data()));
  }
  void quietly(Arguments... arguments) const noexcept { call_(arguments...); }

 private:
  const char* name_;
  int (*call_)(Arguments...);
};

/// The Api of a library with the binary interface `Abi`.
template <typename Abi>
class BoundApi final : public Api {
  using Handle = typename Abi::Handle;
  using Status = typename Abi::Status;
  /// The integer that has a handle's size.
  using Bits = std::conditional_t<std::is_pointer_v<Handle>, std::intptr_t, Handle>;

 public:
  [[nodiscard]] std::string description() const override {
    std::array<char, kLongestText> text{};
    int length = 0;
    get_library_version_(text.data(), &length);
    return text.data();
  }
  [[nodiscard]] bool is_initialised() const override { return ask(initialized_) != 0; }
  [[nodiscard]] bool is_finalised() const override { return ask(finalized_) != 0; }
  void initialise(int thread_level) const override {
    int provided = 0;
    init_thread_(nullptr, nullptr, thread_level, &provided);
  }
  [[nodiscard]] int thread_level() const override { return ask(query_thread_); }
  void finalise() const override { finalize_(); }

  // MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF.
  void before_finalising(void (*callback)()) const override {
    const Copy never = [](Handle, int, void*, void*, void*, int* copies) { return *copies = 0; };
    const Delete call_back = [](Handle, int, void* attribute, void*) {
      reinterpret_cast<void (*)()>(attribute)();
      return 0;
    };
    int key = 0;
    comm_create_keyval_(never, call_back, &key, nullptr);
    comm_set_attr_(abi_.comm_self, key, reinterpret_cast<void*>(callback));
  }

  [[nodiscard]] Comm world() const override { return wrap<Comm>(abi_.comm_world); }
  [[nodiscard]] Comm from_fortran(int handle) const override {
    return wrap<Comm>(Abi::comm_from_fortran(handle));
  }
  [[nodiscard]] Comm duplicate(Comm comm) const override {
    return wrap<Comm>(make(comm_dup_, unwrap(comm)));
  }
  [[nodiscard]] Comm subset(Comm comm, std::span<const int> ranks) const override {
    Handle all = make(comm_group_, unwrap(comm));
    Handle some = make(group_incl_, all, static_cast<int>(ranks.size()), ranks.data());
    const auto result = wrap<Comm>(make(comm_create_group_, unwrap(comm), some, 0));
    group_free_(&some);
    group_free_(&all);
    return result;
  }
  [[nodiscard]] Comm split_by_host(Comm comm) const override {
    return wrap<Comm>(
        make(comm_split_type_, unwrap(comm), Abi::kCommTypeShared, 0, abi_.info_null));
  }
  void free(Comm comm) const override {
    Handle handle = unwrap(comm);
    comm_free_.quietly(&handle);
  }
  void return_errors(Comm comm) const override {
    comm_set_errhandler_(unwrap(comm), abi_.errors_return);
  }
  [[nodiscard]] int rank(Comm comm) const override { return ask(comm_rank_, unwrap(comm)); }
  [[nodiscard]] int size(Comm comm) const override { return ask(comm_size_, unwrap(comm)); }

  [[nodiscard]] int minimum(Comm comm, int own) const override {
    int least = 0;
    allreduce_(&own, &least, 1, abi_.integer, abi_.min, unwrap(comm));
    return least;
  }
  [[nodiscard]] Request begin_minimum(Comm comm, const int* own, int* least) const override {
    return wrap<Request>(make(iallreduce_, own, least, 1, abi_.integer, abi_.min, unwrap(comm)));
  }
  [[nodiscard]] std::vector<int> allgather(Comm comm, int own) const override {
    std::vector<int> all(static_cast<std::size_t>(size(comm)));
    allgather_(&own, 1, abi_.integer, all.data(), 1, abi_.integer, unwrap(comm));
    return all;
  }

  [[nodiscard]] Request send(Comm comm, int peer, int tag,
                             std::span<const std::byte> data) const override {
    Handle request{};
    isend_.with_peer(peer, data.data(), length(data), abi_.byte, peer, tag, unwrap(comm), &request);
    return wrap<Request>(request);
  }
  [[nodiscard]] Request receive(Comm comm, int peer, int tag,
                                std::span<std::byte> data) const override {
    Handle request{};
    irecv_.with_peer(peer, data.data(), length(data), abi_.byte, peer, tag, unwrap(comm), &request);
    return wrap<Request>(request);
  }
  [[nodiscard]] std::optional<Envelope> probe(Comm comm, std::optional<int> peer,
                                              int tag) const override {
    int has_arrived = 0;
    Status status{};
    iprobe_.with_peer(peer, peer.value_or(Abi::kAnySource), tag, unwrap(comm), &has_arrived,
                      &status);
    if (has_arrived == 0) return std::nullopt;
    return Envelope{status.source, static_cast<std::size_t>(ask(get_count_, &status, abi_.byte))};
  }
  bool test(std::optional<Request>& request, std::optional<int> peer) const override {
    const std::optional<Request> pending = std::exchange(request, std::nullopt);
    if (!pending) return true;
    Handle handle = unwrap(*pending);
    int has_ended = 0;
    Status status{};
    test_.with_peer(peer, &handle, &has_ended, &status);
    if (has_ended == 0) request = pending;
    return has_ended != 0;
  }
  void cancel(Request request) const noexcept override {
    int is_too_late = 0;
    finalized_.quietly(&is_too_late);
    if (is_too_late != 0) return;
    Handle handle = unwrap(request);
    cancel_.quietly(&handle);
    request_free_.quietly(&handle);
  }

 private:
  using Copy = int (*)(Handle, int, void*, void*, void*, int*);
  using Delete = int (*)(Handle, int, void*, void*);

  template <typename Opaque>
  static Opaque wrap(Handle handle) {
    return Opaque{std::bit_cast<Bits>(handle)};
  }
  static Handle unwrap(auto opaque) { return std::bit_cast<Handle>(static_cast<Bits>(opaque)); }

  /// These two call a function whose last parameter receives its result.
  static int ask(const auto& function, auto... arguments) {
    int result = 0;
    function(arguments..., &result);
    return result;
  }
  static Handle make(const auto& function, auto... arguments) {
    Handle result{};
    function(arguments..., &result);
    return result;
  }

  static int length(std::span<const std::byte> data) {
    if (data.size() > Transport::kMaxMessage)
      throw CollectiveError("an MPI message is limited to 1 GiB");
    return static_cast<int>(data.size());
  }

  Abi abi_;
  Function<char*, int*> get_library_version_{"MPI_Get_library_version"};
  Function<int*> initialized_{"MPI_Initialized"};
  Function<int*> finalized_{"MPI_Finalized"};
  Function<int*, char***, int, int*> init_thread_{"MPI_Init_thread"};
  Function<int*> query_thread_{"MPI_Query_thread"};
  Function<> finalize_{"MPI_Finalize"};
  Function<Copy, Delete, int*, void*> comm_create_keyval_{"MPI_Comm_create_keyval"};
  Function<Handle, int, void*> comm_set_attr_{"MPI_Comm_set_attr"};
  Function<Handle, Handle*> comm_dup_{"MPI_Comm_dup"};
  Function<Handle, Handle*> comm_group_{"MPI_Comm_group"};
  Function<Handle, int, const int*, Handle*> group_incl_{"MPI_Group_incl"};
  Function<Handle*> group_free_{"MPI_Group_free"};
  Function<Handle, Handle, int, Handle*> comm_create_group_{"MPI_Comm_create_group"};
  Function<Handle, int, int, Handle, Handle*> comm_split_type_{"MPI_Comm_split_type"};
  Function<Handle*> comm_free_{"MPI_Comm_free"};
  Function<Handle, Handle> comm_set_errhandler_{"MPI_Comm_set_errhandler"};
  Function<Handle, int*> comm_rank_{"MPI_Comm_rank"};
  Function<Handle, int*> comm_size_{"MPI_Comm_size"};
  Function<const void*, void*, int, Handle, Handle, Handle> allreduce_{"MPI_Allreduce"};
  Function<const void*, void*, int, Handle, Handle, Handle, Handle*> iallreduce_{"MPI_Iallreduce"};
  Function<const void*, int, Handle, void*, int, Handle, Handle> allgather_{"MPI_Allgather"};
  Function<const void*, int, Handle, int, int, Handle, Handle*> isend_{"MPI_Isend"};
  Function<void*, int, Handle, int, int, Handle, Handle*> irecv_{"MPI_Irecv"};
  Function<int, int, Handle, int*, Status*> iprobe_{"MPI_Iprobe"};
  Function<const Status*, Handle, int*> get_count_{"MPI_Get_count"};
  Function<Handle*, int*, Status*> test_{"MPI_Test"};
  Function<Handle*> cancel_{"MPI_Cancel"};
  Function<Handle*> request_free_{"MPI_Request_free"};
};

/// It is never destroyed, since exit handlers call it.
template <typename Abi>
const Api& bound() {
  static const Api* const api = new BoundApi<Abi>;
  return *api;
}

}  // namespace

// The global scope is searched, as the linker would. So a preloaded profiler gets the calls, and a
// program that links MPI itself shares its copies of Open MPI's objects.
void* address_of(const char* symbol) {
  void* const address = dlsym(RTLD_DEFAULT, symbol);
  if (address != nullptr) return address;
  throw CollectiveError(fmt::format(
      "the MPI library lacks {}; Roundel needs MPI 3 or newer, so load a newer one", symbol));
}

const Api& bind_open_mpi() { return bound<OpenMpiAbi>(); }
const Api& bind_mpich() { return bound<MpichAbi>(); }

}  // namespace roundel::mpi
