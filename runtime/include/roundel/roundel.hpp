// Roundel's C++ interface. See docs/cpp.md. Any thread may call anything.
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

/// Starts Roundel on every rank. Under an MPI launcher it initialises MPI, unless the program
/// already has. Without a launcher the job has one rank.
ROUNDEL_API void init();
/// Stops Roundel, and runs automatically at exit. A program that finalises MPI itself must call it
/// before MPI_Finalize.
ROUNDEL_API void shutdown();
ROUNDEL_API bool is_initialized();

ROUNDEL_API int rank();
ROUNDEL_API int size();
ROUNDEL_API int local_rank();
ROUNDEL_API int local_size();
ROUNDEL_API int cross_rank();
ROUNDEL_API int cross_size();

/// The ordinal of this rank's GPU, if CUDA shows any: the one that the calling thread has made
/// current, or else the one that the local rank selects. The first call on a GPU's memory fixes it.
ROUNDEL_API std::optional<int> device();

/// Says that a call's buffers are in a GPU's memory. The call comes after the work on `stream` so
/// far, and waiting for it makes that stream wait, but not the host.
struct Gpu {
  int device = -1;         // what device() gives
  void* stream = nullptr;  // a cudaStream_t
};

/// The handle of a group of ranks that collectives can run on. The default is all ranks.
struct ProcessSet {
  int id = 0;
};

/// Every rank must call these two, in the same order, even if it is not a member of the set.
ROUNDEL_API ProcessSet add_process_set(std::vector<int> ranks);
ROUNDEL_API void remove_process_set(ProcessSet process_set);

/// The optional arguments of a collective.
struct Options {
  /// Named operations match across ranks in any order; unnamed ones in the order of the calls.
  std::string name{};
  /// These three are for allreduce and reducescatter.
  ReduceOp op = ReduceOp::kAverage;
  double prescale = 1.0;
  double postscale = 1.0;
  ProcessSet process_set{};
  std::optional<Gpu> gpu{};  // without it, the buffers are in host memory
};

/// The optional arguments of a send or a receive.
struct MessageOptions {
  int tag = 0;  // a send matches only a receive with the same, which is 0 or more
  ProcessSet process_set{};
  std::optional<Gpu> gpu{};
};

/// In place of a rank, it has a receive take a message from any.
inline constexpr int kAnyRank = -1;

struct Work;

/// The handle of an operation in flight. The program must not touch the operation's buffers until
/// wait() returns or throws. The destructor also waits, but drops any error. One thread at a time.
class ROUNDEL_API Handle {
 public:
  explicit Handle(std::unique_ptr<Work> work);
  Handle(Handle&& other) noexcept;
  Handle& operator=(Handle&& other) noexcept;
  ~Handle();

  [[nodiscard]] bool done() const;
  /// Throws CollectiveError if the operation failed.
  void wait();
  /// The rank that a receive has taken its message from, once wait() has returned.
  [[nodiscard]] int source() const;

 private:
  std::unique_ptr<Work> work_;
};

/// An operation that has been checked and described once, and can be started many times, like a
/// persistent request of MPI. It uses the same buffers each time, and they must outlive it. The
/// destructor waits, but drops any error. One thread at a time.
class ROUNDEL_API Persistent {
 public:
  struct State;

  explicit Persistent(std::unique_ptr<State> state);
  Persistent(Persistent&& other) noexcept;
  Persistent& operator=(Persistent&& other) noexcept;
  ~Persistent();

  /// Throws UsageError if the last start has not been waited for.
  void start();
  [[nodiscard]] bool done() const;
  /// Throws CollectiveError if the last start failed.
  void wait();
  /// start() and wait(), with no switch of threads between them.
  void run();

 private:
  [[nodiscard]] State& state() const;

  std::unique_ptr<State> state_;
};

class CapturedGraph;

/// The collectives in a CUDA graph. Make one as soon as cudaStreamEndCapture has returned. One
/// thread at a time.
class ROUNDEL_API Graph {
 public:
  Graph();
  Graph(Graph&& other) noexcept;
  Graph& operator=(Graph&& other) noexcept;
  ~Graph();

  /// Calls `launch`, which must launch the graph on `stream`, once every rank is about to.
  void replay(void* stream, const std::function<void()>& launch);

 private:
  std::unique_ptr<CapturedGraph> captured_;
};

