#include "tests/ops/conformance/conformance.hpp"

#include <doctest/doctest.h>

#include <deque>
#include <numeric>

#include "tests/support/oracle.hpp"
#include "tests/support/thread_world.hpp"

namespace roundel::test {
namespace {

using Random = std::mt19937_64;

template <typename T>
T pick(Random& random, std::initializer_list<T> choices) {
  return *(choices.begin() + random() % choices.size());
}

/// A matrix that owns its memory, in one of several layouts. It is on the GPU if `gpu` is given.
class Matrix {
 public:
  Matrix(DType dtype, std::int64_t rows, std::int64_t columns, int layout, const GpuProgram* gpu)
      : gpu_(gpu),
        element_(static_cast<std::int64_t>(size_of(dtype))),
        memory_(static_cast<std::size_t>((rows + 1) * (2 * columns + 1) * element_)),
        view_{memory_.data(), dtype, {rows, columns}, {columns, 1}} {
    if (layout == 1) view_.strides = {1, rows};
    if (layout == 2) view_.strides = {2 * columns + 1, 2};
    if (layout == 3) {
      view_.strides = {-columns, 1};
      view_.data = &memory_[static_cast<std::size_t>(rows * columns * element_)];
    }
    if (gpu != nullptr) on_gpu_ = gpu->allocate(memory_.size());
  }

  [[nodiscard]] TensorView view() const {
    TensorView view = view_;
    if (on_gpu_) view.data = on_gpu_.get() + (static_cast<std::byte*>(view_.data) - memory_.data());
    return view;
  }

  void write(const Bytes& row_major) const {
    for (std::size_t at = 0; at < row_major.size(); ++at) byte(at) = row_major[at];
    if (on_gpu_) gpu_->upload(memory_.data(), memory_.size(), on_gpu_.get());
  }
  [[nodiscard]] Bytes read() {
    if (on_gpu_) {
      const Bytes bytes = gpu_->download(on_gpu_.get(), memory_.size());
      std::copy(bytes.begin(), bytes.end(), memory_.begin());
    }
    Bytes row_major(bytes_of(view_));
    for (std::size_t at = 0; at < row_major.size(); ++at) row_major[at] = byte(at);
    return row_major;
  }

 private:
  [[nodiscard]] std::byte& byte(std::size_t at) const {
    const auto [index, within] = std::div(static_cast<std::int64_t>(at), element_);
    const auto [row, column] = std::div(index, view_.shape[1]);
    const std::int64_t offset = row * view_.strides[0] + column * view_.strides[1];
    return static_cast<std::byte*>(view_.data)[offset * element_ + within];
  }

  const GpuProgram* gpu_;
  std::int64_t element_;
  Bytes memory_;
  TensorView view_;  // of memory_
  std::shared_ptr<std::byte> on_gpu_;
};

Bytes rows_of(const Bytes& bytes, std::int64_t first, std::int64_t count, std::int64_t row_bytes) {
  return {bytes.begin() + first * row_bytes, bytes.begin() + (first + count) * row_bytes};
}

/// One random operation and its expected result, as one rank sees it. Every rank derives all the
/// ranks' data from the seeds.
class ConformanceCase {
 public:
  ConformanceCase(std::uint64_t seed, std::uint64_t data_seed, const std::vector<int>& ranks,
                  std::size_t me, const std::vector<int>& hosts, const GpuProgram* gpu)
      : shapes_(seed), data_(data_seed), group_size_(ranks.size()), me_(me), gpu_(gpu) {
    for (std::size_t member = 0; member < ranks.size() && !hosts.empty(); ++member) {
      hosts_.push_back(hosts[static_cast<std::size_t>(ranks[member])]);
    }
    request.kind =
        pick(shapes_, {Kind::kAllreduce, Kind::kAllreduce, Kind::kAllreduce, Kind::kBroadcast,
                       Kind::kAllgather, Kind::kAlltoall, Kind::kReducescatter, Kind::kBarrier});
    request.op = pick(shapes_, {ReduceOp::kAverage, ReduceOp::kSum, ReduceOp::kSum, ReduceOp::kMin,
                                ReduceOp::kMax, ReduceOp::kProduct});
    request.prescale = pick(shapes_, {1.0, 1.0, 1.0, 0.5});
    request.postscale = pick(shapes_, {1.0, 1.0, 1.0, 0.3});
    root_ = shapes_() % group_size_;
    request.root = ranks[root_];
    request.has_outputs = has_result(request.kind) && shapes_() % 3 != 0;
    if (request.has_outputs) {
      add_operands_with_outputs(ranks);
      return;
    }
    const std::size_t operands =
        is_elementwise(request.kind) ? pick(shapes_, {1U, 1U, 1U, 0U, 5U}) : 1;
    for (std::size_t i = 0; request.kind != Kind::kBarrier && i < operands; ++i) add_operand();
  }

