// Tests how a Task suspends, nests, fails and is destroyed.
#include <doctest/doctest.h>

#include <array>
#include <memory>
#include <stdexcept>

#include "ops/task.hpp"

namespace roundel::test {
namespace {

Task add_one(int& count) {
  ++count;
  co_return;
}

Task add_when_open(const bool& open, int& count, int times) {
  co_await until([&open] { return open; });
  for (int i = 0; i < times; ++i) co_await add_one(count);
}

Task hold_then_throw(std::shared_ptr<int> held) {
  co_await until([] { return true; });
  throw std::runtime_error(std::to_string(*held));
}

Task await(Task inner) { co_await inner; }

}  // namespace

TEST_CASE("a task waits for its condition, then runs any number of subtasks in one poll") {
  bool open = false;
  int count = 0;
  Task task = await(add_when_open(open, count, 1'000'000));
  CHECK(task.poll());
  CHECK_FALSE(task.poll());
  CHECK(count == 0);
  open = true;
  CHECK(task.poll());
  CHECK(task.done());
  CHECK(count == 1'000'000);
}

TEST_CASE("an error in a subtask comes out of poll") {
  Task task = await(await(hold_then_throw(std::make_shared<int>(7))));
  CHECK(task.poll());
  CHECK_THROWS_WITH(task.poll(), "7");
}

TEST_CASE("when_all advances each task while the other waits, and ends with the last") {
  std::array open{false, false};
  int count = 0;
  Task both = when_all(add_when_open(open[0], count, 1), add_when_open(open[1], count, 10));
  while (both.poll()) {
  }
  open[1] = true;
  CHECK(both.poll());
  CHECK(count == 10);
  CHECK_FALSE(both.done());
  open[0] = true;
  CHECK(both.poll());
  CHECK(count == 11);
  CHECK(both.done());
}

TEST_CASE("destroying a suspended task releases what its subtasks hold") {
  const auto held = std::make_shared<int>(0);
  {
    Task task = await(hold_then_throw(held));
    task.poll();
    CHECK(held.use_count() > 1);
  }
  CHECK(held.use_count() == 1);
}

}  // namespace roundel::test
