// Temporary memory, and prefetching.
#pragma once

#include <cstdlib>
#include <memory>
#include <new>

#include "simd.h"

constexpr Size AHEAD = 4096;  // the prefetch distance, in bytes

// Uninitialised memory from the heap, aligned to a cache line.
class Block {
 public:
  Block() = default;
  explicit Block(Size bytes) : memory(new char[bytes + CACHE_LINE]) {}

  char* start() const { return reinterpret_cast<char*>(round_up(reinterpret_cast<Size>(memory.get()), CACHE_LINE)); }

 private:
  std::unique_ptr<char[]> memory;
};

// Each thread's own stack of buffers, so that a task never waits for the heap's lock.
struct ThreadStack {
  static constexpr Size BYTES = 1 << 20;  // more than any task needs; pages that none has used take no memory

  Block block{BYTES};
  Size used = 0;

  static ThreadStack& own() {
    thread_local ThreadStack stack;
    return stack;
  }
};

// A temporary buffer, uninitialised and aligned to a cache line. Buffers must end in the reverse order of their start,
// as local variables do. Only one that is too large for the thread's stack, such as a whole image's, is on the heap.
template <class T>
class Scratch {
 public:
  explicit Scratch(Size count) : stack(ThreadStack::own()), used_before(stack.used) {
    const Size bytes = round_up(count * sizeof(T), CACHE_LINE);
    if (used_before + bytes <= ThreadStack::BYTES * (bytes <= SMALL ? 2 : 1) / 2) {
      start = stack.block.start() + used_before;
      stack.used += bytes;
    } else {
      large = Block(bytes);
      start = large.start();
    }
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() { stack.used = used_before; }

  operator T*() const { return reinterpret_cast<T*>(start); }

 private:
  static constexpr Size SMALL = ThreadStack::BYTES / 8;  // the second half of the stack is kept for buffers like these

  ThreadStack& stack;
  Size used_before;
  Block large;
  char* start;
};

// A software prefetch. The hardware's own prefetcher stops at the end of each page, and does not run far enough ahead.
INLINE void fetch_ahead(const void* reading, Size bytes = AHEAD) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<Size>(reading) + bytes), 0, 2);
}
