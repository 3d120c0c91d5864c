// An elastic job's hosts over time: it finds them, counts their slots, and waits for enough.
#pragma once

#include "launcher/recovery/discovery.hpp"
#include "launcher/recovery/policy.hpp"
#include "launcher/system/hardware.hpp"

namespace roundel::launcher {

class Fleet final : public Lookout {
 public:
  /// Throws BadInput or LaunchError, as the next two do.
  explicit Fleet(Options options);

  /// Waits until a job can start, and chooses its hosts. Returns the signal that has ended the
  /// wait, or 0.
  int gather();
  /// After a job has failed to start: tries each of its hosts, and leaves out those that fail.
  /// Returns whether there were any.
  bool drop_unreachable_hosts(const Options& job);

  [[nodiscard]] const Shares& in_use() const { return in_use_; }
  [[nodiscard]] Reserves reserves(bool has_got_further) {
    return {pool_, in_use_, min_ranks_, discovery_.has_value(), has_got_further};
  }

  Time watch(Poll& poll) override;
  Words look() override;
  [[nodiscard]] bool has_news() const override { return has_news_; }

 private:
  [[nodiscard]] Hosts listed_hosts() const;
  void count_slots();
  void stock_pool();

  Options options_;
  ThisHost this_host_;
  std::optional<Discovery> discovery_;
  HostPool pool_;
  /// Of the hosts that came without a count. They can be asked only between jobs, so later ones
  /// are taken to be like the largest.
  std::map<std::string, int> counted_slots_;
  int usual_slots_ = 0;
  int min_ranks_ = 0;
  Shares in_use_;
  Time next_look_{};
  bool has_news_ = false;
};

/// `options`, for exactly these hosts.
Options pinned_to(Options options, const Shares& shares);

}  // namespace roundel::launcher
