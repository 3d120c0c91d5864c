// Sends each rank's events and RankRecord to rank 0, which writes the timeline and the report's
// JSON. The tracer starts its thread only once a timeline or a report is wanted.
//
// The ranks talk through out-of-band messages. A rank sends a TraceUpdate whenever it has news and
// its last update has been acknowledged, so memory is bounded and order is kept. Rank 0 answers
// with an Ack. When rank 0 starts or stops the timeline, or shuts down, it requests a flush by
// sending an Ack with a new flush number, and every rank answers with all that it has. That way no
// shared folder is needed, no round waits for the trace, and a job that is killed has a report.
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

/// One rank's end of the timeline and the report. Only one thread may call leave() and stop(). Any
/// thread may call the rest.
class Tracer {
 public:
  /// Lists what is wrong with the files that the settings name. Only rank 0 writes those files.
  static std::vector<std::string> problems_with(const Settings& settings);

  Tracer(const Settings& settings, const Placement& placement, Log log, GpuBinding& binding);
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;
  ~Tracer();

  [[nodiscard]] EventBuffer& events() { return events_; }
  /// Null unless there is a report.
  [[nodiscard]] StepMeter* meter() const { return meter_.get(); }

  /// Starts the thread, if the settings call for it. The thread calls `visit_transport`, which must
  /// call exchange_messages() if the transport is still usable.
  void begin(std::function<void()> visit_transport);
  /// Sends and receives the queued out-of-band messages. It touches no file, and needs the engine's
  /// progress lock.
  void exchange_messages(Transport& transport);

  /// Starts the timeline on all ranks, if rank 0 calls it. On another rank it only makes that rank
  /// record at once, without waiting to hear from rank 0.
  void start_timeline(const std::string& path, bool marks_cycles);
  /// On rank 0, it returns once the file has every rank's events.
  void stop_timeline();

  /// Waits a few seconds at most for the last updates to reach rank 0.
  void leave();
  void stop();

 private:
  /// Rank 0's message to another rank.
  struct Ack {
    std::uint64_t updates_received = 0;
    std::uint64_t flush = 0;  // the number of the latest request for a flush
    bool wants_events = false;
    bool is_last = false;
  };
  /// How far one rank has got.
  struct Peer {
    std::uint64_t updates = 0;
    std::uint64_t flush_answered = 0;
    bool has_left = false;
  };

  void wake();
  void serve();

  // These need `mutex_`.
  void serve_on_rank_0(std::vector<OobMessage> messages);
  void serve_on_other_rank(const std::vector<OobMessage>& messages);
  std::string record_if_due(bool is_flush_due);
  void write_report();
  void send_ack(int rank);
  void request_flush();
  void flush_and_wait(std::unique_lock<std::mutex>& lock);
  void send(int rank, std::string text);

  int rank_;
  int size_;
  std::string host_ = own_host_name();
  Log log_;
  EventBuffer events_;
  std::unique_ptr<StepMeter> meter_;
  std::function<void()> visit_transport_;

  // Guards the queues and the thread. It is held only briefly, even under the progress lock.
  std::mutex queue_mutex_;
  std::condition_variable news_;
  std::vector<OobMessage> inbox_;
  std::vector<OobMessage> outbox_;
  bool has_news_ = false;
  bool is_stopping_ = false;
  bool has_thread_ = false;
  std::thread thread_;

  std::mutex mutex_;  // guards the rest, and is held through writes to files
  std::condition_variable progress_;
  Ack ack_;  // the latest that was sent or received
  std::optional<RankRecord> record_;
  Clock::time_point begun_ = Clock::now();
  Clock::time_point next_sample_ = begun_;
  Clock::time_point next_record_ = begun_;
  bool is_flushing_ = false;
  bool has_warned_of_overflow_ = false;

  Peer self_;  // only on ranks other than 0
  bool is_leaving_ = false;
  bool has_started_timeline_ = false;

  std::vector<Peer> peers_;  // this and the rest only on rank 0
  Timeline timeline_;
  std::optional<ReportFiles> report_;
  std::vector<std::string> records_;
  bool are_records_new_ = false;
  bool has_report_failed_ = false;
};

}  // namespace roundel::trace
