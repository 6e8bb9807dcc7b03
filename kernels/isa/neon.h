// Vectors of 128 bits on Arm, with the dot product extension. simd.h says what each function does.
#pragma once

#include <arm_neon.h>

constexpr int LANES = 4, REGISTERS = 32;

#include "vectors.h"

constexpr Ints LANE = {0, 1, 2, 3};
constexpr bool SATURATES = false;

INLINE Floats splat(float value) { return Floats{value, value, value, value}; }
INLINE Ints splat(int32_t value) { return Ints{value, value, value, value}; }
INLINE Floats fma(Floats a, Floats b, Floats c) {
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }
INLINE Floats widen(Ints x) { return Floats(vcvtq_f32_s32(int32x4_t(x))); }
INLINE Ints nearest(Floats x) { return Ints(vcvtnq_s32_f32(float32x4_t(x))); }

INLINE Half nearest_half(float x) {
  const __fp16 half = x;
  return load<Half>(&half);
}
INLINE Floats load_halves(const Half* from) { return Floats(vcvt_f32_f16(load<float16x4_t>(from))); }
INLINE float from_half(Half x) { return vgetq_lane_f32(vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(x))), 0); }

INLINE Floats load_some(const float* from, Size count) {
  if (count >= LANES) return load(from);
  return Floats{count > 0 ? from[0] : 0, count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
}
INLINE void store_some(float* to, Floats x, Size count) {
  if (count >= LANES) return store(to, x);
  for (Size at = 0; at < count; ++at) to[at] = x[at];
}

INLINE Floats swap_lanes(Floats x, int step) {
  return Floats(step == 1 ? vrev64q_f32(float32x4_t(x)) : vextq_f32(float32x4_t(x), float32x4_t(x), 2));
}

INLINE void store_bytes(void* to, Ints x) {
  const int16x4_t shorts = vmovn_s32(int32x4_t(x));
  store(to, vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

INLINE Ints dot_small(Ints sum, Ints weights, Ints inputs) {
  return Ints(vdotq_s32(int32x4_t(sum), int8x16_t(weights), int8x16_t(inputs)));
}
INLINE Ints settle_small(Ints sum) { return sum; }
