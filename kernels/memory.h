// Memory for one run, and memory for packed weights.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>
#include <vector>

#include "simd.h"

constexpr Size CACHE_LINE = 64;
constexpr Size AHEAD = 4096;  // the prefetch distance, in bytes

// A temporary buffer. It is uninitialised, and aligned to a cache line.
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

// The pagemap entries of `count` pages, starting at page number `first`. The result is empty if they cannot be read.
inline std::vector<uint64_t> page_flags(Size first, Size count) {
  std::vector<uint64_t> flags(count);
  const Size size = sizeof(uint64_t);
  int file = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  if (file < 0) return {};
  if (pread(file, flags.data(), count * size, first * size) != count * size) flags.clear();
  close(file);
  return flags;
}

// Takes stored weights out of the resident set, once they are packed. Their values never change.
//
// Only pages that are mapped from a file are given back, because the next read of one loads it again. Any other page,
// such as one of an initializer inside the graph's own file, would read as zeros to the next node that uses it.
inline void release(const void* start, Size bytes) {
  const Size page = sysconf(_SC_PAGESIZE), address = reinterpret_cast<Size>(start);
  const Size first = pieces(address, page), end = (address + bytes) / page;
  if (first >= end) return;
  const std::vector<uint64_t> flags = page_flags(first, end - first);
  const auto from_file = [](uint64_t entry) { return entry >> 61 & 1; };  // clear for a private copy of a file's page
  for (auto to = flags.begin(); to != flags.end();) {
    const auto from = std::find_if(to, flags.end(), from_file);
    to = std::find_if_not(from, flags.end(), from_file);
    madvise(reinterpret_cast<void*>((first + (from - flags.begin())) * page), (to - from) * page, MADV_DONTNEED);
  }
}

// A software prefetch. The hardware's own prefetcher stops at the end of each page, and does not run far enough ahead.
INLINE void fetch_ahead(const void* reading) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<Size>(reading) + AHEAD), 0, 2);
}
