// Vectors of 512 bits on x86, with or without USE_VNNI. simd.h says what each function does.
#pragma once

#include <immintrin.h>

#define WIDE(name) _mm512_##name
constexpr int LANES = 16, REGISTERS = 32;
using Bits = __m512i;

#include "x86.h"

constexpr Ints LANE = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

INLINE __mmask16 first_lanes(Size count) { return (1u << std::clamp<Size>(count, 0, LANES)) - 1; }
INLINE Floats load_some(const float* from, Size count) { return _mm512_maskz_loadu_ps(first_lanes(count), from); }
INLINE void store_some(float* to, Floats x, Size count) { _mm512_mask_storeu_ps(to, first_lanes(count), x); }
INLINE Floats load_halves(const Half* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE Floats swap_lanes(Floats x, int step) { return _mm512_permutexvar_ps(Bits(LANE ^ step), x); }
INLINE void store_shorts(void* to, Ints x) { store(to, _mm512_cvtepi32_epi16(Bits(x))); }
INLINE void store_bytes(void* to, Ints x) { store(to, _mm512_cvtepi32_epi8(Bits(x))); }

// One bit for each lane that is not zero.
INLINE unsigned nonzero_lanes(Ints x) { return _mm512_test_epi32_mask(Bits(x), Bits(x)); }
