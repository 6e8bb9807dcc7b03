// The functions that x86 has in both widths. WIDE gives an intrinsic's name for this build's width.
#pragma once

#include "vectors.h"

INLINE Floats splat(float value) { return WIDE(set1_ps)(value); }
INLINE Ints splat(int32_t value) { return Ints(WIDE(set1_epi32)(value)); }
INLINE Floats fma(Floats a, Floats b, Floats c) { return WIDE(fmadd_ps)(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return WIDE(max_ps)(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return WIDE(min_ps)(a, b); }
INLINE Ints larger(Ints a, Ints b) { return Ints(WIDE(max_epi32)(Bits(a), Bits(b))); }
INLINE Floats widen(Ints x) { return WIDE(cvtepi32_ps)(Bits(x)); }
INLINE Ints nearest(Floats x) { return Ints(WIDE(cvtps_epi32)(x)); }
INLINE Half nearest_half(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE float from_half(Half x) { return _cvtsh_ss(x); }

#ifdef USE_VNNI

constexpr bool SATURATES = false;

INLINE Ints dot_bytes(Ints sum, Ints weights, Ints inputs) {
#if defined(STAND_INS) || defined(__clang__)
#ifdef USE_AVX512
  return Ints(_mm512_dpbusd_epi32(Bits(sum), Bits(weights), Bits(inputs)));
#else
  return Ints(_mm256_dpbusd_avx_epi32(Bits(sum), Bits(weights), Bits(inputs)));
#endif
#else  // GCC copies the sum to another register around each intrinsic
#ifdef USE_AVX512
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(inputs));
#endif
  return sum;
#endif
}

INLINE Ints dot_small(Ints sum, Ints weights, Ints inputs) { return dot_bytes(sum, weights, inputs); }
INLINE Ints settle_small(Ints sum) { return sum; }

#else

constexpr bool SATURATES = true;

// Keeps the compiler from regrouping a chain of additions, after which it runs out of registers.
INLINE Ints in_order(Ints sum) {
#ifndef STAND_INS
  asm("" : "+v"(sum));
#endif
  return sum;
}

// Adds two products of signed 16-bit values to each lane.
INLINE Ints dot_shorts(Ints sum, Ints a, Ints b) { return in_order(sum + Ints(WIDE(madd_epi16)(Bits(a), Bits(b)))); }

// The products of unsigned weights with signed inputs, added in pairs into 16 bits. A larger sum is clipped.
INLINE Ints pair_products(Ints weights, Ints inputs) { return Ints(WIDE(maddubs_epi16)(Bits(weights), Bits(inputs))); }

INLINE Ints dot_bytes(Ints sum, Ints weights, Ints inputs) {
  return dot_shorts(sum, pair_products(weights, inputs), splat(0x10001));
}

INLINE Ints dot_small(Ints sum, Ints weights, Ints inputs) {
  return in_order(Ints(WIDE(add_epi16)(Bits(sum), Bits(pair_products(weights, inputs)))));
}
INLINE Ints settle_small(Ints sum) { return dot_shorts(Ints{}, sum, splat(0x10001)); }

#endif
