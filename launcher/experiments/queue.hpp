// Hands a sweep's trials to its slots, and keeps their logs and ends.
#pragma once

#include <deque>

#include "launcher/experiments/journal.hpp"
#include "launcher/job/job.hpp"

namespace roundel::launcher {

/// It borrows its arguments. Any call may throw LaunchError.
class Queue final : public Lookout {
 public:
  /// It takes the entries that have no end, and gives each one.
  Queue(const Options& options, bool is_local, Journal& journal, std::vector<Entry>& entries);

  [[nodiscard]] const Invitation& invitation() const { return lobby_.invitation(); }

  Time watch(Poll& poll) override;
  Words look() override;
  [[nodiscard]] bool has_news() const override { return false; }

 private:
  struct Berth {
    Connection slot;
    std::string host;
    Entry* entry = nullptr;  // that is running
    Descriptor log{};
    Time begun{};
    bool has_lost_output = false;
  };

  void start(Berth& berth);
  void hear(Berth& berth);
  void end(Berth& berth, const RankExit& report);
  [[nodiscard]] std::string progress() const;

  const Experiments* sweep_;
  Journal* journal_;
  Environment environment_;
  Lobby lobby_;
  Lobby::Admit admit_;
  std::list<Berth> berths_;
  std::deque<Entry*> waiting_;
  std::size_t total_;
  std::size_t ended_here_ = 0;
  std::size_t running_ = 0;
  double seconds_of_ended_ = 0;
  Time next_start_{};
  Words lines_;
};

/// What `roundel sweep` starts for it.
Words command_of(const Entry& entry, int ranks);

}  // namespace roundel::launcher
