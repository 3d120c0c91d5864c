// One rank's runtime, from init() to shutdown(): what the C++ API and the bindings call.
#pragma once

#include "runtime/api/persistent.hpp"
#include "runtime/engine/engine.hpp"

namespace roundel {

class Runtime;

/// The handle of an operation in flight. Any thread may call done() or wait().
struct Work {
  std::shared_ptr<Runtime> runtime;
  std::shared_ptr<ProcessSetWorker> worker;  // null for a send or a receive
  std::shared_ptr<Operation> operation;

  [[nodiscard]] bool done() const { return operation->completion.done(); }
  /// Waits for the operation, and throws CollectiveError if it failed. Returns false if the wait
  /// was deferred or ended early. GPU tensors can be used only after
  /// StreamSync::make_stream_wait().
  bool wait(const WaitOptions& options = {}) const;  // NOLINT(modernize-use-nodiscard)
  /// Waits like wait(), but does not throw if the operation failed.
  void wait_for_end(const WaitOptions& options = {}) const;
};

/// What the caller does after submit(). If it goes on to compute, the coordinator thread is woken
/// to drive the operation. If it waits at once, it drives the operation itself.
enum class Then : std::uint8_t { kCompute, kWait };

/// One rank's process sets, and the engine that drives them. Any thread may call anything. It must
/// be owned through a shared_ptr.
class Runtime : public std::enable_shared_from_this<Runtime> {
 public:
  /// Connects to the other ranks. It is collective and blocking.
  Runtime(std::unique_ptr<Transport> transport, const Environment& environment,
          ApiLoader load_api = gpu::load_api, const Findings& findings = {});

  [[nodiscard]] const Placement& placement() const { return context_.placement; }
  [[nodiscard]] const Settings& settings() const { return context_.settings; }
  [[nodiscard]] const Log& log() const { return context_.log; }
  [[nodiscard]] GpuBinding& binding() const { return context_.gpu->binding; }
  [[nodiscard]] trace::Tracer& tracer() const { return *context_.tracer; }
  [[nodiscard]] bool uses_nccl() const { return context_.gpu->uses_nccl; }
  /// Restricts NCCL to algorithms that give the same bits in a rerun. It affects the process sets
  /// that have not yet sent a GPU tensor, and one member's call is enough for all.
  void make_nccl_deterministic() const { context_.gpu->is_deterministic = true; }

  /// Keeps join() out of the advice in errors, for a program that has no such call.
  void advise_without_join() { context_.has_join = false; }

  /// This rank's place in a process set. Throws UsageError if it is not a member.
  Member member_of(int process_set);

  /// Validates the request and queues it. Throws UsageError if it is wrong.
  Work submit(Request request, Then then);
  /// submit() in two parts: prepare() is local, and start() may follow any number of times. A start
  /// matches the other ranks' operations as submit() does. `stream` is as in Request. The operation
  /// holds `memory` for as long as it may write there.
  PreparedOperation prepare(Request request, std::shared_ptr<void> memory = nullptr);
  Work start(PreparedOperation& persistent, Then then, gpu::StreamHandle stream = nullptr);
  void wake() { engine_.wake(); }
  void lead_from_this_thread() { engine_.lead_from_this_thread(); }
  /// Declares that the calling thread will not submit, so that the watchdog can find this rank
  /// deadlocked although the thread is not waiting. It holds until the thread submits again.
  void retire_this_thread() { engine_.submitters().retire(); }
  /// Declares that the calling thread may yet submit, so that the watchdog does not find this rank
  /// deadlocked while the thread is running.
  void enrol_this_thread() { engine_.submitters().enrol(); }
  /// Fails the operations of every rank with `reason`, now and later. It does not wait.
  void fail_everywhere(const std::string& reason) { engine_.fail_everywhere(reason); }

  /// These add and remove a process set. Every rank must call them in the same order, member or
  /// not.
  int add_process_set(std::vector<int> ranks, const WaitOptions& options = {});
  void remove_process_set(int id, const WaitOptions& options = {});

  /// Adds a process group of torch.distributed: a process set that only its members create. Ranks
  /// must create the groups that they share in the same order. It fails if a member has shut down,
  /// or has not arrived within `limit`. `ranks` need not be sorted.
  int add_process_group(std::vector<int> ranks, std::chrono::duration<double> limit,
                        const WaitOptions& options = {});
  /// Closes a process group. One member's call closes it for all.
  void remove_process_group(int id, const WaitOptions& options = {});

  /// Closes this rank's process sets, for all their members. It waits for each member to answer,
  /// which an idle rank does on its next tick.
  void shutdown(const WaitOptions& options = {});

 private:
  friend struct Work;
  friend class CapturedGraph;

  /// A process set or a process group.
  struct Entry {
    std::vector<int> ranks;
    std::shared_ptr<ProcessSetWorker> worker;  // null unless this rank is a member
  };

  /// Validates the request, and makes its operation.
  Work describe(Request&& request);
  void launch(const Work& work, Then then);
  void open(int id, std::vector<int> ranks, const WaitOptions& options);
  /// Opens a temporary group with tag index 0, in which `ranks` can agree on a free tag index. See
  /// base/set_ids.hpp.
  void open_rendezvous(const std::vector<int>& ranks, std::chrono::duration<double> limit,
                       const WaitOptions& options);
  /// Finds a tag index that no member is using, and closes the temporary group.
  int agree_on_tag_index(const std::vector<int>& ranks);
  void close(int id, const WaitOptions& options);
  /// Waits until every rank asks for the same change of process sets, and throws if they differ.
  void agree_on(std::string change, const WaitOptions& options);
  /// These need sets_mutex_. The second throws UsageError unless this rank is a member.
  [[nodiscard]] const Entry& entry(int id) const;
  [[nodiscard]] const Entry& own_entry(int id) const;

  RankContext context_;
  Engine engine_;
  std::mutex change_mutex_;  // held through a whole add or remove
  std::mutex sets_mutex_;
  std::map<int, Entry> sets_;
  std::deque<int> freed_ids_;  // reused oldest first
};

}  // namespace roundel
