// Vectors of LANES values. Only the files in isa/ know which instructions a build uses.
//
// An instruction set's header defines LANES, REGISTERS, LANE (each lane's number), and these functions:
//
//   splat, fma                 One value in every lane; a * b + c, rounded once.
//   larger, smaller            Of two floats. The result is the second if either is NaN.
//   widen, nearest             Integers to floats, and back.
//   load_some, store_some      The first `count` floats. The other lanes load as zeros.
//   store_bytes                Integers that fit a signed byte, as LANES bytes.
//   load_halves, from_half, nearest_half
//                              Conversions between f16 and f32.
//   swap_lanes                 Exchanges lane i with lane i ^ step, for a step that is a power of two.
//   dot_small, settle_small    Adds four products of a weight below 128 and a signed byte to each lane. If the build
//                              SATURATES, the sums must fit in 16 bits. settle_small gives them in 32.
#pragma once

#if defined(__aarch64__)
#include "isa/neon.h"
#elif defined(USE_AVX512)
#include "isa/avx512.h"
#else
#include "isa/avx2.h"
#endif

constexpr Size CACHE_LINE = 64;

constexpr Size pieces(Size count, Size step) { return (count + step - 1) / step; }
constexpr Size round_up(Size count, Size step) { return pieces(count, step) * step; }

// The larger of `peak` and abs(x), as the bits of a float. Comparing bits makes NaN the largest, so it is never lost.
INLINE Ints peak_of(Ints peak, Floats x) { return larger(peak, Ints(x) & 0x7fffffff); }

// Converts to f16. An overflow gives NaN and not infinity, since softmax would hide a score of minus infinity.
INLINE Half to_half(float x) {
  Half half = nearest_half(x);
  return (half & 0x7fff) == 0x7c00 ? 0x7e00 : half;
}

template <class Vector, class Join>
INLINE auto across_lanes(Vector x, Join join) {
  UNROLL for (int step = LANES / 2; step; step /= 2) x = join(x, Vector(swap_lanes(Floats(x), step)));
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
  int32_t bits = across_lanes(peaks, [](Ints a, Ints b) { return larger(a, b); });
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
