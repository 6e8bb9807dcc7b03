// Memory for one run, and memory for packed weights.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <memory>
#include <new>

#include "simd.h"

constexpr Size CACHE_LINE = 64;
constexpr Size AHEAD = 4096;  // how far reading is fetched ahead

// Uninitialised, and aligned to a cache line.
template <class T>
class Scratch {
 public:
  explicit Scratch(Size count) : block(std::malloc(count * sizeof(T) + CACHE_LINE), std::free) {
    if (!block) throw std::bad_alloc();
  }

  operator T*() const { return reinterpret_cast<T*>(round_up(reinterpret_cast<Size>(block.get()), CACHE_LINE)); }

 private:
  std::unique_ptr<void, void (*)(void*)> block;
};

// Zeroed memory. A graph's small matrices follow each other in huge pages, so a step reads one long stream.
inline std::shared_ptr<uint32_t> weight_memory(Size words) {
  constexpr Size SHARED_BYTES = 64 << 20;
  thread_local std::weak_ptr<char> newest;
  thread_local Size used, capacity;

  Size bytes = round_up(4 * words, CACHE_LINE);
  std::shared_ptr<char> region = newest.lock();
  if (!region || used + bytes > capacity) {
    Size size = std::max(bytes, SHARED_BYTES);
    void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) throw std::bad_alloc();
    madvise(pages, size, MADV_HUGEPAGE);
    region.reset(static_cast<char*>(pages), [size](char* start) { munmap(start, size); });
    newest = region, used = 0, capacity = size;
  }
  used += bytes;
  return {region, reinterpret_cast<uint32_t*>(region.get() + used - bytes)};
}

// Takes the whole pages of stored weights out of the resident set. They are packed, and never read again.
inline void release(const void* start, Size bytes) {
  Size page = sysconf(_SC_PAGESIZE), address = reinterpret_cast<Size>(start);
  Size first = round_up(address, page), last = (address + bytes) / page * page;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_DONTNEED);
}

// The hardware's own prefetching stops at the end of each page, and does not run far enough ahead.
INLINE void fetch_ahead(const void* reading) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<Size>(reading) + AHEAD), 0, 2);
}
