// The panels of x86, and their product in vector registers. byte_tile.h describes the interface.
#pragma once

constexpr int WEIGHT_ZERO = 128;  // x86 multiplies an unsigned byte by a signed one

constexpr Size word_place(Size word, Size column, Size columns) { return word * columns + column; }

template <int COLUMNS, Weights WEIGHTS, int ROWS, int VECTORS>
INLINE void add_vector_products(Ints (&sums)[ROWS][VECTORS], const int8_t* rows, Size stride, const uint32_t* panel,
                                Size depth) {
  const auto inputs = [&](int r, Size word) INLINED { return splat_word(rows + r * stride, word); };
  const auto weights = [&](Size word, int v) INLINED { return load<Ints>(panel + word * COLUMNS + v * LANES); };
  if constexpr (SATURATES && WEIGHTS == Weights::NIBBLES) {
    Ints small[ROWS][VECTORS] = {};
    accumulate(small, depth / 4, inputs, weights,
               [](Ints sum, Ints x, Ints w) INLINED { return dot_small(sum, w, x); });
    EACH_IN_TILE(ROWS, VECTORS) sums[r][v] += settle_small(small[r][v]);
  } else {
    accumulate(sums, depth / 4, inputs, weights, [](Ints sum, Ints x, Ints w) INLINED { return dot_bytes(sum, w, x); });
  }
}