  void check(const Operation& operation) const {
    INFO(operation.title(), " on group rank ", me_);
    for (const Expectation& expected : expectations_) {
      CHECK(same_elements(expected.matrix->view().dtype, expected.matrix->read(), expected.bytes));
    }
    const OperationResult& result = operation.result;
    if (!allocates_result(request)) {
      CHECK(result.size == 0);
      return;
    }
    const DType dtype = request.operands[0].input.dtype;
    CHECK(result.shape == result_shape_);
    CHECK(result.rows_from == rows_from_);
    if (operation.stream_sync) {
      CHECK(same_elements(dtype, gpu_->result_of(operation), result_));
      return;
    }
    const std::byte* data = result.data.get();
    CHECK(same_elements(dtype, {data, data + count_of(result.shape) * size_of(dtype)}, result_));
  }

  Request request;

 private:
  /// A matrix, and the bytes that it must hold after the operation.
  struct Expectation {
    std::shared_ptr<Matrix> matrix;
    Bytes bytes;
  };

  DType pick_dtype() {
    const bool scales =
        request.op == ReduceOp::kAverage || request.prescale != 1 || request.postscale != 1;
    while (true) {
      const auto dtype = static_cast<DType>(shapes_() % kDTypes.size());
      const bool is_complex = info(dtype).category == Category::kComplex;
      const bool refused =
          (dtype == DType::kBool && scales) || (is_complex && request.op > ReduceOp::kSum);
      if (!refused || !reduces(request.kind)) return dtype;
    }
  }

  std::int64_t pick_rows(Random& random) const {
    return static_cast<std::int64_t>(
        random() % pick(random, {2U, 12U, 12U, 100U, 1500U / static_cast<unsigned>(group_size_)}));
  }

  Bytes pick_elements(DType dtype, std::size_t count) {
    if (hosts_.empty()) return exact_elements(dtype, count, data_);
    Bytes elements = arbitrary_elements(dtype, count, data_);
    const bool spans_hosts = std::ranges::count(hosts_, hosts_.front()) < std::ssize(hosts_);
    if (request.op == ReduceOp::kAverage && spans_hosts && group_size_ > 2) {
      avoid_underflow(dtype, elements);
    }
    return elements;
  }

  void add_operand() {
    const DType dtype = pick_dtype();
    const auto columns = pick<std::int64_t>(shapes_, {0, 1, 1, 1, 3, 3, 7});
    std::vector<std::int64_t> rows(group_size_, pick_rows(shapes_));
    std::vector<Bytes> inputs;
    for (std::int64_t& count : rows) {
      if (request.kind == Kind::kAllgather || request.kind == Kind::kAlltoall) {
        count = pick_rows(data_);
      }
      const auto elements = static_cast<std::size_t>(count * columns);
      inputs.push_back(pick_elements(dtype, elements));
    }
    // Usually the ranks share a layout, but each may have its own.
    const auto layout = static_cast<int>(
        (pick(shapes_, {0U, 0U, 1U, 1U, 2U, 3U}) + (shapes_() % 4 == 0 ? me_ : 0)) % 4);
    const GpuProgram* gpu = gpu_ != nullptr && shapes_() % 8 != 0 ? gpu_ : nullptr;
    const auto input = std::make_shared<Matrix>(dtype, rows[me_], columns, layout, gpu);
    input->write(inputs[me_]);
    Operand& operand = request.operands.emplace_back(Operand{input->view(), {}, {}});
    if (gpu != nullptr) operand.device = gpu->ordinal();
    expectations_.push_back({input, inputs[me_]});

    const Arithmetic how{request.op, request.prescale, request.postscale, hosts_};
    const Bytes total =
        reduces(request.kind) ? expected_reduction(dtype, how, inputs) : inputs[root_];
    if (!is_elementwise(request.kind)) {
      return expect_rows(inputs, total, rows, columns, static_cast<std::int64_t>(size_of(dtype)));
    }
    if (shapes_() % 2 == 0) {
      const int other = pick(shapes_, {layout, layout, 0});
      expectations_.push_back(
          {std::make_shared<Matrix>(dtype, rows[me_], columns, other, gpu), {}});
      operand.output = expectations_.back().matrix->view();
    }
    expectations_.back().bytes = total;
  }

