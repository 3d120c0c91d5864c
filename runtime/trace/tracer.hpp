// Brings each rank's events and record to rank 0, which writes the timeline and the report's JSON.
// It has a thread from the time that either is wanted, and none before.
//
// A rank sends a Parcel whenever it has news and its last one has been acknowledged, so memory is
// bounded and order is kept. Rank 0 answers with a Notice. When it starts or stops the timeline, or
// leaves, it makes a new call, and every rank answers that with all it has.
#pragma once

#include <condition_variable>
#include <thread>

#include "common/report_files.hpp"
#include "ops/transport.hpp"
#include "runtime/base/log.hpp"
#include "runtime/base/placement.hpp"
#include "runtime/trace/rank_record.hpp"
#include "runtime/trace/timeline.hpp"

namespace roundel::trace {

/// Any thread may call anything, but the last two from one only.
class Tracer {
 public:
  /// What is wrong with the files that the settings name. Only rank 0 writes them.
  static std::vector<std::string> problems_with(const Settings& settings);

  Tracer(const Settings& settings, const Placement& placement, Log log, GpuBinding& binding);
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;
  ~Tracer();

  [[nodiscard]] EventBuffer& events() { return events_; }
  /// Null unless there is a report.
  [[nodiscard]] StepMeter* meter() const { return meter_.get(); }

  /// `visit_transport` is to call exchange_messages(), if the transport is still usable.
  void begin(std::function<void()> visit_transport);
  /// Needs the engine's progress lock. It does no I/O of its own.
  void exchange_messages(Transport& transport);

  /// Rank 0's calls decide for all. Another rank's only make it record without delay.
  void start_timeline(const std::string& path, bool marks_cycles);
  /// On rank 0, it returns once the file has every rank's events.
  void stop_timeline();

  /// Waits a little for the last parcels to reach rank 0.
  void leave();
  void stop();

 private:
  struct Notice {
    std::uint64_t parcels_received = 0;
    std::uint64_t call = 0;
    bool wants_events = false;
    bool is_last = false;
  };
  struct Peer {
    std::uint64_t parcels = 0;
    std::uint64_t call_answered = 0;
    bool has_left = false;
  };

  void wake();
  void serve();

  // These need `mutex_`.
  void work_as_rank_0(std::vector<OobMessage> messages);
  void work_as_other_rank(const std::vector<OobMessage>& messages);
  std::string record_if_due(bool is_called_for);
  void write_report();
  void notify(int rank);
  void call_all();
  void await_answers(std::unique_lock<std::mutex>& lock);
  void send(int rank, std::string text);

  int rank_;
  int size_;
  std::string host_ = own_host_name();
  Log log_;
  EventBuffer events_;
  std::unique_ptr<StepMeter> meter_;
  std::function<void()> visit_transport_;

  // Held only for a moment, so the progress lock may be held with it.
  std::mutex post_mutex_;
  std::condition_variable news_;
  std::vector<OobMessage> inbox_;
  std::vector<OobMessage> outbox_;
  bool has_news_ = false;
  bool is_stopping_ = false;
  bool has_thread_ = false;
  std::thread thread_;

  std::mutex mutex_;  // held through writes to files
  std::condition_variable progress_;
  Notice notice_;  // the latest that was sent or received
  std::optional<RankRecord> record_;
  Clock::time_point begun_ = Clock::now();
  Clock::time_point next_sample_ = begun_;
  Clock::time_point next_record_ = begun_;
  bool is_in_a_hurry_ = false;
  bool has_warned_of_overflow_ = false;

  Peer self_;  // on other ranks
  bool is_leaving_ = false;
  bool has_started_timeline_ = false;

  std::vector<Peer> peers_;  // the rest is on rank 0
  Timeline timeline_;
  std::optional<ReportFiles> report_;
  std::vector<std::string> records_;
  bool are_records_new_ = false;
  bool has_report_failed_ = false;
};

}  // namespace roundel::trace
