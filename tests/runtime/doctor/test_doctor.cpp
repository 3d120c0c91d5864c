// The doctor's test allreduce.
#include <doctest/doctest.h>

#include "runtime/doctor/allreduce_check.hpp"
#include "tests/support/thread_world.hpp"

namespace roundel::test {

TEST_CASE("the doctor's allreduce notices a rank that sends the wrong values") {
  run_ranks({0, 0, 2}, {}, [](Runtime& runtime) {
    CHECK(doctor::check_allreduce(runtime, kHost, 400, 2).is_right);
    std::vector<float> zeros(100);
    if (runtime.placement().rank == 2) {
      runtime.submit(sum_of(zeros), Then::kWait).wait();
    } else {
      CHECK(!doctor::check_allreduce(runtime, kHost, 400, 1).is_right);
    }
  });
}

}  // namespace roundel::test