  /// What the tensors of one operand have in common.
  struct Format {
    DType dtype;
    std::int64_t columns;
    const GpuProgram* gpu;

    [[nodiscard]] std::int64_t row_bytes() const {
      return columns * static_cast<std::int64_t>(size_of(dtype));
    }
    [[nodiscard]] int device() const { return gpu != nullptr ? gpu->ordinal() : kHost; }
  };

  Format pick_format() {
    const DType dtype = pick_dtype();
    const auto columns = pick<std::int64_t>(shapes_, {0, 1, 1, 1, 3, 3, 7});
    return {dtype, columns, gpu_ != nullptr && shapes_() % 8 != 0 ? gpu_ : nullptr};
  }

  int pick_layout() {
    const unsigned shared = pick(shapes_, {0U, 0U, 0U, 0U, 1U, 1U, 2U, 3U});
    return static_cast<int>((shared + (shapes_() % 4 == 0 ? me_ : 0)) % 4);
  }

  /// One array of `rows` rows for each rank.
  std::vector<Bytes> pick_inputs(const Format& format, std::int64_t rows) {
    const auto elements = static_cast<std::size_t>(rows * format.columns);
    std::vector<Bytes> inputs(group_size_);
    for (Bytes& input : inputs) {
      input = pick_elements(format.dtype, elements);
    }
    return inputs;
  }

  /// Makes a matrix that holds `before`, if that is not empty, and must come to hold `after`.
  TensorView expect(const Format& format, std::int64_t rows, int layout, const Bytes& before,
                    const Bytes& after) {
    const auto matrix =
        std::make_shared<Matrix>(format.dtype, rows, format.columns, layout, format.gpu);
    expectations_.push_back({matrix, after});
    if (!before.empty()) matrix->write(before);
    return matrix->view();
  }

  void add_operands_with_outputs(const std::vector<int>& ranks) {
    if (shapes_() % 2 == 0) {
      for (auto left = pick(shapes_, {1, 1, 1, 0, 3}); left > 0; --left) add_whole_tensors();
    } else if (request.kind == Kind::kAllgather) {
      const bool is_even = shapes_() % 2 == 0;
      const Format format = pick_format();
      const std::int64_t rows = pick_rows(shapes_);
      for (std::size_t index = 0; index < group_size_ + (is_even ? 0 : 2); ++index) {
        const std::size_t owner = is_even ? index : shapes_() % group_size_;
        const Format own = is_even ? format : pick_format();
        add_owned_tensor(own, is_even ? rows : pick_rows(shapes_), owner, ranks[owner]);
      }
    } else {
      const Format format = pick_format();
      const std::int64_t rows = shapes_() % 2 == 0 ? pick_rows(shapes_) : 0;
      if (request.kind == Kind::kAlltoall) return add_exchanged_blocks(format, ranks);
      for (std::size_t peer = group_size_; peer-- > 0;) {
        add_reduced_block(format, rows != 0 ? rows : pick_rows(shapes_), peer, ranks[peer]);
      }
    }
  }

  /// An operand without a peer. Sometimes its smaller tensor is a part of its larger one.
  void add_whole_tensors() {
    const Format format = pick_format();
    const auto size = static_cast<std::int64_t>(group_size_);
    const auto me = static_cast<std::int64_t>(me_);
    const std::int64_t each = pick_rows(shapes_) / 2;
    const bool gathers = request.kind == Kind::kAllgather;
    const std::int64_t rows_in = gathers ? each : each * size;
    const std::int64_t rows_out = reduces(request.kind) ? each : each * size;
    const std::vector<Bytes> inputs = pick_inputs(format, rows_in);
    Bytes result;
    if (reduces(request.kind)) {
      result = rows_of(total_of(format, inputs), me * each, each, format.row_bytes());
    }
    for (std::size_t sender = 0; sender < group_size_ && !reduces(request.kind); ++sender) {
      const Bytes block =
          rows_of(inputs[sender], gathers ? 0 : me * each, each, format.row_bytes());
      result.insert(result.end(), block.begin(), block.end());
    }
    Operand& operand = request.operands.emplace_back(Operand{{}, {}, {}, format.device()});
    if (shapes_() % 3 != 0) {
      operand.input = expect(format, rows_in, pick_layout(), inputs[me_], inputs[me_]);
      operand.output = expect(format, rows_out, pick_layout(), {}, result);
      return;
    }
    const std::int64_t block = shapes_() % 2 == 0 ? me : 0;
    const std::int64_t offset = rows_in == rows_out ? 0 : block * each * format.row_bytes();
    Bytes before(static_cast<std::size_t>(each * size * format.row_bytes()));
    std::ranges::copy(inputs[me_], before.begin() + (gathers ? offset : 0));
    Bytes after = before;
    std::ranges::copy(result, after.begin() + (gathers ? 0 : offset));
    operand.output = operand.input = expect(format, each * size, 0, before, after);
    TensorView& part = gathers ? operand.input : *operand.output;
    part.shape.front() = std::min(rows_in, rows_out);
    part.data = static_cast<std::byte*>(part.data) + offset;
  }

