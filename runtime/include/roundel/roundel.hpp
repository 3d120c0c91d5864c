// Roundel's C++ interface: start-up, collectives, and send and receive, on std::spans. eigen.hpp
// adds Eigen's matrices, and optimizer.hpp adds data-parallel training.
//
// Every member of a process set must call a collective, with the same element type and the same
// arguments. Elements may be bool, integers of 8 to 64 bits, float, double or std::complex. A wrong
// argument throws UsageError, and a failure that involves other ranks throws CollectiveError. Any
// thread may call any function. roundel::detail is not part of the interface.
#pragma once

#include <complex>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "roundel/tensor_view.hpp"
#include "roundel/types.hpp"

namespace roundel {

/// Starts Roundel and connects to the other ranks. Every rank must call it before any other
/// function, and it returns once all have. Under an MPI launcher it initialises MPI, unless the
/// program already has. Without a launcher the job has one rank. A second call does nothing.
ROUNDEL_API void init();
/// Stops Roundel on this rank. Operations of other ranks that need this one then fail. It runs
/// automatically at exit, but a program that finalises MPI itself must call it before MPI_Finalize.
ROUNDEL_API void shutdown();
/// Returns whether init() has been called, and shutdown() has not been called since.
ROUNDEL_API bool is_initialized();

/// Returns this process's global rank, from 0 to size() - 1.
ROUNDEL_API int rank();
/// Returns the number of ranks in the job.
ROUNDEL_API int size();
/// Returns this rank's index among the ranks on its host.
ROUNDEL_API int local_rank();
/// Returns the number of ranks on this host.
ROUNDEL_API int local_size();
/// Returns this rank's index among the ranks that have the same local_rank(), one on each host.
ROUNDEL_API int cross_rank();
/// Returns the number of ranks that have the same local_rank() as this one.
ROUNDEL_API int cross_size();

/// Returns the CUDA ordinal of this rank's GPU, or nothing if no GPU is visible. That is the device
/// which the calling thread has made current, or else local_rank() modulo the number of visible
/// GPUs. The choice is fixed by the first collective on GPU memory. Throws CollectiveError if CUDA
/// cannot be used.
ROUNDEL_API std::optional<int> device();

/// Says that a call's buffers are in GPU memory. The operation runs after the work that has been
/// enqueued on `stream` so far. Waiting for it makes that stream wait, and may return before the
/// GPU is done, so keep the buffers alive until the stream has got that far.
struct Gpu {
  int device = -1;         // the ordinal that device() returns
  void* stream = nullptr;  // a cudaStream_t
};

/// A group of ranks that collectives can run on, as returned by add_process_set(). The default
/// value is the global set, which has all ranks.
struct ProcessSet {
  int id = 0;
};

/// Creates a process set of the given global ranks. Every rank of the job must call it with the
/// same ranks, member or not, and all must add and remove their sets in the same order.
ROUNDEL_API ProcessSet add_process_set(std::vector<int> ranks);
/// Removes a process set. Every rank of the job must call it, member or not.
ROUNDEL_API void remove_process_set(ProcessSet process_set);

/// The optional arguments of a collective.
struct Options {
  /// Operations with a name are matched across ranks by that name, in any order. Those without one
  /// are matched in the order of the calls. Only one operation of a name may be in flight at a
  /// time.
  std::string name{};
  /// How allreduce and reducescatter combine the ranks' values.
  ReduceOp op = ReduceOp::kAverage;
  /// In a reduction, each rank's input is multiplied by this first.
  double prescale = 1.0;
  /// In a reduction, the result is multiplied by this.
  double postscale = 1.0;
  /// The ranks that take part.
  ProcessSet process_set{};
  /// Set this if the buffers are in GPU memory. By default they are in host memory.
  std::optional<Gpu> gpu{};
};

/// The optional arguments of a send or a receive.
struct MessageOptions {
  /// A send matches only a receive with the same tag. It must not be negative.
  int tag = 0;
  /// A send matches only a receive in the same process set, which must have both ranks.
  ProcessSet process_set{};
  /// Set this if the buffer is in GPU memory. By default it is in host memory.
  std::optional<Gpu> gpu{};
};

/// Pass this as the source of a receive to accept a message from any rank.
inline constexpr int kAnyRank = -1;

struct Work;

/// The handle of an asynchronous operation. The program must not touch the operation's buffers
/// until wait() returns or throws. The destructor also waits, but ignores any error. Use it from
/// one thread at a time.
class ROUNDEL_API Handle {
 public:
  explicit Handle(std::unique_ptr<Work> work);
  Handle(Handle&& other) noexcept;
  Handle& operator=(Handle&& other) noexcept;
  ~Handle();

