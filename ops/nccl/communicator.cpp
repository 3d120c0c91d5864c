#include "ops/nccl/communicator.hpp"

#include <fmt/format.h>

#include <thread>
#include <utility>

namespace roundel::gpu {
namespace {

void check_result(const nccl::Table& table, nccl::Result result, nccl::Comm comm) {
  if (result == nccl::Result::kSuccess || result == nccl::Result::kInProgress) return;
  const char* last = table.get_last_error(comm);
  const std::string_view detail = last == nullptr ? "" : last;
  throw CollectiveError(fmt::format("NCCL says: {}{}{}. Run with NCCL_DEBUG=WARN for details",
                                    table.get_error_string(result), detail.empty() ? "" : ": ",
                                    detail.substr(0, detail.find_last_not_of(".\n") + 1)));
}

}  // namespace

nccl::UniqueId make_unique_id(const nccl::Table& table) {
  nccl::UniqueId id{};
  check_result(table, table.get_unique_id(&id), nullptr);
  return id;
}

Communicator::Communicator(const Device& device, const nccl::UniqueId& id, std::size_t group_size,
                           std::size_t group_rank)
    : device_(device),
      table_(&device.api().nccl().table),
      id_(id),
      group_size_(group_size),
      group_rank_(group_rank) {}

Task Communicator::open() {
  nccl::Config config;
  config.blocking = 1;
  nccl::Comm opened = nullptr;
  const nccl::Result result = table_->comm_init_rank_config(
      &opened, static_cast<int>(group_size_), id_, static_cast<int>(group_rank_), &config);
  is_blocking_ = result != nccl::Result::kInProgress;
  comm_ = opened;
  check(result);
  co_await finish_call();
}

Task Communicator::close() {
  check(table_->comm_finalize(handle()));
  co_await finish_call();
  check(table_->comm_destroy(comm_.exchange(nullptr)));
}

// The aborts run concurrently, because each waits for the device, where another communicator's
// kernel may be stuck. ncclGroupStart would have the same effect, but only on newer releases.
void Communicator::abort(std::span<const std::shared_ptr<Communicator>> all) {
  std::vector<std::jthread> threads;
  for (const auto& communicator : all) {
    const nccl::Comm comm = communicator->comm_.exchange(nullptr);
    if (comm == nullptr) continue;
    threads.emplace_back([&communicator, comm] {
      const Device::Scope scope(communicator->device_);
      communicator->table_->comm_abort(comm);
    });
  }
}

bool Communicator::register_buffer(std::span<std::byte> buffer) {
  if (table_->comm_register == nullptr || table_->comm_deregister == nullptr) return false;
  void* registration = nullptr;
  const nccl::Result result =
      table_->comm_register(handle(), buffer.data(), buffer.size(), &registration);
  if (result == nccl::Result::kSuccess) registration_ = registration;
  return registration_ != nullptr;  // NCCL_LOCAL_REGISTER=0 makes it succeed with none
}

void Communicator::deregister_buffer() {
  if (registration_ == nullptr) return;
  check(table_->comm_deregister(handle(), std::exchange(registration_, nullptr)));
}

nccl::Comm Communicator::handle() const {
  const nccl::Comm comm = comm_;
  if (comm == nullptr)
    throw CollectiveError(
        "NCCL's communicator has been aborted after an earlier failure; see the first error");
  return comm;
}

bool Communicator::is_in_progress() {
  nccl::Result state = nccl::Result::kSuccess;
  check(table_->comm_get_async_error(handle(), &state));
  check(state);
  return state == nccl::Result::kInProgress;
}

void Communicator::check(nccl::Result result) const { check_result(*table_, result, comm_); }

}  // namespace roundel::gpu
