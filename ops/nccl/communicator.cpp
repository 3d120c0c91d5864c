#include "ops/nccl/communicator.hpp"

#include <fmt/format.h>

#include <thread>
#include <utility>

namespace roundel::gpu {
namespace {

/// The oldest NCCL whose non-blocking communicators are safe. From 2.19 to 2.25, using a second
/// communicator can crash; up to 2.23, NCCL's background thread creates a context on GPU 0; and up
/// to 2.18, only the thread that began a call can abort it. Non-blocking is preferred because a
/// blocking communicator cannot be aborted while it connects to its peers.
constexpr int kOldestNonBlockingVersion = 22600;

void check_result(const nccl::Table& table, nccl::Result result, nccl::Comm comm) {
  if (result == nccl::Result::kSuccess || result == nccl::Result::kInProgress) return;
  const char* last = table.get_last_error(comm);
  const std::string_view detail = last == nullptr ? "" : last;
  throw CollectiveError(fmt::format("NCCL says: {}{}{}. NCCL_DEBUG=WARN makes it say more",
                                    table.get_error_string(result), detail.empty() ? "" : ": ",
                                    detail.substr(0, detail.find_last_not_of(".\n") + 1)));
}

}  // namespace

nccl::UniqueId make_unique_id(const nccl::Table& table) {
  nccl::UniqueId id{};
  check_result(table, table.get_unique_id(&id), nullptr);
  return id;
}

Communicator::Communicator(Stream stream, const nccl::UniqueId& id, std::size_t group_size,
                           std::size_t group_rank)
    : stream_(std::move(stream)),
      table_(&stream_.device().api().nccl().table),
      id_(id),
      group_size_(group_size),
      group_rank_(group_rank) {}

Task Communicator::open() {
  nccl::Config config;
  config.blocking = stream_.device().api().nccl().version < kOldestNonBlockingVersion ? 1 : 0;
  check(table_->comm_init_rank_config(&comm_, static_cast<int>(group_size_), id_,
                                      static_cast<int>(group_rank_), &config));
  co_await finish_call();
}

Task Communicator::close() {
  check(table_->comm_finalize(comm_));
  co_await finish_call();
  check(table_->comm_destroy(std::exchange(comm_, nullptr)));
}

// The aborts run concurrently, because each waits for the device, where another communicator's
// kernel may be stuck. ncclGroupStart would have the same effect, but only on newer releases.
void Communicator::abort(std::span<const std::shared_ptr<Communicator>> all) {
  std::vector<std::jthread> threads;
  for (const auto& communicator : all) {
    if (!communicator->is_open()) continue;
    threads.emplace_back([&communicator] {
      const Device& device = communicator->stream_.device();
      device.api().set_device(device.ordinal());
      communicator->table_->comm_abort(std::exchange(communicator->comm_, nullptr));
    });
  }
}

nccl::Op Communicator::premultiplied_sum(nccl::Type type, std::uint64_t scalar) {
  const std::pair key(type, scalar);
  if (!premultiplied_sums_.contains(key)) {
    nccl::Op op{};
    // NCCL reads the first bytes of the scalar, and every host of a GPU is little-endian.
    check(table_->red_op_create_pre_mul_sum(&op, &scalar, type, nccl::Residence::kHostImmediate,
                                            comm_));
    premultiplied_sums_[key] = op;
  }
  return premultiplied_sums_[key];
}

bool Communicator::is_in_progress() {
  nccl::Result state = nccl::Result::kSuccess;
  check(table_->comm_get_async_error(comm_, &state));
  check(state);
  return state == nccl::Result::kInProgress;
}

void Communicator::check(nccl::Result result) const { check_result(*table_, result, comm_); }

}  // namespace roundel::gpu