  void add_owned_tensor(const Format& format, std::int64_t rows, std::size_t owner, int peer) {
    const std::vector<Bytes> inputs = pick_inputs(format, rows);
    const bool is_in_place = shapes_() % 2 == 0;
    const TensorView input =
        expect(format, rows, pick_layout(), inputs[me_], inputs[is_in_place ? owner : me_]);
    Operand& operand = request.operands.emplace_back(Operand{input, {}, {}, format.device(), peer});
    if (!is_in_place) operand.output = expect(format, rows, pick_layout(), {}, inputs[owner]);
  }

  void add_reduced_block(const Format& format, std::int64_t rows, std::size_t owner, int peer) {
    const std::vector<Bytes> inputs = pick_inputs(format, rows);
    const TensorView input = expect(format, rows, pick_layout(), inputs[me_], inputs[me_]);
    Operand& operand = request.operands.emplace_back(Operand{input, {}, {}, format.device(), peer});
    const int layout = pick_layout();
    if (owner == me_) operand.output = expect(format, rows, layout, {}, total_of(format, inputs));
  }

  void add_exchanged_blocks(const Format& format, const std::vector<int>& ranks) {
    for (const int peer : ranks) request.operands.push_back({{}, {}, {}, format.device(), peer});
    for (std::size_t from = 0; from < group_size_; ++from) {
      for (std::size_t to = 0; to < group_size_; ++to) {
        const std::int64_t rows = pick_rows(data_) / 4;
        const auto elements = static_cast<std::size_t>(rows * format.columns);
        const Bytes block = exact_elements(format.dtype, elements, data_);
        const int layout = pick_layout();
        if (from == me_) request.operands[to].input = expect(format, rows, layout, block, block);
        if (to == me_) request.operands[from].output = expect(format, rows, layout, {}, block);
      }
    }
  }

  [[nodiscard]] Bytes total_of(const Format& format, const std::vector<Bytes>& inputs) const {
    return expected_reduction(format.dtype,
                              {request.op, request.prescale, request.postscale, hosts_}, inputs);
  }

  void expect_rows(const std::vector<Bytes>& inputs, const Bytes& total,
                   const std::vector<std::int64_t>& rows, std::int64_t columns,
                   std::int64_t element) {
    if (request.kind == Kind::kReducescatter) {
      const auto me = static_cast<std::int64_t>(me_);
      const auto [each, extra] = std::div(rows[0], static_cast<std::int64_t>(group_size_));
      result_shape_ = {each + (me < extra ? 1 : 0), columns};
      result_ =
          rows_of(total, me * each + std::min(me, extra), result_shape_[0], columns * element);
      return;
    }
    for (std::size_t sender = 0; sender < group_size_; ++sender) {
      std::int64_t first = 0;
      std::int64_t count = rows[sender];
      if (request.kind == Kind::kAlltoall) {
        std::vector<std::int64_t> cuts{0};
        for (std::size_t i = 0; i < group_size_; ++i) {
          cuts.push_back(
              static_cast<std::int64_t>(data_() % static_cast<std::uint64_t>(count + 1)));
        }
        std::sort(cuts.begin(), cuts.end());
        first = cuts[me_];
        count = cuts[me_ + 1] - first;
        std::adjacent_difference(cuts.begin(), cuts.end(), cuts.begin());
        if (sender == me_) request.splits.emplace(cuts.begin() + 1, cuts.end());
      }
      const Bytes block = rows_of(inputs[sender], first, count, columns * element);
      result_.insert(result_.end(), block.begin(), block.end());
      rows_from_.push_back(count);
    }
    result_shape_ = {std::reduce(rows_from_.begin(), rows_from_.end()), columns};
  }

