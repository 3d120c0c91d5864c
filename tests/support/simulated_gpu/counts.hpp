// What a simulated process has asked of CUDA and NCCL. These are counts, and say nothing of time.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

namespace roundel::test {

enum class Counted : std::uint8_t {
  kNcclLaunches,  // a group, or a call outside any
  kNcclCalls,
  kSentBytes,  // by NCCL, if it uses rings
  kKernels,    // of ours
  kFinishedKernels,
  kKernelBytes,  // that those write
  kNarrowRuns,   // that they cannot take 16 bytes at a time
  kNewEvents,
  kEventCalls,  // records and waits
  kHandOvers,   // launches that Roundel's launch thread makes, or a new thread of NCCL's
  kEnd,
};

/// One number for each thing that is Counted. Any thread may call anything.
class Counts {
 public:
  void add(Counted what, std::size_t amount = 1) { at_[static_cast<std::size_t>(what)] += amount; }
  std::size_t operator[](Counted what) const { return at_[static_cast<std::size_t>(what)]; }
  void clear() {
    for (std::atomic<std::size_t>& count : at_) count = 0;
  }

 private:
  std::array<std::atomic<std::size_t>, static_cast<std::size_t>(Counted::kEnd)> at_{};
};

}  // namespace roundel::test
