// The reducer under seeded random training loops. The oracle is one process that adds up the terms.
#include <doctest/doctest.h>

#include "runtime/reducer/messages.hpp"
#include "tests/runtime/reducer/simulation.hpp"

namespace roundel::test {
namespace {

using Gradients = std::vector<std::optional<double>>;
using Terms = std::vector<std::pair<std::size_t, double>>;

/// Writes a random loop for each member of a group, and what each step must come to.
class RandomLoops {
 public:
  RandomLoops(unsigned seed, std::size_t ranks)
      : random_(seed),
        op_(one_in(3) ? ReduceOp::kSum : ReduceOp::kAverage),
        totals_(1 + below(6)),
        group_(ranks, op_, totals_.size(), 1 + below(7)),
        has_joined_(ranks) {
    for (int step = 0; step < 6; ++step) write_step();
    for (SimulatedMember* member : at_work()) member->join();
  }

  /// Returns whether the loops ran to their end. Two kinds may be refused, and say why.
  bool run_and_check() {
    const bool is_announced = group_.members.front().parameters.front()->announces;
    group_.run(random_);
    const std::string error = group_.error();
    CAPTURE(error);
    REQUIRE((error.empty() ||
             (has_joined_after_sync_ && error == reducer::messages::kLeaderHasJoined) ||
             (!is_announced && error == reducer::messages::kShareIsLost)));
    for (const SimulatedMember& member : group_.members) {
      REQUIRE((member.has_ended() || !error.empty()));
      for (std::size_t step = 0; step < member.steps_taken; ++step) {
        CAPTURE(step);
        check_step(member.steps[step], expected_[step], member.checks_by_step[step]);
      }
    }
    return error.empty();
  }

 private:
  static void check_step(const Gradients& found, const Gradients& expected,
                         const reducer::StepChecks& checks) {
    REQUIRE_FALSE((checks.changed_unreduced || checks.rates_differ || checks.batches_differ));
    for (std::size_t index = 0; index < found.size(); ++index) {
      REQUIRE(found[index].has_value() == expected[index].has_value());
      REQUIRE(found[index].value_or(0) == doctest::Approx(expected[index].value_or(0)));
    }
  }

  std::size_t below(std::size_t bound) { return random_() % bound; }
  bool one_in(std::size_t count) { return below(count) == 0; }

  std::vector<SimulatedMember*> at_work() {
    std::vector<SimulatedMember*> members;
    for (std::size_t rank = 0; rank < has_joined_.size(); ++rank) {
      if (!has_joined_[rank]) members.push_back(&group_.members[rank]);
    }
    return members;
  }

  /// The terms of a pass that leaves some parameters unused, and may reach one twice.
  Terms draw_terms() {
    Terms terms;
    for (std::size_t index = totals_.size(); index-- > 0;) {
      if (!one_in(4)) terms.emplace_back(index, 1 + below(100));
    }
    if (terms.empty()) terms.emplace_back(below(totals_.size()), 1);
    if (one_in(4)) std::shuffle(terms.begin(), terms.end(), random_);
    if (one_in(8)) terms.emplace_back(terms.front().first, 1 + below(100));
    return terms;
  }

  void write_pass(SimulatedMember& member, bool reduces) {
    const Terms terms = draw_terms();
    member.backward(terms, reduces);
    const double share = op_ == ReduceOp::kSum ? 1 : 1 / static_cast<double>(has_joined_.size());
    for (const auto& [index, term] : terms)
      totals_[index] = totals_[index].value_or(0) + share * term;
  }

  void clear_gradients() {
    const bool drops = !one_in(3);
    for (SimulatedMember* member : at_work()) {
      drops ? member->drop_gradients() : member->scale_gradients(0);
    }
    for (std::optional<double>& total : totals_)
      total = drops || !total ? std::nullopt : std::optional(0.0);
  }

  /// The same pass raises on every member, as when all run out of memory.
  void write_failed_pass() {
    const Terms terms = draw_terms();
    for (SimulatedMember* member : at_work()) {
      member->backward(terms, true, true);
      member->drop_gradients();
    }
    std::fill(totals_.begin(), totals_.end(), std::nullopt);
  }

  /// A member runs out of data, perhaps part-way through an accumulation.
  void write_join(bool others_clip) {
    const std::size_t rank = below(has_joined_.size());
    if (has_joined_[rank] || at_work().size() == 1) return;
    for (std::size_t passes = below(3); passes > 0; --passes) {
      const bool reduces = !others_clip && one_in(3);
      write_pass(group_.members[rank], reduces);
      has_joined_after_sync_ = has_joined_after_sync_ || reduces;
    }
    group_.members[rank].join();
    has_joined_[rank] = true;
  }

  void write_step() {
    if (!one_in(5)) clear_gradients();
    if (one_in(6)) write_failed_pass();
    // A loop clips only gradients that are final, so then each member's last pass reduces.
    const bool clips = one_in(3);
    if (one_in(4)) write_join(clips);
    bool has_clipped = false;
    for (SimulatedMember* member : at_work()) {
      const std::size_t passes = below(4);
      for (std::size_t pass = 1; pass <= passes; ++pass) {
        write_pass(*member, (clips && pass == passes) || one_in(2));
      }
      if (clips && passes != 0) member->scale_gradients(0.3);
      has_clipped = has_clipped || (clips && passes != 0);
      member->step();
    }
    for (std::optional<double>& total : totals_) {
      if (total && has_clipped) *total *= 0.3;
    }
    expected_.push_back(totals_);
  }

  std::mt19937 random_;
  ReduceOp op_;
  Gradients totals_;  // what one process would hold now
  ReducerGroup group_;
  std::vector<bool> has_joined_;
  bool has_joined_after_sync_ = false;  // whether a member reduces, and then joins with no step
  std::vector<Gradients> expected_;     // by step
};

}  // namespace

TEST_CASE("random loops give every member the gradients of one process") {
  constexpr unsigned kSeeds = 1000;
  unsigned completed = 0;
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    CAPTURE(seed);
    completed += RandomLoops(seed, 2 + seed % 4).run_and_check() ? 1 : 0;
  }
  CHECK(completed > kSeeds * 4 / 5);
}

TEST_CASE("random loops on two hundred members") {
  unsigned completed = 0;
  for (unsigned seed = 0; seed < 3; ++seed) {
    CAPTURE(seed);
    completed += RandomLoops(seed, 200).run_and_check() ? 1 : 0;
  }
  CHECK(completed > 0);
}

}  // namespace roundel::test