  /// Returns whether wait() would return or throw at once. It does not block.
  [[nodiscard]] bool done() const;
  /// Waits for the operation to end. Throws CollectiveError if it failed.
  void wait();
  /// Returns the global rank that sent the message. Call it only for a receive, after wait().
  [[nodiscard]] int source() const;

 private:
  std::unique_ptr<Work> work_;
};

/// An operation that is prepared once and can be started many times, like a persistent request in
/// MPI. allreduce_init() creates one. Every start uses the same buffers, which must outlive this
/// object. The destructor waits, but ignores any error. Use it from one thread at a time.
class ROUNDEL_API Persistent {
 public:
  struct State;

  explicit Persistent(std::unique_ptr<State> state);
  Persistent(Persistent&& other) noexcept;
  Persistent& operator=(Persistent&& other) noexcept;
  ~Persistent();

  /// Starts the operation and returns at once. Throws UsageError if the last start has not been
  /// waited for, or after shutdown() or the removal of its process set.
  void start();
  /// Returns whether wait() would return or throw at once. It does not block.
  [[nodiscard]] bool done() const;
  /// Waits for the last start to end. Throws CollectiveError if it failed.
  void wait();
  /// Starts the operation and waits for it. This is faster than start() followed by wait(), because
  /// it does not wake the background thread.
  void run();

 private:
  [[nodiscard]] State& state() const;

  std::unique_ptr<State> state_;
};

class CapturedGraph;

/// Replays a CUDA graph that has captured collectives, in step with the other ranks. Construct one
/// as soon as cudaStreamEndCapture has returned, and launch the graph only through replay(). Use it
/// from one thread at a time.
class ROUNDEL_API Graph {
 public:
  /// Takes the collectives that have been captured since the last Graph was constructed.
  Graph();
  Graph(Graph&& other) noexcept;
  Graph& operator=(Graph&& other) noexcept;
  ~Graph();

  /// Waits until every rank is about to replay this graph, and then calls `launch`, which must
  /// launch the graph on `stream`, a cudaStream_t. Throws CollectiveError if another rank cannot
  /// replay it.
  void replay(void* stream, const std::function<void()>& launch);

 private:
  std::unique_ptr<CapturedGraph> captured_;
};

/// The result of allgather() or alltoall().
template <typename T>
struct Gathered {
  std::vector<T> values;             // the values from every rank, in rank order
  std::vector<std::int64_t> counts;  // how many of them came from each rank
};

namespace detail {

/// The dtype of a C++ element type. eigen.hpp specialises it for the half types.
template <typename T>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, bool>) {
    return DType::kBool;
  } else if constexpr (std::is_same_v<T, float>) {
    return DType::kFloat32;
  } else if constexpr (std::is_same_v<T, double>) {
    return DType::kFloat64;
  } else if constexpr (std::is_same_v<T, std::complex<float>>) {
    return DType::kComplex64;
  } else if constexpr (std::is_same_v<T, std::complex<double>>) {
    return DType::kComplex128;
  } else {
    static_assert(std::is_integral_v<T> && sizeof(T) <= 8, "Roundel has no such element type");
    constexpr bool kSigned = std::is_signed_v<T>;
    if (sizeof(T) == 1) return kSigned ? DType::kInt8 : DType::kUInt8;
    if (sizeof(T) == 2) return kSigned ? DType::kInt16 : DType::kUInt16;
    if (sizeof(T) == 4) return kSigned ? DType::kInt32 : DType::kUInt32;
    return kSigned ? DType::kInt64 : DType::kUInt64;
  }
}

template <typename T, std::size_t kExtent>
TensorView view_of(std::span<T, kExtent> values) {
  using Element = std::remove_const_t<T>;
  return {const_cast<Element*>(values.data()),
          dtype_of<Element>(),
          {static_cast<std::int64_t>(values.size())},
          {1}};
}

/// The row-major result of an allgather, alltoall or reducescatter, which the runtime allocates.
struct Rows {
  std::shared_ptr<const void> data;
  std::int64_t rows = 0;
  std::vector<std::int64_t> counts;

