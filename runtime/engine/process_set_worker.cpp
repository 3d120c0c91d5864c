#include "runtime/engine/process_set_worker.hpp"

#include <fmt/format.h>

#include "ops/adasum/adasum_backend.hpp"
#include "ops/net/schedule.hpp"
#include "runtime/execution/identity_contribution.hpp"
#include "runtime/execution/workspace.hpp"
#include "runtime/negotiation/signature.hpp"

namespace roundel {
namespace {

bool has_absent_members(const Operation* operation) { return !operation->absent.empty(); }
bool is_on_gpu(const Operation* operation) { return operation->stream_sync != nullptr; }

}  // namespace

ProcessSetWorker::ProcessSetWorker(const RankContext& context, int id, std::vector<int> ranks)
    : context_(&context),
      events_(&context.tracer->events()),
      meter_(context.tracer->meter()),
      id_(id),
      ranks_(std::move(ranks)),
      negotiator_(context.placement.rank, ranks_.size(), context.settings.cache_capacity),
      gpu_(context, id, ranks_, cpu_),
      task_(serve()) {}

void ProcessSetWorker::submit(std::shared_ptr<Operation> operation) {
  const std::lock_guard lock(inbox_mutex_);
  if (closed_because_) throw CollectiveError(failure(*operation, *closed_because_));
  if (has_joined_) {
    throw UsageError(failure(
        *operation,
        "this rank is in join(), and cannot start a collective until every rank has joined. Either "
        "another thread is waiting in join(), or a call of it was interrupted"));
  }
  Operation& submitted = *operation;
  if (!submitted.request.name.empty() && !claim_name(submitted)) {
    throw UsageError(failure(submitted,
                             "an operation of this name is already in flight on this rank; wait "
                             "for it first, or give each its own name"));
  }
  has_joined_ = submitted.kind == Kind::kJoin;
  submitted.restart();
  if (submitted.stream_sync) {
    ++gpu_operation_count_;
    if (submitted.request.is_captured) has_captured_ = true;
  }
  if (events_->is_on()) events_->submitted(submitted);
  auto& node = submitted.spare_list_node;
  if (node.empty()) node.emplace_back();
  submitted.position_in_worker = node.begin();
  node.front() = std::move(operation);
  inbox_.splice(inbox_.end(), node);
  has_submissions_ = true;
}

bool ProcessSetWorker::claim_name(Operation& operation) {
  if (!operation.spare_name_node) return names_in_flight_.insert(operation.key).second;
  return names_in_flight_.insert(std::move(operation.spare_name_node)).inserted;
}

void ProcessSetWorker::leave(Departure why, const std::string& failure) {
  const std::lock_guard lock(inbox_mutex_);
  if (why <= departure_) return;
  failure_to_tell_ = failure;
  departure_ = why;
}

std::optional<std::uint64_t> ProcessSetWorker::end_capture() {
  const std::lock_guard lock(inbox_mutex_);
  return std::exchange(has_captured_, false) ? std::optional(++graphs_) : std::nullopt;
}

std::vector<std::shared_ptr<Operation>> ProcessSetWorker::gpu_operations() {
  const std::lock_guard lock(inbox_mutex_);
  std::vector<std::shared_ptr<Operation>> operations;
  for (const auto* list : {&accepted_, &inbox_}) {
    std::ranges::copy_if(*list, std::back_inserter(operations),
                         [](const auto& operation) { return operation->stream_sync != nullptr; });
  }
  return operations;
}

bool ProcessSetWorker::poll(const PollInput& input) {
  input_ = input;
  stalemate_ = {};
  if (!task_ || !task_->poll()) return false;
  ++progress_count_;
  if (task_->done()) close(reason_for_closing());
  return true;
}

std::string ProcessSetWorker::reason_for_closing() const {
  if (ballot_.departure == Departure::kFailure) return ballot_.failure;
  if (ballot_.departure == Departure::kRemoval) return "the process set was removed";
  const RankSet& gone = ballot_.leaving;
  return fmt::format(
      "{} {} shut down or exited without submitting it. Every rank must make the same collective "
      "calls{}. If a rank failed, see its error",
      gone.describe(), gone.size() == 1 ? "has" : "have",
      context_->has_join ? "; if the ranks have uneven batches, end the loop with join()"
                         : ", so give them all the same number of batches");
}

void ProcessSetWorker::close(const std::string& reason) {
  if (task_ && departure_ == Departure::kNone && ballot_.departure != Departure::kRemoval) {
    context_->supervisor.report(accepted_.empty() ? Milestone::kPeerFailed
                                                  : Milestone::kPeerFailedMidOperation);
  }
  // The back end must stop using the callers' buffers before their operations are marked as done.
  task_.reset();
  gpu_.drop();
  cpu_ = {};
  {
    const std::lock_guard lock(inbox_mutex_);
    if (!closed_because_) closed_because_ = reason;
    accepted_.splice(accepted_.end(), inbox_);
  }
  while (!accepted_.empty()) finish(*accepted_.front(), failure(*accepted_.front(), reason));
  opened_.end(reason);
  closed_.end();
}

bool ProcessSetWorker::is_busy() const {
  return task_ && (!between_rounds_ || negotiator_.has_pending() || has_requests());
}

bool ProcessSetWorker::has_work_on_gpu() const {
  return gpu_.uses_nccl() && context_->gpu->nccl->watch.in_flight_count() != 0;
}

std::size_t ProcessSetWorker::polled_hops() const {
  const bool polls = !cpu_.channel || gpu_.needs_polling();
  return std::max<std::size_t>(net::levels_for(cpu_.place.hosts), polls ? 1 : 0);
}

Task ProcessSetWorker::serve() {
  co_await connect(*context_, id_, ranks_, cpu_);
  context_->log.write(Log::Level::kInfo, fmt::format("{} (size {}) uses {}", name_of_set(id_),
                                                     ranks_.size(), cpu_.path));
  HostWorkspace host(*context_->buffers, [this](Operation& operation) { finish(operation); });
  const std::size_t group_rank = group_rank_of(context_->placement.rank, ranks_);
  adasum::AdasumBackend backend(*cpu_.backend, group_rank, ranks_);
  Executor executor(backend, host, ranks_, context_->placement.rank,
                    {context_->settings.fusion_threshold});
  ballot_.piggyback = {context_->placement.rank, cpu_.place};
  opened_.end();

  while (ballot_.leaving.empty()) {
    between_rounds_ = true;
    co_await until([this] { return wants_round(); });
    between_rounds_ = false;
    cast();
    const trace::Nanoseconds begun = id_ == 0 && events_->is_on() ? trace::since_boot() : 0;
    co_await cpu_.channel->exchange(ballot_);
    ++rounds_;
    if (begun != 0) events_->round_ended(rounds_, begun);
    tally();
    gpu_.hear_launch_time(std::ranges::any_of(ready_, is_on_gpu) ? ballot_.launch_time : 0);
    if (!ready_.empty()) co_await execute(executor, group_rank);
    // The piggybacked operation is completed last. Its caller thus keeps polling for the others,
    // and need not wake the coordinator.
    if (delivered_ != nullptr) finish(*std::exchange(delivered_, nullptr));
  }
  co_await gpu_.close();
}

Task ProcessSetWorker::execute(Executor& executor, std::size_t group_rank) {
  count_transfers(1);
  if (std::any_of(ready_.begin(), ready_.end(), has_absent_members))
    co_await refuse_what_needs_joined_ranks();
  for (Operation*& operation : ready_) {
    if (!has_result(operation->kind)) continue;
    co_await shape_result(*cpu_.backend, *operation, group_rank, ranks_.size());
    if (operation->request.misfit.empty()) continue;
    refuse(*operation, operation->request.misfit);
    operation = nullptr;
  }
  std::erase(ready_, nullptr);
  // The host's executor runs last and completes every operation, since a grouped call may have
  // tensors both on the host and on the GPU.
  if (std::ranges::any_of(ready_, is_on_gpu)) co_await run_on_gpu();
  gpu_.hear_launch_time(0);  // in case they were all refused
  if (!ready_.empty()) co_await executor.run(ready_);
  count_transfers(-1);
}

Task ProcessSetWorker::refuse_what_needs_joined_ranks() {
  for (Operation*& operation : ready_) {
    if (!has_absent_members(operation)) continue;
    std::string refusal;
    co_await check_absences(*operation, ranks_, context_->placement.rank, *cpu_.channel, refusal);
    if (refusal.empty()) continue;
    refuse(*operation, refusal);
    operation = nullptr;
  }
  std::erase(ready_, nullptr);
}

Task ProcessSetWorker::run_on_gpu() {
  for (Operation*& operation : ready_) {
    if (!operation->stream_sync || !operation->request.is_captured) continue;
    const std::string_view obstacle = gpu_.obstacle_to_capture();
    if (!obstacle.empty()) refuse(*std::exchange(operation, nullptr), obstacle);
  }
  std::erase(ready_, nullptr);
  if (std::ranges::none_of(ready_, is_on_gpu)) co_return;

  std::string gpu_refusal;
  co_await gpu_.connect(gpu_refusal);
  GpuDispatcher::Operations operations;
  for (Operation*& operation : ready_) {
    if (!operation->stream_sync) continue;
    std::string refusal = gpu_refusal;
    if (refusal.empty() && has_result(operation->kind)) {
      co_await gpu_.allocate_result(*operation, refusal);
    }
    if (refusal.empty()) {
      operations.push_back(*operation->position_in_worker);
    } else {
      finish(*operation, failure(*operation, refusal));
      operation = nullptr;
    }
  }
  std::erase(ready_, nullptr);
  if (!operations.empty()) co_await gpu_.run(std::move(operations));
}

void ProcessSetWorker::count_transfers(int change) {
  if (meter_ != nullptr) meter_->count_transfers(change);
}

bool ProcessSetWorker::wants_round() {
  if (has_requests() || negotiator_.has_news() || detector_.has_news(input_.wait)) return true;
  return (negotiator_.has_pending() || input_.answer_when_idle || input_.wait != 0) &&
         cpu_.channel->peer_has_started_round();
}

void ProcessSetWorker::cast() {
  // Read first, so that whatever was submitted before leave() is on the last ballot.
  ballot_.departure = departure_;
  if (ballot_.departure != Departure::kNone) ballot_.leaving = RankSet(context_->placement.rank);
  std::list<std::shared_ptr<Operation>> submitted;
  {
    const std::lock_guard lock(inbox_mutex_);
    submitted.splice(submitted.end(), inbox_);
    has_submissions_ = false;
    if (ballot_.departure == Departure::kFailure) ballot_.failure = failure_to_tell_;
  }
  for (const auto& operation : submitted) negotiator_.add(operation);
  accepted_.splice(accepted_.end(), submitted);

  negotiator_.cast(ballot_);
  // The newest operation is the one that a blocking caller is waiting for.
  carried_ = accepted_.empty() ? nullptr : accepted_.back().get();
  if (carried_ == nullptr) {
    ballot_.piggyback.clear();
  } else {
    ballot_.piggyback.load(negotiator_.piggyback_id(*carried_), carried_->request);
  }
  ballot_.wait_state = detector_.cast(input_.wait);
  ballot_.can_defer = input_.can_defer;
  ballot_.launch_time = gpu_operation_count_ == 0 ? 0 : gpu_.propose_with_ballot();
}

void ProcessSetWorker::tally() {
  stalemate_ = {detector_.tally(ballot_), ballot_.can_defer};
  negotiator_.tally(ballot_, verdicts_);
  ready_.clear();
  for (const Verdict& verdict : verdicts_) {
    Operation& operation = operation_for(verdict);
    if (!verdict.disagreement.empty()) {
      if (const auto difference = explain_disagreement(verdict.disagreement, operation.request)) {
        refuse(operation, "ranks disagree on " + *difference);
        continue;
      }
      operation.needs_row_major = true;
    }
    operation.absent = verdict.absent;
    if (operation.kind == Kind::kJoin) operation.last_to_join = negotiator_.last_to_join();
    if (operation.trace_id != 0) events_->ready(operation);
    if (&operation == carried_ && ballot_.piggyback.is_loaded()) {
      ballot_.piggyback.deliver();
      delivered_ = &operation;
    } else {
      ready_.push_back(&operation);
    }
  }
  const std::size_t decided = verdicts_.size();
  verdicts_.clear();
  if (context_->log.shows(Log::Level::kDebug) && !ballot_.is_quiet()) {
    context_->log.write(Log::Level::kDebug,
                        fmt::format("{}: {} ready, {} announced", name_of_set(id_), decided,
                                    ballot_.announced.by_key.size()));
  }
}

Operation& ProcessSetWorker::operation_for(const Verdict& verdict) {
  if (!verdict.absent.contains(context_->placement.rank)) {
    return static_cast<Operation&>(*verdict.proposal);
  }
  Operation& contribution =
      *accepted_.emplace_back(identity_contribution_for(*verdict.proposal, context_->gpu->binding));
  if (contribution.stream_sync) ++gpu_operation_count_;
  contribution.position_in_worker = std::prev(accepted_.end());
  return contribution;
}

void ProcessSetWorker::finish(Operation& operation, std::string error) {
  if (context_->log.shows(Log::Level::kTrace)) {
    context_->log.write(Log::Level::kTrace, error.empty() ? operation.title() + " is done" : error);
  }
  if (operation.trace_id != 0) events_->done(operation, cpu_.path, error);
  if (meter_ != nullptr && operation.kind == Kind::kAllreduce) meter_->note_allreduce(operation);
  if (operation.stream_sync) --gpu_operation_count_;
  if (!operation.request.name.empty()) {
    const std::lock_guard lock(inbox_mutex_);
    operation.spare_name_node = names_in_flight_.extract(operation.key);
  } else if (operation.kind == Kind::kJoin) {
    const std::lock_guard lock(inbox_mutex_);
    has_joined_ = false;
  }
  // The caller may start the operation again as soon as it has ended, so that comes last.
  const std::shared_ptr<Operation> alive = std::move(*operation.position_in_worker);
  operation.spare_list_node.splice(operation.spare_list_node.end(), accepted_,
                                   operation.position_in_worker);
  operation.completion.end(std::move(error));
}

void ProcessSetWorker::refuse(Operation& operation, std::string_view reason) {
  operation.is_refused = true;
  finish(operation, failure(operation, reason));
}

std::string ProcessSetWorker::failure(const Operation& operation, std::string_view reason) const {
  const std::string scope = id_ == 0 ? "" : " in " + name_of_set(id_);
  return fmt::format("{}{} failed: {}", operation.title(), scope, reason);
}

}  // namespace roundel
