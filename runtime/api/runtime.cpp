#include "runtime/api/runtime.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "runtime/negotiation/signature.hpp"
#include "runtime/submission/validation.hpp"

namespace roundel {
namespace {

void throw_if_failed(const Completion& completion) {
  if (!completion.error().empty()) throw CollectiveError(completion.error());
}

[[noreturn]] void throw_for(const Operation& operation, const UsageError& error) {
  throw UsageError(fmt::format("{}: {}", operation.title(), error.what()));
}

bool is_worth_a_launch(const Request& request) {
  constexpr std::size_t kLeastBytes = std::size_t{1} << 20;
  return request.operands.size() > 1 || bytes_of(request) >= kLeastBytes;
}

/// A list of ranks in words. A long one is cut short, and ends with a hash that tells it from
/// others.
std::string listed(const std::vector<int>& ranks) {
  constexpr std::size_t kMostShown = 64;
  std::string whole = fmt::format("[{}]", fmt::join(ranks, ", "));
  if (ranks.size() <= kMostShown) return whole;
  return fmt::format("[{}, ..., {}] ({} ranks, hash {:016x})",
                     fmt::join(std::span(ranks).first(kMostShown / 4), ", "), ranks.back(),
                     ranks.size(), std::hash<std::string>()(whole));
}

void check_members(const std::vector<int>& ranks, int size) {
  if (ranks.empty()) throw UsageError("a process set needs at least one rank");
  if (ranks.front() < 0 || ranks.back() >= size) {
    throw UsageError(fmt::format("the process set {} is out of range: ranks go from 0 to {}",
                                 listed(ranks), size - 1));
  }
  if (std::adjacent_find(ranks.begin(), ranks.end()) != ranks.end()) {
    throw UsageError(fmt::format("the process set {} repeats a rank", listed(ranks)));
  }
}

}  // namespace

bool Work::wait(const WaitOptions& options) const {
  if (!runtime->engine_.wait({&operation->completion, worker.get(), true}, options)) return false;
  throw_if_failed(operation->completion);
  return true;
}

void Work::wait_for_end(const WaitOptions& options) const {
  runtime->engine_.wait({&operation->completion, worker.get(), true}, options);
}

Runtime::Runtime(std::unique_ptr<Transport> transport, const Environment& environment,
                 ApiLoader load_api, const Findings& findings)
    : context_(std::move(transport), environment, std::move(load_api), findings),
      engine_(context_) {
  open(0, context_.all_ranks(), {});
}

Work Runtime::submit(Request request, Then then) {
  Work work = describe(std::move(request));
  launch(work, then);
  return work;
}

PreparedOperation Runtime::prepare(Request request, std::shared_ptr<void> memory) {
  Work work = describe(std::move(request));
  work.operation->memory = std::move(memory);
  work.operation->completion.end();
  PreparedOperation persistent;
  persistent.worker_ = work.worker;
  persistent.operation_ = std::move(work.operation);
  return persistent;
}

Work Runtime::start(PreparedOperation& persistent, Then then, gpu::StreamHandle stream) {
  const auto refuse = [&](std::string_view reason) {
    return UsageError(fmt::format("{}: {}", name_of(persistent.request().kind), reason));
  };
  std::shared_ptr<ProcessSetWorker> worker = persistent.worker_.lock();
  if (!worker || !worker->belongs_to(context_)) {
    throw refuse(
        "it was prepared before shutdown(), or its process set has been removed; prepare it again");
  }
  if (!persistent.is_idle()) throw refuse("its last start is still in flight; wait for it first");
  if (persistent.has_moved_) validate(persistent.request(), worker->ranks());
  persistent.has_moved_ = false;
  persistent.leave_last_start_to_gpu();
  persistent.operation_->request.stream = stream;
  Work work{shared_from_this(), std::move(worker), persistent.operation_};
  launch(work, then);
  return work;
}

Work Runtime::describe(Request&& request) {
  auto operation = std::make_shared<Operation>();
  operation->kind = request.kind;
  const bool is_message = is_point_to_point(request.kind);
  if (is_message) {
    operation->key = p2p::title_of(request);
  } else if (!request.name.empty()) {
    operation->key.append(name_of(request.kind)).append(" '").append(request.name).append("'");
  }
  std::shared_ptr<ProcessSetWorker> worker;
  try {
    {
      const std::lock_guard lock(sets_mutex_);
      const Entry& set = entry(request.process_set);
      if (!request.expected_ranks.empty() && request.expected_ranks != set.ranks) {
        throw UsageError(fmt::format(
            "it was compiled for the ranks {}, but process set {} now has {}; compile it again",
            listed(request.expected_ranks), request.process_set, listed(set.ranks)));
      }
      worker = own_entry(request.process_set).worker;
    }
    validate(request, worker->ranks());
    if (request.has_outputs) request.misfit = misfit_of(request, worker->ranks(), placement().rank);
  } catch (const UsageError& error) {
    throw_for(*operation, error);
  }
  if (!is_message) operation->signature = signature_of(request);
  operation->request = std::move(request);
  return {shared_from_this(), is_message ? nullptr : std::move(worker), std::move(operation)};
}

void Runtime::launch(const Work& work, Then then) {
  Operation& operation = *work.operation;
  if (has_gpu_tensors(operation.request)) {
    try {
      operation.stream_sync = binding().begin_stream_sync(operation.request);
    } catch (const UsageError& error) {
      throw_for(operation, error);
    }
    const bool is_captured = operation.stream_sync->capture() != nullptr;
    if (std::exchange(operation.request.is_captured, is_captured) != is_captured) {
      operation.signature = signature_of(operation.request);
      operation.cache_serial = 0;
    }
  }
  engine_.submitters().enrol();
  work.worker ? work.worker->submit(work.operation) : engine_.endpoint().submit(work.operation);
  if (then == Then::kWait) return;
  // The last rank to submit a bucket launches it there and then. Small tensors are left to fuse.
  // A send or a receive has nothing to fuse with.
  if (!work.worker || (operation.stream_sync && is_worth_a_launch(operation.request))) {
    engine_.try_to_finish(operation.completion);
  } else {
    engine_.wake();
  }
}

int Runtime::add_process_set(std::vector<int> ranks, const WaitOptions& options) {
  const std::lock_guard changing(change_mutex_);
  std::sort(ranks.begin(), ranks.end());
  // Agreement comes first, so that either every rank refuses the set or none does.
  agree_on("add " + listed(ranks), options);
  check_members(ranks, placement().size);
  int id = 0;
  {
    const std::lock_guard lock(sets_mutex_);
    for (const auto& [other_id, other] : sets_) {
      if (is_process_group(other_id)) break;
      ++id;
      if (other.ranks == ranks) {
        throw UsageError(
            fmt::format("process set {} already has the ranks {}", other_id, listed(ranks)));
      }
    }
    if (!freed_ids_.empty()) {
      id = freed_ids_.front();
      freed_ids_.pop_front();
    }
  }
  if (id == kMaxProcessSets) {
    throw UsageError(
        fmt::format("there can be at most {} process sets; call remove_process_set() on those that "
                    "are no longer needed",
                    kMaxProcessSets));
  }
  open(id, std::move(ranks), options);
  return id;
}

void Runtime::remove_process_set(int id, const WaitOptions& options) {
  if (id == 0) throw UsageError("the global process set cannot be removed");
  const std::lock_guard changing(change_mutex_);
  std::unique_lock lock(sets_mutex_);
  const Entry set = entry(id);
  lock.unlock();
  agree_on(fmt::format("remove {}", listed(set.ranks)), options);
  close(id, options);
  lock.lock();
  freed_ids_.push_back(id);
}

int Runtime::add_process_group(std::vector<int> ranks, std::chrono::duration<double> limit,
                               const WaitOptions& options) {
  const std::lock_guard changing(change_mutex_);
  std::sort(ranks.begin(), ranks.end());
  check_members(ranks, placement().size);
  if (!std::binary_search(ranks.begin(), ranks.end(), placement().rank)) {
    throw UsageError(
        fmt::format("rank {} is not among {}, and only its members can create a process group",
                    placement().rank, listed(ranks)));
  }
  open_rendezvous(ranks, limit, options);
  const int id = process_group_id(ranks.front(), agree_on_tag_index(ranks));
  open(id, std::move(ranks), options);
  return id;
}

void Runtime::remove_process_group(int id, const WaitOptions& options) {
  if (!is_process_group(id))
    throw UsageError(name_of_set(id) + " is not a process group of torch.distributed");
  const std::lock_guard changing(change_mutex_);
  close(id, options);
}

void Runtime::shutdown(const WaitOptions& options) {
  const std::vector<std::shared_ptr<ProcessSetWorker>> workers = engine_.workers();
  for (const auto& worker : workers) worker->leave(Departure::kShutdown);
  try {
    for (const auto& worker : workers) engine_.wait({&worker->closed()}, options);
  } catch (...) {
    engine_.stop();
    throw;
  }
  context_.tracer->leave();
  engine_.stop();
}

void Runtime::open(int id, std::vector<int> ranks, const WaitOptions& options) {
  std::shared_ptr<ProcessSetWorker> worker;
  if (std::binary_search(ranks.begin(), ranks.end(), placement().rank)) {
    worker = std::make_shared<ProcessSetWorker>(context_, id, ranks);
    engine_.add(worker);
    if (!is_rendezvous(id)) engine_.endpoint().open(id, ranks);
  }
  {
    const std::lock_guard lock(sets_mutex_);
    sets_[id] = {std::move(ranks), worker};
  }
  if (!worker) return;
  engine_.wait({&worker->opened(), is_rendezvous(id) ? worker.get() : nullptr}, options);
  throw_if_failed(worker->opened());
}

void Runtime::open_rendezvous(const std::vector<int>& ranks, std::chrono::duration<double> limit,
                              const WaitOptions& options) {
  std::unique_lock lock(sets_mutex_);
  const std::shared_ptr<ProcessSetWorker> global_set = entry(0).worker;
  lock.unlock();
  const auto failure = [&](std::string_view cause) {
    return fmt::format(
        "rank {} cannot make a group of the ranks {}: {}. Every member must create the group, and "
        "ranks must create their groups in the same order",
        placement().rank, listed(ranks), cause);
  };
  // The members share no ProcessSetWorker yet, so no round can report one that has left or failed.
  // The global process set is watched for that.
  std::string reason;
  WaitOptions bounded = options;
  bounded.check_interrupt = [&, start = Clock::now()] {
    if (options.check_interrupt) options.check_interrupt();
    if (Clock::now() - start > limit) {
      reason = failure(fmt::format("not all members have arrived within {:g} s", limit.count()));
    } else if (global_set->closed().done()) {
      const RankSet gone = RankSet::of(ranks).shared_with(global_set->leavers());
      reason = global_set->failure_heard();
      if (reason.empty() && !gone.empty())
        reason = failure(gone.describe() + " shut down or exited");
    }
    if (!reason.empty()) throw CollectiveError(reason);
  };
  try {
    open(process_group_id(ranks.front(), 0), ranks, bounded);
  } catch (...) {
    engine_.abandon(reason.empty() ? failure("it was interrupted") : reason);
    throw;
  }
}

int Runtime::agree_on_tag_index(const std::vector<int>& ranks) {
  const int rendezvous = process_group_id(ranks.front(), 0);
  std::vector<std::uint8_t> is_used(kProcessGroupTags);
  {
    const std::lock_guard lock(sets_mutex_);
    for (const auto& [id, set] : sets_) {
      if (is_process_group(id)) is_used[static_cast<std::size_t>(tag_index_of(id))] = 1;
    }
  }
  Request request;
  request.kind = Kind::kAllreduce;
  request.process_set = rendezvous;
  request.op = ReduceOp::kMax;
  request.operands.emplace_back().input = {is_used.data(), DType::kUInt8, {kProcessGroupTags}, {1}};
  submit(std::move(request), Then::kWait).wait();
  close(rendezvous, {});
  const auto free = std::find(is_used.begin(), is_used.end(), 0);
  if (free == is_used.end()) {
    throw UsageError(
        fmt::format("the ranks {} belong to {} process groups in total, which is the limit; reuse "
                    "groups, or destroy those that are no longer needed",
                    listed(ranks), kProcessGroupTags - 1));
  }
  return static_cast<int>(free - is_used.begin());
}

void Runtime::close(int id, const WaitOptions& options) {
  std::unique_lock lock(sets_mutex_);
  const std::shared_ptr<ProcessSetWorker> worker = entry(id).worker;
  lock.unlock();
  if (worker) {
    worker->leave(Departure::kRemoval);
    engine_.wait({&worker->closed()}, options);
  }
  lock.lock();
  sets_.erase(id);
}

void Runtime::agree_on(std::string change, const WaitOptions& options) {
  Request request;
  request.kind = Kind::kChangeSets;
  request.change = std::move(change);
  submit(std::move(request), Then::kWait).wait(options);
}

Member Runtime::member_of(int process_set) {
  const std::lock_guard lock(sets_mutex_);
  const std::vector<int>& ranks = own_entry(process_set).ranks;
  return {group_rank_of(placement().rank, ranks), ranks.size()};
}

const Runtime::Entry& Runtime::own_entry(int id) const {
  const Entry& set = entry(id);
  if (set.worker) return set;
  throw UsageError(fmt::format("rank {} is not in process set {}, which has the ranks {}",
                               placement().rank, id, listed(set.ranks)));
}

const Runtime::Entry& Runtime::entry(int id) const {
  const auto found = sets_.find(id);
  if (found == sets_.end())
    throw UsageError(
        fmt::format("there is no process set {}; it has been removed, or was never added with "
                    "add_process_set()",
                    id));
  return found->second;
}

}  // namespace roundel
