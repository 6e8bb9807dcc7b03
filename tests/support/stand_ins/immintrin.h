// Plain C++ for the AVX-512, AVX-VNNI and AMX instructions that the kernels use, written from Intel's descriptions.
// With this folder on the include path, every x86 build of the kernels runs on a CPU that has only AVX2.
#pragma once

#include_next <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#define STAND_IN static __attribute__((noinline, unused))
#define EACH_LANE(COUNT) for (int i = 0; i < COUNT; ++i)

namespace stand_in {

template <class T, int BYTES = 64>
struct Of {
  typedef T Vector __attribute__((vector_size(BYTES)));
};
using F32 = Of<float>::Vector;
using I32 = Of<int32_t>::Vector;
using I16 = Of<int16_t>::Vector;
using U16 = Of<uint16_t>::Vector;
using I8 = Of<int8_t>::Vector;
using U8 = Of<uint8_t>::Vector;

// A vector whose lane i is lane(i).
template <class Vector, class Lane>
Vector made(Lane lane) {
  Vector result;
  EACH_LANE(int(sizeof result / sizeof result[0])) result[i] = lane(i);
  return result;
}

#define LANEWISE(Result, Vector, name, parameters, lane)      \
  STAND_IN Result name parameters {                           \
    return Result(made<Vector>([&](int i) { return lane; })); \
  }

LANEWISE(__m512i, I32, set1_epi32, (int x), x)
LANEWISE(F32, F32, max_ps, (F32 a, F32 b), a[i] > b[i] ? a[i] : b[i])
LANEWISE(F32, F32, min_ps, (F32 a, F32 b), a[i] < b[i] ? a[i] : b[i])
LANEWISE(__m512i, I32, max_epi32, (__m512i a, __m512i b), std::max<int>(I32(a)[i], I32(b)[i]))
LANEWISE(F32, F32, cvtepi32_ps, (__m512i x), float(I32(x)[i]))
LANEWISE(__m512i, I32, cvtps_epi32, (F32 x), _mm_cvtss_si32(_mm_set_ss(x[i])))
LANEWISE(__m256i, __v16hi, cvtepi32_epi16, (__m512i x), int16_t(I32(x)[i]))
LANEWISE(__m128i, __v16qi, cvtepi32_epi8, (__m512i x), int8_t(I32(x)[i]))
LANEWISE(F32, F32, permutexvar_ps, (__m512i lanes, F32 x), x[I32(lanes)[i] & 15])
LANEWISE(F32, F32, maskz_loadu_ps, (unsigned mask, const float* from), mask >> i & 1 ? from[i] : 0)
LANEWISE(__m512i, I16, add_epi16, (__m512i a, __m512i b), int16_t(I16(a)[i] + I16(b)[i]))
LANEWISE(__m512i, I16, abs_epi16, (__m512i x), int16_t(std::abs(I16(x)[i])))
LANEWISE(__m512i, U16, srli_epi16, (__m512i x, int by), U16(x)[i] >> by)
LANEWISE(__m512i, I32, madd_epi16, (__m512i a, __m512i b),
         I16(a)[2 * i] * I16(b)[2 * i] + I16(a)[2 * i + 1] * I16(b)[2 * i + 1])
LANEWISE(__m512i, I16, maddubs_epi16, (__m512i a, __m512i b),
         std::clamp(U8(a)[2 * i] * I8(b)[2 * i] + U8(a)[2 * i + 1] * I8(b)[2 * i + 1], -32768, 32767))

// These three are called so often that they run as two halves of AVX2.
union Halves {
  __m256 half[2];
  F32 whole;
};
static inline F32 set1_ps(float x) { return Halves{{_mm256_set1_ps(x), _mm256_set1_ps(x)}}.whole; }
static inline F32 cvtph_ps(__m256i x) {
  return Halves{{_mm256_cvtph_ps(_mm256_castsi256_si128(x)), _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1))}}.whole;
}
static inline F32 fmadd_ps(F32 a, F32 b, F32 c) {
  const Halves x{.whole = a}, y{.whole = b}, z{.whole = c};
  return Halves{{_mm256_fmadd_ps(x.half[0], y.half[0], z.half[0]), _mm256_fmadd_ps(x.half[1], y.half[1], z.half[1])}}
      .whole;
}

STAND_IN void mask_storeu_ps(float* to, unsigned mask, F32 x) { EACH_LANE(16) if (mask >> i & 1) to[i] = x[i]; }

STAND_IN unsigned test_epi32_mask(__m512i a, __m512i b) {
  unsigned mask = 0;
  EACH_LANE(16) mask |= ((I32(a)[i] & I32(b)[i]) != 0) << i;
  return mask;
}

