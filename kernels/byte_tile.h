// The integer product of one tile: a few rows of inputs times a panel of 8-bit weights. Every quantised operator is
// built on this interface, which each instruction set implements in isa/. All sums are exact, so a row's result does
// not depend on the size of its tile, or on the instructions that computed it.
//
// A panel holds COLUMNS columns of weights. A word is four consecutive weights of one column.
//
//   WEIGHT_ZERO         What the panel stores for a weight of 0. The caller takes WEIGHT_ZERO times the sum of a row's
//                       inputs off that row's products.
//   word_place          Where a word lies in its panel.
//   DEPTH_STEP          The depth of a product, which is its number of inputs, is a multiple of this.
//   Tiles               An object that must exist on the thread while it multiplies.
//   add_products        Adds the products of rows of bytes to the sums. If the build SATURATES, no even input and the
//                       one after it may sum to more than ±128, unless the weights are NIBBLES: 32 values below 16.
//   DEEP_TILE, BLOCK_TILE, ATTENTION_TILE
//                       The largest tiles for long sums, for sums that are scaled block by block, and for attention.
//
// Fine inputs have 16 bits. store_fine writes them, multiply_fine multiplies them, and their panel's words are
// stored as for_fine gives them.
#pragma once

#include "tile.h"

struct TileShape {
  int rows, vectors;

  constexpr int columns() const { return vectors * LANES; }
};

enum class Weights { BYTES, NIBBLES };

#if defined(__aarch64__)
#include "isa/neon_tile.h"
#elif defined(USE_AMX)
#include "isa/amx_tile.h"
#else
#include "isa/x86_tile.h"
#endif

constexpr int BYTE_PEAK = 127, FINE_PEAK = 127 * 256;

// Four weights with the zero point 128, as a panel stores them.
constexpr uint32_t for_bytes(uint32_t word) { return WEIGHT_ZERO ? word : word ^ 0x80808080; }

#if defined(__aarch64__) || defined(USE_VNNI)

// A fine row of `length` inputs has their high bytes, and then their low bytes.
constexpr uint32_t for_fine(uint32_t word) { return for_bytes(word); }

INLINE void store_fine(int8_t* row, Size length, Size at, Ints inputs) {
  const Ints high = (inputs + 128) >> 8;
  store_bytes(row + at, high);
  store_bytes(row + length + at, inputs - (high << 8));
}

template <int COLUMNS, int ROWS, int VECTORS>
INLINE void multiply_fine(Ints (&sums)[ROWS][VECTORS], const int8_t* rows, Size length, const uint32_t* panel,
                          Size depth) {
  EACH_IN_TILE(ROWS, VECTORS) sums[r][v] = Ints{};
  add_products<COLUMNS>(sums, rows, 2 * length, panel, depth);
  EACH_IN_TILE(ROWS, VECTORS) sums[r][v] <<= 8;
  add_products<COLUMNS>(sums, rows + length, 2 * length, panel, depth);
}

#else
#include "isa/x86_shorts.h"
#endif

// Calls work(first, count) for tiles that cover `rows` rows, with each count as a compile-time constant.
template <int MOST, class Work>
INLINE void for_each_tile(Size rows, Work work) {
  Size first = 0;
  for (; first + MOST <= rows; first += MOST) work(first, std::integral_constant<int, MOST>());
  if constexpr (MOST > 8) {  // AMX takes 16 or 32 rows, and leaves the rest to vectors
    const Size done = first;
    for_each_tile<MOST / 2>(rows - done, [&](Size at, auto count) INLINED { work(done + at, count); });
  } else if (first < rows) {
    with_constant<MOST - 1>(rows - first, [&](auto count) INLINED { work(first, count); });
  }
}

// The value that is to be rounded to BYTE_PEAK: the largest size among `count` values, a multiple of LANES.
// With IN_PAIRS it is raised if need be, so that the rounded values keep the limit of add_products.
template <bool IN_PAIRS = false>
INLINE float peak_among(const float* values, Size count) {
  Ints peaks = {};
  for (Size at = 0; at < count; at += LANES) {
    const Floats x = load(values + at);
    peaks = peak_of(peaks, x);
    if constexpr (IN_PAIRS && SATURATES) peaks = peak_of(peaks, x + swap_lanes(x, 1));
  }
  return largest_size(peaks);
}

// The factor that takes `peak` to `level`. It is finite for a peak of 0.
INLINE Floats to_level(float peak, int level) { return splat(level / std::max(peak, 1e-30f)); }
