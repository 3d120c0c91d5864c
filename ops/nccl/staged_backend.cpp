#include "ops/nccl/staged_backend.hpp"

namespace roundel::gpu {
namespace {

/// Pinned host memory with one list for each of some device lists, which must outlive it.
class HostCopy {
 public:
  HostCopy(Staging& staging, std::span<const ByteList> device)
      : stream_(&staging.stream()), device_(device) {
    block_ = staging.borrow(total_size(device));
    std::byte* next = block_.get();
    for (const ByteList& list : device) {
      host.emplace_back(next, list.size());
      next += list.size();
    }
  }
  HostCopy(Staging& staging, const ByteList& device) : HostCopy(staging, {&device, 1}) {}

  void download() const {
    for (std::size_t i = 0; i < host.size(); ++i) stream_->copy(device_[i], host[i]);
  }
  void upload() const {
    for (std::size_t i = 0; i < host.size(); ++i) stream_->copy(host[i], device_[i]);
  }

  std::vector<ByteList> host;

 private:
  const Stream* stream_;
  std::span<const ByteList> device_;
  std::shared_ptr<std::byte> block_;
};

}  // namespace

StagedBackend::StagedBackend(Backend& host, Staging& staging, std::size_t group_rank,
                             std::size_t chunk)
    : host_(&host),
      staging_(&staging),
      group_rank_(group_rank),
      chunk_(chunk - chunk % sizeof(WidestWord)) {}

Task StagedBackend::allreduce(Reduction reduction, const ByteList& input, const ByteList& output) {
  const std::size_t chunk = reduction.combine == Combine::kAdasum ? input.size() : chunk_;
  for (std::size_t offset = 0; offset < input.size(); offset += chunk) {
    const ByteList terms = input.slice(offset, chunk);
    const HostCopy staged(*staging_, terms);
    staged.download();
    co_await staging_->drain();
    co_await host_->allreduce(reduction, staged.host[0], staged.host[0]);
    stream().copy(staged.host[0], output.slice(offset, chunk));
  }
}

Task StagedBackend::broadcast(const ByteList& data, std::size_t root) {
  for (std::size_t offset = 0; offset < data.size(); offset += chunk_) {
    const ByteList part = data.slice(offset, chunk_);
    const HostCopy staged(*staging_, part);
    if (root == group_rank_) staged.download();
    co_await staging_->drain();
    co_await host_->broadcast(staged.host[0], root);
    if (root != group_rank_) staged.upload();
  }
}

Task StagedBackend::reducescatter(Reduction reduction, Blocks blocks, const ByteList& output) {
  const HostCopy sent(*staging_, blocks);
  const HostCopy received(*staging_, output);
  sent.download();
  co_await staging_->drain();
  co_await host_->reducescatter(reduction, sent.host, received.host[0]);
  received.upload();
}

Task StagedBackend::allgather(const ByteList& input, Blocks blocks) {
  const std::size_t step = std::max(chunk_ / blocks.size(), sizeof(WidestWord));
  const std::size_t end = longest(blocks);
  for (std::size_t offset = 0; offset < end; offset += step) {
    std::vector<ByteList> parts;
    for (const ByteList& block : blocks) parts.push_back(block.slice(offset, step));
    const HostCopy all(*staging_, parts);
    stream().copy(input.slice(offset, step), all.host[group_rank_]);
    co_await staging_->drain();
    co_await host_->allgather(all.host[group_rank_], all.host);
    all.upload();
  }
}

Task StagedBackend::alltoall(std::span<const ByteList> outgoing,
                             std::span<const ByteList> incoming) {
  const HostCopy sent(*staging_, outgoing);
  const HostCopy received(*staging_, incoming);
  sent.download();
  co_await staging_->drain();
  co_await host_->alltoall(sent.host, received.host);
  received.upload();
}

}  // namespace roundel::gpu
