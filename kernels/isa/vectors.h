// The vector types. The header of an instruction set includes this after it has defined LANES.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#ifdef STAND_INS  // tests run these builds with plain C++ for some instructions, and want a quick compilation
#define INLINE inline
#define INLINED
#define UNROLL
#else
#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define ALONE __attribute__((noinline))  // an inner loop that needs every register

using Size = int64_t;
using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Half = uint16_t;

template <class T = Floats>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}
