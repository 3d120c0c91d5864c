// The reducer's states, the checks that it calls for and its refusals, one loop at a time.
#include <doctest/doctest.h>

#include "runtime/reducer/messages.hpp"
#include "tests/runtime/reducer/simulation.hpp"

namespace roundel::test {
namespace {

using reducer::State;

/// Two members with two parameters, each a bucket of its own.
struct Pair {
  explicit Pair(ReduceOp op = ReduceOp::kAverage) : group(2, op, 2, 1) {}

  void run() { group.run(random); }
  [[nodiscard]] double gradient(std::size_t rank) const {
    return group.members[rank].parameters[0]->gradient->value;
  }

  std::mt19937 random{0};
  ReducerGroup group;
  SimulatedMember& first = group.members[0];
  SimulatedMember& second = group.members[1];
};

std::vector<std::pair<std::size_t, double>> terms_of(double value) {
  return {{1, value}, {0, value}};
}

}  // namespace

TEST_CASE_FIXTURE(Pair, "an accumulation goes through its states, and sends each bucket once") {
  std::vector<State> states;
  const auto note_state = [&] { first.then([&] { states.push_back(first.machine.state()); }); };
  for (SimulatedMember& member : group.members) member.machine.accumulation().passes_per_step = 2;
  note_state();
  for (int pass = 0; pass < 2; ++pass) {
    first.backward(terms_of(1), true);
    second.backward(terms_of(3), true);
    note_state();
  }
  first.step();
  second.step();
  note_state();
  run();
  CHECK(states == std::vector{State::kIdle, State::kAccumulating, State::kFinal, State::kStepped});
  CHECK(gradient(0) == 4);
  CHECK(first.buckets_sent == 2);
  CHECK(first.checks_by_step.at(0).is_empty());
}

TEST_CASE_FIXTURE(Pair, "backward is deferred while the other member is elsewhere") {
  first.backward(terms_of(2), true);
  bool is_changed = false;
  SUBCASE("and step() ends the reduction") {}
  SUBCASE("but not past a change of the gradients") { is_changed = true; }
  SUBCASE("nor with a loss scaler") { first.has_scaler = true; }
  run();
  REQUIRE(first.machine.state() == State::kDeferred);
  if (first.has_scaler) {
    CHECK(first.error.c_str() == doctest::Contains("GradScaler"));
    return;
  }
  CHECK(first.warnings.size() == 1);
  first.parameters[0]->gradient->version += is_changed ? 1 : 0;
  first.step();
  second.step();
  run();
  if (is_changed) {
    CHECK(first.error.c_str() == doctest::Contains("while they were still being reduced"));
  } else {
    CHECK(gradient(1) == 1);
    CHECK(second.checks_by_step.at(0).leader == 0);
  }
}

TEST_CASE("a pass that raises on one member after a bucket has left is an error on all") {
  ReducerGroup group(2, ReduceOp::kAverage, 3, 1);
  std::mt19937 random(0);
  group.members[0].backward({{2, 1}, {1, 1}}, true, true);
  group.members[0].step();
  group.members[1].backward({{2, 1}, {1, 1}, {0, 1}}, true);
  group.run(random);
  for (SimulatedMember& member : group.members) {
    while (member.advance()) {
    }
    CHECK(member.error.c_str() == doctest::Contains("raised on some ranks"));
  }
}

TEST_CASE_FIXTURE(Pair, "a member that starts its step again by itself is refused") {
  for (SimulatedMember& member : group.members) member.backward(terms_of(1), true);
  first.drop_gradients();
  first.backward(terms_of(1), true);
  second.step();
  run();
  CHECK(first.error == reducer::messages::kNotInTheSameStep);
}

TEST_CASE_FIXTURE(Pair, "a step finds what differs, and an unknown batch agrees with any") {
  first.step({.rates = 1, .batch = 7});
  second.step({.rates = 2});
  first.step({.rates = -1, .batch = 7});
  second.step({.rates = -1, .batch = 8});
  run();
  for (const SimulatedMember& member : group.members) {
    CHECK(member.checks_by_step.at(0).rates_differ);
    CHECK_FALSE(member.checks_by_step.at(0).batches_differ);
    CHECK_FALSE(member.checks_by_step.at(1).rates_differ);
    CHECK(member.checks_by_step.at(1).batches_differ);
  }
}

TEST_CASE_FIXTURE(Pair, "unreduced gradients may be divided by a count, and not clipped") {
  for (const double factor : {1.0 / 255, 0.3}) {
    for (SimulatedMember& member : group.members) member.backward(terms_of(1), false);
    first.scale_gradients(factor);
    for (SimulatedMember& member : group.members) member.step();
  }
  run();
  CHECK_FALSE(second.checks_by_step.at(0).changed_unreduced);
  CHECK(second.checks_by_step.at(1).changed_unreduced);
  CHECK(first.checks_by_step.at(1).growth == doctest::Approx(0.3));
}

TEST_CASE("a plain division is by a small whole number or a power of two") {
  for (const double divisor : {2.0, 3.0, 255.0, 65536.0 * 65536, 0.25}) {
    CAPTURE(divisor);
    CHECK(reducer::is_plain_division(static_cast<float>(1 / divisor)));
  }
  for (const double divisor : {1.0, 1.5, 3.001, 257.0, 0.3}) {
    CAPTURE(divisor);
    CHECK_FALSE(reducer::is_plain_division(1 / divisor));
  }
}

TEST_CASE("buckets fill from the last tensor, after the groups") {
  using Buckets = std::vector<reducer::Indices>;
  const std::vector<std::size_t> sizes{4, 4, 1, 9, 2};
  CHECK(reducer::cut_into_buckets(sizes, 5) == Buckets{{4, 3}, {2, 1}, {0}});
  CHECK(reducer::cut_into_buckets(sizes, 5, {2}) == Buckets{{0, 1, 2}, {3, 4}});
  CHECK(reducer::cut_into_buckets(sizes, 5, {0, {{3, 0}, {}}}) == Buckets{{3, 0}, {4, 2, 1}});
}

}  // namespace roundel::test
