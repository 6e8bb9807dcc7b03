// The inner loop of every product: a few rows times a few vectors of columns, summed in registers.
#pragma once

#include <type_traits>

#include "simd.h"

constexpr int TILE_ROWS = REGISTERS == 32 ? 6 : 4;
constexpr int TILE_VECTORS = REGISTERS == 32 ? 4 : 2;
constexpr int TILE_COLUMNS = TILE_VECTORS * LANES;

#define EACH_IN_TILE(ROWS, VECTORS) UNROLL for (int r = 0; r < ROWS; ++r) UNROLL for (int v = 0; v < VECTORS; ++v)

// For each of one or more steps: sums[r][v] = add(sums[r][v], left(r, step), right(step, v)).
template <int ROWS, int VECTORS, class Vector, class Left, class Right, class Add>
INLINE void accumulate(Vector (&sums)[ROWS][VECTORS], Size steps, Left left, Right right, Add add) {
  if (steps <= 0) __builtin_unreachable();
  for (Size step = 0; step < steps; ++step) {
    if constexpr (ROWS < VECTORS) {  // the shorter side stays in registers
      Vector rows[ROWS];
      UNROLL for (int r = 0; r < ROWS; ++r) rows[r] = left(r, step);
      UNROLL for (int v = 0; v < VECTORS; ++v) {
        const Vector column = right(step, v);
        UNROLL for (int r = 0; r < ROWS; ++r) sums[r][v] = add(sums[r][v], rows[r], column);
      }
    } else {
      Vector columns[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; ++v) columns[v] = right(step, v);
      UNROLL for (int r = 0; r < ROWS; ++r) {
        const Vector row = left(r, step);
        UNROLL for (int v = 0; v < VECTORS; ++v) sums[r][v] = add(sums[r][v], row, columns[v]);
      }
    }
  }
}

// Calls work(n), where n is min(count, MOST) as a compile-time constant, so that it can be a template argument.
template <int MOST, class Work>
INLINE void with_constant(Size count, Work work) {
  if (MOST == 1 || count >= MOST) return work(std::integral_constant<int, MOST>());
  if constexpr (MOST > 1) with_constant<MOST - 1>(count, work);
}

// Broadcasts word `index` of a row (four bytes, or two shorts) to every lane.
INLINE Ints splat_word(const void* row, Size index) {
  return splat(load<int32_t>(static_cast<const int32_t*>(row) + index));
}
