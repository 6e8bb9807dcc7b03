// Vectors of 256 bits on x86: AVX2, and AVX-VNNI with USE_VNNI. simd.h says what each function does.
#pragma once

#include <immintrin.h>

#define WIDE(name) _mm256_##name
constexpr int LANES = 8, REGISTERS = 16;
using Bits = __m256i;

#include "x86.h"

constexpr Ints LANE = {0, 1, 2, 3, 4, 5, 6, 7};

INLINE Bits first_lanes(Size count) { return Bits(LANE < int32_t(std::clamp<Size>(count, 0, LANES))); }
INLINE Floats load_some(const float* from, Size count) {
  return count >= LANES ? load(from) : _mm256_maskload_ps(from, first_lanes(count));
}
INLINE void store_some(float* to, Floats x, Size count) {
  count >= LANES ? store(to, x) : _mm256_maskstore_ps(to, first_lanes(count), x);  // masked stores are slow on AMD
}
INLINE Floats load_halves(const Half* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

INLINE Floats swap_lanes(Floats x, int step) {
  if (step == 1) return _mm256_permute_ps(x, 0xb1);
  return step == 2 ? _mm256_permute_ps(x, 0x4e) : _mm256_permute2f128_ps(x, x, 1);
}

INLINE __m128i to_shorts(Ints x) {
  return _mm_packs_epi32(_mm256_castsi256_si128(Bits(x)), _mm256_extracti128_si256(Bits(x), 1));
}
INLINE void store_shorts(void* to, Ints x) { store(to, to_shorts(x)); }
INLINE void store_bytes(void* to, Ints x) { store(to, _mm_cvtsi128_si64(_mm_packs_epi16(to_shorts(x), __m128i{}))); }

// One bit for each lane that is not zero.
INLINE unsigned nonzero_lanes(Ints x) { return _mm256_movemask_ps(Floats(x != 0)); }