  Random shapes_;  // decides all that is in the signature
  Random data_;
  std::size_t group_size_;
  std::size_t me_;
  std::vector<int> hosts_;  // by group rank
  const GpuProgram* gpu_;
  std::size_t root_ = 0;
  std::vector<Expectation> expectations_;
  Bytes result_;
  std::vector<std::int64_t> result_shape_;
  std::vector<std::int64_t> rows_from_;
};

/// Moves the named cases to random positions. Unnamed ones keep their order, since ranks match them
/// by it.
void shuffle_named(std::vector<ConformanceCase>& cases, Random& random) {
  std::vector<ConformanceCase> named;
  std::vector<ConformanceCase> rest;
  for (ConformanceCase& one : cases) {
    (one.request.name.empty() ? rest : named).push_back(std::move(one));
  }
  for (ConformanceCase& one : named) {
    rest.insert(rest.begin() + static_cast<std::ptrdiff_t>(random() % (rest.size() + 1)),
                std::move(one));
  }
  cases = std::move(rest);
}

/// Reduces so many copies of a vector in one operation, and returns the result of the first.
Bytes reduce_vector(Runtime& runtime, const GpuProgram* gpu, Kind kind, const Arithmetic& how,
                    DType dtype, const Bytes& values, std::size_t copies = 1) {
  Request request;
  request.kind = kind;
  request.op = how.op;
  request.prescale = how.prescale;
  request.postscale = how.postscale;
  std::deque<Matrix> vectors;
  while (vectors.size() < copies) {
    const Matrix& vector = vectors.emplace_back(dtype, values.size() / size_of(dtype), 1, 0, gpu);
    vector.write(values);
    request.operands.push_back({vector.view(), {}, {}, gpu != nullptr ? gpu->ordinal() : kHost});
  }
  const Work work = runtime.submit(request, Then::kWait);
  work.wait();
  if (gpu != nullptr) gpu->wait(work);
  if (kind == Kind::kAllreduce) return vectors.front().read();
  if (gpu != nullptr) return gpu->result_of(*work.operation);
  const OperationResult& result = work.operation->result;
  return {result.data.get(), result.data.get() + result.size};
}

/// `count` copies of the bytes of `value`.
template <typename T>
Bytes repeated(T value, std::size_t count) {
  const std::vector<T> values(count, value);
  const auto bytes = std::as_bytes(std::span(values));
  return {bytes.begin(), bytes.end()};
}

}  // namespace

Environment tiny_chunks() {
  return {{"ROUNDEL_SHM_CHUNK_SIZE", "512"},
          {"ROUNDEL_MPI_CHUNK_SIZE", "1536"},
          {"ROUNDEL_GPU_BUFFER_SIZE", "3000"},
          {"ROUNDEL_FUSION_THRESHOLD", "20K"},
          {"ROUNDEL_CACHE_CAPACITY", "12"}};
}

void check_conformance(Runtime& runtime, const std::map<int, std::vector<int>>& process_sets,
                       std::uint64_t seed, int waves, const std::vector<int>& hosts,
                       const GpuProgram* gpu) {
  const int rank = runtime.placement().rank;
  Random shared(seed);
  Random own(seed + 1 + static_cast<std::uint64_t>(rank));
  for (int wave = 0; wave < waves; ++wave) {
    INFO("seed ", seed, ", wave ", wave);
    std::vector<ConformanceCase> cases;
    for (const auto& [id, ranks] : process_sets) {
      const auto me =
          static_cast<std::size_t>(std::find(ranks.begin(), ranks.end(), rank) - ranks.begin());
      for (std::uint64_t index = shared() % 14; index-- > 0;) {
        // Half the signatures recur under their name, and so come from the cache.
        const std::uint64_t shape_seed = shared() % 2 == 0 ? seed + index : shared();
        const std::uint64_t data_seed = shared();
        if (me == ranks.size()) continue;
        Request& request = cases.emplace_back(shape_seed, data_seed, ranks, me, hosts, gpu).request;
        request.process_set = id;
        if (index % 3 != 0) request.name = "tensor " + std::to_string(index);
      }
    }
    shuffle_named(cases, own);
    std::vector<Work> works;
    for (const ConformanceCase& one : cases) {
      works.push_back(runtime.submit(one.request, own() % 2 == 0 ? Then::kCompute : Then::kWait));
      if (own() % 8 == 0) std::this_thread::sleep_for(std::chrono::microseconds(own() % 300));
    }
    for (std::size_t index = 0; index < cases.size(); ++index) {
      works[index].wait();
      if (gpu != nullptr) gpu->wait(works[index]);
      cases[index].check(*works[index].operation);
    }
  }
}

void check_large_averages(Runtime& runtime, const GpuProgram* gpu) {
  const auto ranks = static_cast<std::size_t>(runtime.placement().size);
  const bool is_first = runtime.placement().rank == 0;
  const auto check = [&]<typename T>(DType dtype, T own, T average) {
    INFO(info(dtype).name);
    const Arithmetic how{ReduceOp::kAverage};
    for (const std::size_t share : {2U, 300U}) {
      const Bytes values = repeated(own, share * ranks);
      // On a GPU, one tensor goes to NCCL as it is, and two are packed.
      for (const std::size_t copies : {1U, 2U}) {
        CHECK(reduce_vector(runtime, gpu, Kind::kAllreduce, how, dtype, values, copies) ==
              repeated(average, share * ranks));
      }
      CHECK(reduce_vector(runtime, gpu, Kind::kReducescatter, how, dtype, values) ==
            repeated(average, share));
    }
  };
  // The first rank is 1 nearer to zero than the others, and the division is toward zero.
  check(DType::kInt64, is_first ? INT64_MAX - 1 : INT64_MAX, INT64_MAX - 1);
  check(DType::kInt64, is_first ? INT64_MIN + 1 : INT64_MIN, INT64_MIN + 1);
  check(DType::kUInt64, is_first ? UINT64_MAX - 1 : UINT64_MAX, UINT64_MAX - 1);
  // The largest powers of two, whose sums are exact in any order.
  check(DType::kFloat32, 0x1p127F, 0x1p127F);
  check(DType::kFloat64, -0x1p1023, -0x1p1023);
  check(DType::kComplex64, -0x1p127F, -0x1p127F);
  check(DType::kComplex128, 0x1p1023, 0x1p1023);
  check(DType::kFloat16, std::uint16_t{0x7800}, std::uint16_t{0x7800});
  check(DType::kBFloat16, std::uint16_t{0x7F00}, std::uint16_t{0x7F00});
}

void check_without_rank_1(Runtime& runtime, const GpuProgram* gpu) {
  const auto ranks = static_cast<std::size_t>(runtime.placement().size);
  const auto rank = static_cast<std::size_t>(runtime.placement().rank);
  constexpr std::size_t kShare = 37;
  Random random(4);
  for (std::size_t index = 0; index < kDTypes.size(); ++index) {
    const auto dtype = static_cast<DType>(index);
    if (info(dtype).category == Category::kComplex) continue;
    for (const Arithmetic& how : {Arithmetic{ReduceOp::kMin},
                                  {ReduceOp::kMax},
                                  {ReduceOp::kProduct},
                                  {ReduceOp::kMin, -2},
                                  {ReduceOp::kMax, 0.5, 2},
                                  {ReduceOp::kProduct, 1, 2}}) {
      if (dtype == DType::kBool && (how.prescale != 1 || how.postscale != 1)) continue;
      INFO(info(dtype).name, " ", name_of(how.op), " ", how.prescale, " ", how.postscale);
      std::vector<Bytes> terms(ranks);
      for (Bytes& term : terms) term = exact_elements(dtype, kShare * ranks, random);
      const Bytes own = terms[rank];
      terms.erase(terms.begin() + 1);
      const Bytes expected = expected_reduction(dtype, how, terms);
      CHECK(reduce_vector(runtime, gpu, Kind::kAllreduce, how, dtype, own, 2) == expected);
      CHECK(reduce_vector(runtime, gpu, Kind::kReducescatter, how, dtype, own) ==
            rows_of(expected, static_cast<std::int64_t>(rank), 1,
                    static_cast<std::int64_t>(kShare * size_of(dtype))));
    }
  }
}

void check_same_bits_everywhere(Runtime& runtime) {
  for (const std::size_t count : {5U, 20'000U}) {
    Random random(static_cast<std::uint64_t>(runtime.placement().rank));
    std::vector<float> first(count);
    for (float& value : first) value = std::normal_distribution<float>()(random);
    std::vector<float> again = first;
    runtime.submit(sum_of(first), Then::kWait).wait();
    runtime.submit(sum_of(again), Then::kWait).wait();
    CHECK(again == first);
    for (const ReduceOp op : {ReduceOp::kMin, ReduceOp::kMax}) {
      Request request = sum_of(again);
      request.op = op;
      runtime.submit(request, Then::kWait).wait();
      CHECK(again == first);
    }
  }
}

}  // namespace roundel::test
