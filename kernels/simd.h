// Vectors of LANES values. This is the only file that knows which instructions a build uses.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cstring>

#include "ort.h"

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#define ALONE __attribute__((noinline))  // an inner loop that needs every register
#define UNROLL _Pragma("GCC unroll 16")

#ifdef __AVX512VNNI__
#define WIDE(name) _mm512_##name
constexpr int LANES = 16, REGISTERS = 32;
using Bits = __m512i;
#else
#define WIDE(name) _mm256_##name
constexpr int LANES = 8, REGISTERS = 16;
using Bits = __m256i;
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Half = uint16_t;

constexpr Size pieces(Size count, Size step) { return (count + step - 1) / step; }
constexpr Size round_up(Size count, Size step) { return pieces(count, step) * step; }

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

INLINE Floats splat(float value) { return WIDE(set1_ps)(value); }
INLINE Ints splat(int32_t value) { return Ints(WIDE(set1_epi32)(value)); }
INLINE Floats fma(Floats a, Floats b, Floats c) { return WIDE(fmadd_ps)(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return WIDE(max_ps)(a, b); }  // b, if either is NaN
INLINE Floats smaller(Floats a, Floats b) { return WIDE(min_ps)(a, b); }
INLINE Floats widen(Ints x) { return WIDE(cvtepi32_ps)(Bits(x)); }
INLINE Ints nearest(Floats x) { return Ints(WIDE(cvtps_epi32)(x)); }

// The larger of `peak` and abs(x), as the bits of a float. Comparing bits makes NaN the largest, so it is never lost.
INLINE Ints peak_of(Ints peak, Floats x) { return Ints(WIDE(max_epi32)(Bits(peak), Bits(Ints(x) & 0x7fffffff))); }

#ifdef __AVX512VNNI__

constexpr Ints LANE = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
constexpr bool SATURATES = false;

INLINE __mmask16 first_lanes(Size count) { return (1u << std::clamp<Size>(count, 0, LANES)) - 1; }
INLINE Floats load_some(const float* from, Size count) { return _mm512_maskz_loadu_ps(first_lanes(count), from); }
INLINE void store_some(float* to, Floats x, Size count) { _mm512_mask_storeu_ps(to, first_lanes(count), x); }
INLINE Floats pick(Floats x, Ints lanes) { return _mm512_permutexvar_ps(Bits(lanes), x); }
INLINE Floats load_halves(const Half* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE void store_bytes(void* to, Ints x) { store(to, _mm512_cvtepi32_epi8(Bits(x))); }
INLINE void store_shorts(void* to, Ints x) { store(to, _mm512_cvtepi32_epi16(Bits(x))); }

// In assembly, because GCC copies the sum to another register around each intrinsic.
INLINE Ints dot_bytes(Ints sum, Ints unsigned_bytes, Ints signed_bytes) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
  return sum;
}
INLINE Ints dot_shorts(Ints sum, Ints a, Ints b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

// Like dot_bytes, for products so small that their total fits in 16 bits. Call settle_small to get the 32-bit sum.
INLINE Ints dot_small(Ints sum, Ints codes, Ints bytes) { return dot_bytes(sum, codes, bytes); }
INLINE Ints settle_small(Ints sum) { return sum; }

// Multiplies 8-bit codes, as `as_stored` converted them, by signed bytes within ±127. It never saturates.
INLINE Ints dot_codes(Ints sum, Ints codes, Ints bytes) { return dot_bytes(sum, codes, bytes); }

#else

constexpr Ints LANE = {0, 1, 2, 3, 4, 5, 6, 7};
constexpr bool SATURATES = true;  // dot_bytes adds each pair of products into 16 bits, and clips the sum

INLINE Bits first_lanes(Size count) { return Bits(LANE < int32_t(std::clamp<Size>(count, 0, LANES))); }
INLINE Floats load_some(const float* from, Size count) { return _mm256_maskload_ps(from, first_lanes(count)); }
INLINE void store_some(float* to, Floats x, Size count) {
  count >= LANES ? store(to, x) : _mm256_maskstore_ps(to, first_lanes(count), x);  // masked stores are slow on AMD
}
INLINE Floats pick(Floats x, Ints lanes) { return _mm256_permutevar8x32_ps(x, Bits(lanes)); }
INLINE Floats load_halves(const Half* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE __m128i to_shorts(Ints x) {
  return _mm_packs_epi32(_mm256_castsi256_si128(Bits(x)), _mm256_extracti128_si256(Bits(x), 1));
}
INLINE void store_shorts(void* to, Ints x) { store(to, to_shorts(x)); }
INLINE void store_bytes(void* to, Ints x) {
  store(to, _mm_cvtsi128_si64(_mm_packus_epi16(to_shorts(x & 0xff), __m128i{})));
}

INLINE Ints dot_shorts(Ints sum, Ints a, Ints b) {
  sum += Ints(_mm256_madd_epi16(Bits(a), Bits(b)));
  asm("" : "+x"(sum));  // or the compiler regroups the additions, and runs out of registers
  return sum;
}
INLINE Ints dot_bytes(Ints sum, Ints unsigned_bytes, Ints signed_bytes) {
  return dot_shorts(sum, Ints(_mm256_maddubs_epi16(Bits(unsigned_bytes), Bits(signed_bytes))), splat(0x10001));
}

INLINE Ints dot_small(Ints sum, Ints codes, Ints bytes) {
  sum = Ints(_mm256_add_epi16(Bits(sum), _mm256_maddubs_epi16(Bits(codes), Bits(bytes))));
  asm("" : "+x"(sum));
  return sum;
}
INLINE Ints settle_small(Ints sum) { return dot_shorts(Ints{}, sum, splat(0x10001)); }

// The codes are stored signed. Their signs move to the bytes, and two products of 128 and 127 fit in 16 bits.
INLINE Ints dot_codes(Ints sum, Ints codes, Ints bytes) {
  return dot_bytes(sum, Ints(_mm256_abs_epi8(Bits(codes))), Ints(_mm256_sign_epi8(Bits(bytes), Bits(codes))));
}

#endif

// Converts four 8-bit codes with zero point 128 to the form that dot_codes takes, whose zero point is STORED_ZERO.
constexpr uint32_t as_stored(uint32_t codes) { return SATURATES ? codes ^ 0x80808080 : codes; }
constexpr int STORED_ZERO = SATURATES ? 0 : 128;

// Converts to f16. An overflow gives NaN and not infinity, since softmax would hide a score of minus infinity.
INLINE Half to_half(float x) {
  Half half = _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT);
  return (half & 0x7fff) == 0x7c00 ? 0x7e00 : half;
}

template <class Vector, class Join>
INLINE auto across_lanes(Vector x, Join join) {
  UNROLL for (int step = LANES / 2; step; step /= 2) x = join(x, Vector(pick(Floats(x), LANE ^ step)));
  return x[0];
}

template <class Vector>
INLINE auto total(Vector x) {
  return across_lanes(x, [](Vector a, Vector b) { return a + b; });
}

INLINE float largest(Floats x) {
  return across_lanes(x, [](Floats a, Floats b) { return larger(a, b); });
}

INLINE float largest_size(Ints peaks) {
  int32_t bits = across_lanes(peaks, [](Ints a, Ints b) { return peak_of(a, Floats(b)); });
  return load<float>(&bits);
}

constexpr float LOG2_E = 1.44269504f;

// 2^x for x up to 127, with a relative error within 4e-6. It is exactly 1 at 0, and exactly 0 from -127 down.
INLINE Floats power_of_two(Floats x) {
  constexpr float TO_EXPONENT = 0x1.8p23f + 127;  // adding it rounds x, and leaves the exponent in the last bits
  x = larger(splat(-127.0f), x);
  Floats shifted = x + TO_EXPONENT, rest = x - (shifted - TO_EXPONENT);
  Floats sum = splat(9.5828515e-3f);
  UNROLL for (float term : {5.5906428e-2f, 0.24024099f, 0.69312420f, 1.0f}) sum = fma(sum, rest, splat(term));
  return sum * Floats(Ints(shifted) << 23);
}