  template <typename T>
  [[nodiscard]] std::vector<T> values() const {
    return {static_cast<const T*>(data.get()), static_cast<const T*>(data.get()) + rows};
  }
};

/// Whether the caller waits for the handle at once.
enum class Mode : std::uint8_t { kBlocking, kAsync };

ROUNDEL_API Handle allreduce(std::vector<TensorView> inputs, std::vector<TensorView> outputs,
                             const Options& options, Mode mode);
ROUNDEL_API Persistent allreduce_init(TensorView data, const Options& options);
ROUNDEL_API Handle broadcast(TensorView data, int root, const Options& options, Mode mode);
ROUNDEL_API Handle send(TensorView data, int to, const MessageOptions& options, Mode mode);
ROUNDEL_API Handle recv(TensorView data, int from, const MessageOptions& options, Mode mode);
/// The collectives that can write their result into the caller's memory.
enum class Blockwise : std::uint8_t { kAllgather, kAlltoall, kReducescatter };

ROUNDEL_API void run_into(Blockwise collective, TensorView input, TensorView output,
                          const Options& options);
ROUNDEL_API Rows allgather(TensorView input, const Options& options);
ROUNDEL_API Rows alltoall(TensorView input, std::span<const std::int64_t> splits,
                          const Options& options);
ROUNDEL_API Rows reducescatter(TensorView input, const Options& options);

template <typename T>
concept Writable = !std::is_const_v<T>;

}  // namespace detail

/// Reduces the values across the ranks, in place. The default op is the average. Every rank gets
/// exactly the same result.
template <detail::Writable T, std::size_t kExtent>
void allreduce(std::span<T, kExtent> values, const Options& options = {}) {
  detail::allreduce({detail::view_of(values)}, {}, options, detail::Mode::kBlocking).wait();
}

/// Reduces `input` across the ranks, and writes the result to `output`, which must have the same
/// length. The two may be the same memory, but must not overlap in part.
template <detail::Writable T, std::size_t kExtent>
void allreduce(std::span<const std::type_identity_t<T>> input, std::span<T, kExtent> output,
               const Options& options = {}) {
  detail::allreduce({detail::view_of(input)}, {detail::view_of(output)}, options,
                    detail::Mode::kBlocking)
      .wait();
}

/// Starts an allreduce in place, and returns at once.
template <detail::Writable T, std::size_t kExtent>
[[nodiscard]] Handle allreduce_async(std::span<T, kExtent> values, const Options& options = {}) {
  return detail::allreduce({detail::view_of(values)}, {}, options, detail::Mode::kAsync);
}

/// Prepares an allreduce in place that can be started many times. It does not communicate. Each
/// start matches the other ranks' calls as allreduce() would.
template <detail::Writable T, std::size_t kExtent>
[[nodiscard]] Persistent allreduce_init(std::span<T, kExtent> values, const Options& options = {}) {
  return detail::allreduce_init(detail::view_of(values), options);
}

/// Reduces several buffers in place, as one operation. They must not overlap.
template <detail::Writable T>
void grouped_allreduce(const std::vector<std::span<T>>& buffers, const Options& options = {}) {
  std::vector<detail::TensorView> views;
  views.reserve(buffers.size());
  for (const std::span<T> values : buffers) views.push_back(detail::view_of(values));
  detail::allreduce(std::move(views), {}, options, detail::Mode::kBlocking).wait();
}

/// Copies the values of rank `root` to every rank, in place. `root` is a global rank, even within a
/// process set.
template <detail::Writable T, std::size_t kExtent>
void broadcast(std::span<T, kExtent> values, int root, const Options& options = {}) {
  detail::broadcast(detail::view_of(values), root, options, detail::Mode::kBlocking).wait();
}

/// Starts a broadcast in place, and returns at once.
template <detail::Writable T, std::size_t kExtent>
[[nodiscard]] Handle broadcast_async(std::span<T, kExtent> values, int root,
                                     const Options& options = {}) {
  return detail::broadcast(detail::view_of(values), root, options, detail::Mode::kAsync);
}

