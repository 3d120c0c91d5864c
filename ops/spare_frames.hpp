// The memory of coroutine frames. A recurring operation reuses its last frames, and allocates none.
#pragma once

#include <array>
#include <cstddef>
#include <new>
#include <utility>

namespace roundel {

/// A per-thread cache of freed coroutine frames. Any thread may call anything.
class SpareFrames {
 public:
  static void* take(std::size_t size) {
    for (Spare& spare : spares) {
      if (spare.size == size) return std::exchange(spare, {}).memory;
    }
    return ::operator new(size);
  }

  static void give(void* memory, std::size_t size) {
    if (has_ended) return ::operator delete(memory);
    thread_local const SpareFrames frees_them_as_the_thread_ends;
    for (Spare& spare : spares) {
      if (spare.size != 0) continue;
      spare = {memory, size};
      return;
    }
    ::operator delete(std::exchange(spares[next_victim++ % spares.size()], {memory, size}).memory);
  }

  ~SpareFrames() {
    has_ended = true;
    for (Spare& spare : spares) ::operator delete(std::exchange(spare, {}).memory);
  }

 private:
  struct Spare {
    void* memory;
    std::size_t size;  // 0 for an empty place
  };

  // These are trivially destructible, because an exit handler may run coroutines after the thread's
  // destructors have run.
  static inline thread_local std::array<Spare, 16> spares{};
  static inline thread_local std::size_t next_victim = 0;
  static inline thread_local bool has_ended = false;
};

}  // namespace roundel