template <class Bits>
STAND_IN Bits dpbusd(Bits sum, Bits unsigned_bytes, Bits signed_bytes) {
  auto sums = typename Of<int32_t, sizeof sum>::Vector(sum);
  const auto a = typename Of<uint8_t, sizeof sum>::Vector(unsigned_bytes);
  const auto b = typename Of<int8_t, sizeof sum>::Vector(signed_bytes);
  EACH_LANE(int(sizeof sum)) sums[i / 4] += a[i] * b[i];
  return Bits(sums);
}

// A thread's tile registers. Whatever would fault on a real CPU ends the process.
struct TileState {
  struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } config;
  alignas(64) int8_t data[8][16][64];
};
static thread_local TileState tiles;

STAND_IN void fault_unless(bool holds, const char* fault) {
  if (!holds) std::fprintf(stderr, "AMX fault: %s\n", fault), std::abort();
}

STAND_IN int rows_of(int tile) {
  fault_unless(tiles.config.palette == 1 && tiles.config.rows[tile], "a tile is not configured");
  return tiles.config.rows[tile];
}

STAND_IN void tile_release() { tiles = {}; }

STAND_IN void tile_loadconfig(const void* config) {
  tile_release();
  std::memcpy(&tiles.config, config, 64);
  const auto& now = tiles.config;
  fault_unless(now.palette == 1 && !now.start_row && !*std::max_element(now.reserved, now.reserved + 14), "a header");
  EACH_LANE(16) {
    fault_unless(now.row_bytes[i] <= (i < 8 ? 64 : 0) && now.rows[i] <= (i < 8 ? 16 : 0), "a tile is too large");
    fault_unless(!now.row_bytes[i] == !now.rows[i], "a tile has only one of its sizes");
  }
}

STAND_IN void tile_loadd(int tile, const void* from, int64_t stride) {
  EACH_LANE(rows_of(tile)) {
    std::memcpy(tiles.data[tile][i], static_cast<const char*>(from) + i * stride, tiles.config.row_bytes[tile]);
  }
}

STAND_IN void tile_stored(int tile, void* to, int64_t stride) {
  EACH_LANE(rows_of(tile)) {
    std::memcpy(static_cast<char*>(to) + i * stride, tiles.data[tile][i], tiles.config.row_bytes[tile]);
  }
}

// Signed bytes of `left` times unsigned bytes of `right`.
STAND_IN void tile_dpbsud(int sums, int left, int right) {
  const uint16_t* bytes = tiles.config.row_bytes;
  fault_unless(sums != left && sums != right && left != right, "a tile is used twice");
  fault_unless(rows_of(sums) == rows_of(left) && bytes[left] == 4 * rows_of(right) && bytes[sums] == bytes[right],
               "the shapes do not fit");
  for (int row = 0; row < rows_of(sums); ++row) {
    int32_t* sum = reinterpret_cast<int32_t*>(tiles.data[sums][row]);
    for (int at = 0; at < bytes[left]; ++at) {
      EACH_LANE(bytes[sums] / 4)
      sum[i] += tiles.data[left][row][at] * uint8_t(tiles.data[right][at / 4][4 * i + at % 4]);
    }
  }
}

}  // namespace stand_in

#undef _mm512_srli_epi16
#undef _mm256_dpbusd_avx_epi32
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbsud
#define _mm512_set1_ps stand_in::set1_ps
#define _mm512_set1_epi32 stand_in::set1_epi32
#define _mm512_fmadd_ps stand_in::fmadd_ps
#define _mm512_max_ps stand_in::max_ps
#define _mm512_min_ps stand_in::min_ps
#define _mm512_max_epi32 stand_in::max_epi32
#define _mm512_cvtepi32_ps stand_in::cvtepi32_ps
#define _mm512_cvtps_epi32 stand_in::cvtps_epi32
#define _mm512_cvtph_ps stand_in::cvtph_ps
#define _mm512_cvtepi32_epi16 stand_in::cvtepi32_epi16
#define _mm512_cvtepi32_epi8 stand_in::cvtepi32_epi8
#define _mm512_permutexvar_ps stand_in::permutexvar_ps
#define _mm512_maskz_loadu_ps stand_in::maskz_loadu_ps
#define _mm512_mask_storeu_ps stand_in::mask_storeu_ps
#define _mm512_add_epi16 stand_in::add_epi16
#define _mm512_abs_epi16 stand_in::abs_epi16
#define _mm512_srli_epi16 stand_in::srli_epi16
#define _mm512_madd_epi16 stand_in::madd_epi16
#define _mm512_maddubs_epi16 stand_in::maddubs_epi16
#define _mm512_test_epi32_mask stand_in::test_epi32_mask
#define _mm512_dpbusd_epi32 stand_in::dpbusd
#define _mm256_dpbusd_avx_epi32 stand_in::dpbusd
#define _tile_release stand_in::tile_release
#define _tile_loadconfig stand_in::tile_loadconfig
#define _tile_loadd stand_in::tile_loadd
#define _tile_stored stand_in::tile_stored
#define _tile_dpbsud stand_in::tile_dpbsud