/// Returns every rank's values, concatenated in rank order. The ranks' lengths may differ. It works
/// on host memory only; on a GPU, use allgather_into().
template <typename T, std::size_t kExtent>
Gathered<std::remove_const_t<T>> allgather(std::span<T, kExtent> values,
                                           const Options& options = {}) {
  const detail::Rows rows = detail::allgather(detail::view_of(values), options);
  return {rows.values<std::remove_const_t<T>>(), rows.counts};
}

/// Cuts the values into one block for each member of the process set, sends block i to member i,
/// and returns the blocks received. Block i has splits[i] values. Without splits the blocks are
/// equal, and the length must divide evenly. It works on host memory only.
template <typename T, std::size_t kExtent>
Gathered<std::remove_const_t<T>> alltoall(std::span<T, kExtent> values,
                                          std::span<const std::int64_t> splits = {},
                                          const Options& options = {}) {
  const detail::Rows rows = detail::alltoall(detail::view_of(values), splits, options);
  return {rows.values<std::remove_const_t<T>>(), rows.counts};
}

/// Reduces the values across the ranks, and returns this rank's block of the result. If the length
/// does not divide evenly, the first ranks get one more value each. It works on host memory only.
template <typename T, std::size_t kExtent>
std::vector<std::remove_const_t<T>> reducescatter(std::span<T, kExtent> values,
                                                  const Options& options = {}) {
  const detail::Rows rows = detail::reducescatter(detail::view_of(values), options);
  return rows.values<std::remove_const_t<T>>();
}

/// Like allgather(), but writes into `output`, and also works on GPU memory. All ranks' inputs must
/// have the same length, and `output` must have that length times the number of ranks.
template <detail::Writable T, std::size_t kExtent>
void allgather_into(std::span<const std::type_identity_t<T>> input, std::span<T, kExtent> output,
                    const Options& options = {}) {
  detail::run_into(detail::Blockwise::kAllgather, detail::view_of(input), detail::view_of(output),
                   options);
}

/// Like alltoall() with equal blocks, but writes into `output`, and also works on GPU memory. The
/// inputs and outputs of all ranks must have the same length.
template <detail::Writable T, std::size_t kExtent>
void alltoall_into(std::span<const std::type_identity_t<T>> input, std::span<T, kExtent> output,
                   const Options& options = {}) {
  detail::run_into(detail::Blockwise::kAlltoall, detail::view_of(input), detail::view_of(output),
                   options);
}

/// Like reducescatter(), but writes into `output`, and also works on GPU memory. `output` must have
/// the length of this rank's block.
template <detail::Writable T, std::size_t kExtent>
void reducescatter_into(std::span<const std::type_identity_t<T>> input,
                        std::span<T, kExtent> output, const Options& options = {}) {
  detail::run_into(detail::Blockwise::kReducescatter, detail::view_of(input),
                   detail::view_of(output), options);
}

/// Sends the values to the global rank `to`. It returns only once that rank has received them, so
/// two ranks that both send before they receive need send_async().
template <typename T, std::size_t kExtent>
void send(std::span<T, kExtent> values, int to, const MessageOptions& options = {}) {
  detail::send(detail::view_of(values), to, options, detail::Mode::kBlocking).wait();
}

/// Starts a send, and returns at once.
template <typename T, std::size_t kExtent>
[[nodiscard]] Handle send_async(std::span<T, kExtent> values, int to,
                                const MessageOptions& options = {}) {
  return detail::send(detail::view_of(values), to, options, detail::Mode::kAsync);
}

/// Receives into `values` the oldest message from the global rank `from` that has the same tag and
/// process set, and returns the sender's rank. The message must have the same element type and
/// length as `values`.
template <detail::Writable T, std::size_t kExtent>
int recv(std::span<T, kExtent> values, int from = kAnyRank, const MessageOptions& options = {}) {
  Handle handle = detail::recv(detail::view_of(values), from, options, detail::Mode::kBlocking);
  handle.wait();
  return handle.source();
}

/// Starts a receive, and returns at once. After the wait, Handle::source() gives the sender.
template <detail::Writable T, std::size_t kExtent>
[[nodiscard]] Handle recv_async(std::span<T, kExtent> values, int from = kAnyRank,
                                const MessageOptions& options = {}) {
  return detail::recv(detail::view_of(values), from, options, detail::Mode::kAsync);
}

/// Returns once every member of the process set has called it.
ROUNDEL_API void barrier(ProcessSet process_set = {});

}  // namespace roundel
