// One rank's runtime, from init() to shutdown(): what the C++ API and the bindings call.
#pragma once

#include "runtime/engine/engine.hpp"

namespace roundel {

class Runtime;

/// An operation in flight. Any thread may ask done() or wait().
struct Work {
  std::shared_ptr<Runtime> runtime;
  std::shared_ptr<ProcessSetWorker> worker;
  std::shared_ptr<Operation> operation;

  [[nodiscard]] bool done() const { return operation->completion.done(); }
  /// Throws CollectiveError if the operation failed. Returns false if the wait gave way. GPU
  /// tensors can be used only after Handover::make_stream_wait().
  bool wait(const WaitOptions& options = {}) const;  // NOLINT(modernize-use-nodiscard)
  /// Waits whatever the outcome.
  void wait_for_end(const WaitOptions& options = {}) const;
};

/// Whether the submitter goes on to compute, which takes the coordinator, or waits at once.
enum class Then : std::uint8_t { kCompute, kWait };

/// Any thread may call anything. Own it through a shared_ptr.
class Runtime : public std::enable_shared_from_this<Runtime> {
 public:
  /// Collective and blocking.
  Runtime(std::unique_ptr<Transport> transport, const Environment& environment,
          ApiLoader load_api = gpu::load_api, const Findings& findings = {});

  [[nodiscard]] const Placement& placement() const { return context_.placement; }
  [[nodiscard]] const Settings& settings() const { return context_.settings; }
  [[nodiscard]] const Log& log() const { return context_.log; }
  [[nodiscard]] GpuBinding& binding() const { return context_.gpu->binding; }
  [[nodiscard]] trace::Tracer& tracer() const { return *context_.tracer; }
  [[nodiscard]] bool uses_nccl() const { return context_.gpu->uses_nccl; }
  /// Keeps NCCL to algorithms that give the same bits in a rerun, in the process sets that have not
  /// yet sent a GPU tensor. One member's call is enough.
  void make_nccl_deterministic() const { context_.gpu->is_deterministic = true; }

  Work submit(Request request, Then then);
  void wake() { engine_.wake(); }
  void lead_from_this_thread() { engine_.lead_from_this_thread(); }
  /// The calling thread no longer keeps this rank from being deadlocked, until it submits again.
  void retire_this_thread() { engine_.submitters().retire(); }
  /// Fails the operations of every rank with `reason`, now and later. It does not wait.
  void fail_everywhere(const std::string& reason) { engine_.fail_everywhere(reason); }

  /// Every rank calls these two, members or not, in the same order.
  int add_process_set(std::vector<int> ranks, const WaitOptions& options = {});
  void remove_process_set(int id, const WaitOptions& options = {});

  /// A set that only its members add, and each in the same order as the others that it shares. It
  /// fails if one has not come within `limit`, or has left. Ranks may be in any order.
  int add_process_group(std::vector<int> ranks, std::chrono::duration<double> limit,
                        const WaitOptions& options = {});
  /// One member's call closes it for all.
  void remove_process_group(int id, const WaitOptions& options = {});

  /// Closes this rank's process sets, for all their members. It waits for each of those to answer,
  /// which takes an idle rank one tick.
  void shutdown(const WaitOptions& options = {});

 private:
  friend struct Work;

  struct Entry {
    std::vector<int> ranks;
    std::shared_ptr<ProcessSetWorker> worker;  // null unless this rank is a member
  };

  void open(int id, std::vector<int> ranks, const WaitOptions& options);
  /// Opens the group in slot 0, which lasts until its members have agreed on a free slot.
  void meet(const std::vector<int>& ranks, std::chrono::duration<double> limit,
            const WaitOptions& options);
  int agree_on_tag_index(const std::vector<int>& ranks);
  void close(int id, const WaitOptions& options);
  void agree_on(std::string change, const WaitOptions& options);
  /// Needs sets_mutex_.
  [[nodiscard]] const Entry& entry(int id) const;

  RankContext context_;
  Engine engine_;
  std::mutex change_mutex_;  // held through a whole add or remove
  std::mutex sets_mutex_;
  std::map<int, Entry> sets_;
  std::deque<int> freed_ids_;  // reused oldest first
};

}  // namespace roundel
