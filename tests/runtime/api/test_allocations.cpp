// Counts the allocations of a recurring operation, by replacing operator new for the whole program.
#include <doctest/doctest.h>

#include <cstdlib>

#include "tests/runtime/api/job.hpp"

namespace {

thread_local std::size_t allocations = 0;

}  // namespace

// NOLINTBEGIN(cppcoreguidelines-no-malloc): these are what everything else is built on
void* operator new(std::size_t size) {
  ++allocations;
  if (void* memory = std::malloc(size)) return memory;
  throw std::bad_alloc();
}
void* operator new(std::size_t size, const std::nothrow_t& /*tag*/) noexcept {
  return std::malloc(size);
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*size*/) noexcept { std::free(memory); }
// NOLINTEND(cppcoreguidelines-no-malloc)

namespace roundel::test {

TEST_CASE_FIXTURE(Job, "a persistent allreduce on one host allocates nothing") {
  if (size == 1) return;  // which has no shared memory
  for (const std::size_t count : {1, 100'000}) {
    std::vector<float> values(count);
    Persistent persistent = allreduce_init(std::span(values), {.name = "recurring"});
    const auto least_of = [](const auto& call) {
      std::size_t least = SIZE_MAX;  // the first calls fill the cache, and a long wait may allocate
      for (int repeat = 0; repeat < 20; ++repeat) {
        const std::size_t before = allocations;
        call();
        least = std::min(least, allocations - before);
      }
      return least;
    };
    CHECK(least_of([&] { persistent.run(); }) == 0);
    CHECK(least_of([&] { allreduce(std::span(values)); }) > 0);
  }
}

}  // namespace roundel::test