/// What allgather and alltoall return: every rank's block in rank order, and the blocks' lengths.
template <typename T>
struct Gathered {
  std::vector<T> values;
  std::vector<std::int64_t> counts;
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

/// Reduces the values across the ranks, in place.
template <detail::Writable T, std::size_t kExtent>
void allreduce(std::span<T, kExtent> values, const Options& options = {}) {
  detail::allreduce({detail::view_of(values)}, {}, options, detail::Mode::kBlocking).wait();
}

template <detail::Writable T, std::size_t kExtent>
void allreduce(std::span<const std::type_identity_t<T>> input, std::span<T, kExtent> output,
               const Options& options = {}) {
  detail::allreduce({detail::view_of(input)}, {detail::view_of(output)}, options,
                    detail::Mode::kBlocking)
      .wait();
}

template <detail::Writable T, std::size_t kExtent>
[[nodiscard]] Handle allreduce_async(std::span<T, kExtent> values, const Options& options = {}) {
  return detail::allreduce({detail::view_of(values)}, {}, options, detail::Mode::kAsync);
}

/// Prepares an allreduce in place. It involves no other rank until it is started.
template <detail::Writable T, std::size_t kExtent>
[[nodiscard]] Persistent allreduce_init(std::span<T, kExtent> values, const Options& options = {}) {
  return detail::allreduce_init(detail::view_of(values), options);
}

/// Reduces several buffers in place as one operation.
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

template <detail::Writable T, std::size_t kExtent>
[[nodiscard]] Handle broadcast_async(std::span<T, kExtent> values, int root,
                                     const Options& options = {}) {
  return detail::broadcast(detail::view_of(values), root, options, detail::Mode::kAsync);
}

/// Returns every rank's values, in rank order. The ranks' lengths may differ.
template <typename T, std::size_t kExtent>
Gathered<std::remove_const_t<T>> allgather(std::span<T, kExtent> values,
                                           const Options& options = {}) {
  const detail::Rows rows = detail::allgather(detail::view_of(values), options);
  return {rows.values<std::remove_const_t<T>>(), rows.counts};
}

/// Sends the next splits[i] values to group rank i, or an equal share if there are no splits.
template <typename T, std::size_t kExtent>
Gathered<std::remove_const_t<T>> alltoall(std::span<T, kExtent> values,
                                          std::span<const std::int64_t> splits = {},
                                          const Options& options = {}) {
  const detail::Rows rows = detail::alltoall(detail::view_of(values), splits, options);
  return {rows.values<std::remove_const_t<T>>(), rows.counts};
}

/// Reduces the values across the ranks, and returns this rank's block of the result. If the length
/// does not divide evenly, the first ranks get one more value each.
template <typename T, std::size_t kExtent>
std::vector<std::remove_const_t<T>> reducescatter(std::span<T, kExtent> values,
                                                  const Options& options = {}) {
  const detail::Rows rows = detail::reducescatter(detail::view_of(values), options);
  return rows.values<std::remove_const_t<T>>();
}

/// These three write into `output`, which must have the size of the result. All ranks' inputs
/// must have one length.
template <detail::Writable T, std::size_t kExtent>
void allgather_into(std::span<const std::type_identity_t<T>> input, std::span<T, kExtent> output,
                    const Options& options = {}) {
  detail::run_into(detail::Blockwise::kAllgather, detail::view_of(input), detail::view_of(output),
                   options);
}

template <detail::Writable T, std::size_t kExtent>
void alltoall_into(std::span<const std::type_identity_t<T>> input, std::span<T, kExtent> output,
                   const Options& options = {}) {
  detail::run_into(detail::Blockwise::kAlltoall, detail::view_of(input), detail::view_of(output),
                   options);
}

template <detail::Writable T, std::size_t kExtent>
void reducescatter_into(std::span<const std::type_identity_t<T>> input,
                        std::span<T, kExtent> output, const Options& options = {}) {
  detail::run_into(detail::Blockwise::kReducescatter, detail::view_of(input),
                   detail::view_of(output), options);
}

/// Sends the values to the global rank `to`, and returns once that has received them.
template <typename T, std::size_t kExtent>
void send(std::span<T, kExtent> values, int to, const MessageOptions& options = {}) {
  detail::send(detail::view_of(values), to, options, detail::Mode::kBlocking).wait();
}

template <typename T, std::size_t kExtent>
[[nodiscard]] Handle send_async(std::span<T, kExtent> values, int to,
                                const MessageOptions& options = {}) {
  return detail::send(detail::view_of(values), to, options, detail::Mode::kAsync);
}

/// Fills the values with the oldest message of the rank `from` that has the tag, and returns that
/// rank. The message must have the same type and length.
template <detail::Writable T, std::size_t kExtent>
int recv(std::span<T, kExtent> values, int from = kAnyRank, const MessageOptions& options = {}) {
  Handle handle = detail::recv(detail::view_of(values), from, options, detail::Mode::kBlocking);
  handle.wait();
  return handle.source();
}

template <detail::Writable T, std::size_t kExtent>
[[nodiscard]] Handle recv_async(std::span<T, kExtent> values, int from = kAnyRank,
                                const MessageOptions& options = {}) {
  return detail::recv(detail::view_of(values), from, options, detail::Mode::kAsync);
}

ROUNDEL_API void barrier(ProcessSet process_set = {});

}  // namespace roundel
