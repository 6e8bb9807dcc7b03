// Fine inputs on x86 without VNNI, as 16-bit integers. byte_tile.h describes the interface.
#pragma once

// A word's first two weights go to its even bytes, where a mask widens them. A shift widens the other two.
constexpr uint32_t for_fine(uint32_t word) { return (word & 0xff0000ff) | (word & 0xff00) << 8 | (word >> 8 & 0xff00); }

INLINE void store_fine(int8_t* row, Size, Size at, Ints inputs) { store_shorts(row + 2 * at, inputs); }

template <int COLUMNS, int ROWS, int VECTORS>
INLINE void multiply_fine(Ints (&sums)[ROWS][VECTORS], const int8_t* rows, Size length, const uint32_t* panel,
                          Size depth) {
  if (depth < 4) __builtin_unreachable();
  EACH_IN_TILE(ROWS, VECTORS) sums[r][v] = Ints{};
  _Pragma("GCC unroll 1") for (Size word = 0; word < depth / 4; ++word) {
    UNROLL for (int half = 0; half < 2; ++half) {
      Ints weights[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; ++v) {
        const Ints both = load<Ints>(panel + word * COLUMNS + v * LANES);
        weights[v] = half ? Ints(WIDE(srli_epi16)(Bits(both), 8)) : both & 0x00ff00ff;
      }
      UNROLL for (int r = 0; r < ROWS; ++r) {
        const Ints inputs = splat_word(rows + r * 2 * length, 2 * word + half);
        UNROLL for (int v = 0; v < VECTORS; ++v) sums[r][v] = dot_shorts(sums[r][v], inputs, weights[v]);
      }
    }
  }
}
