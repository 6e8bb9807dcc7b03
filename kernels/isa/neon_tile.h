// A tile's product on Arm: with the matrix instruction if USE_I8MM, or else with the dot product.
// byte_tile.h describes the interface.
#pragma once

constexpr int WEIGHT_ZERO = 0;
constexpr Size DEPTH_STEP = 16;
constexpr TileShape DEEP_TILE = {6, 4}, BLOCK_TILE = {4, 4}, ATTENTION_TILE = {4, 4};

struct Tiles {
  explicit Tiles(Weights = Weights::BYTES) {}
};

#ifdef USE_I8MM

// The instruction multiplies two rows by two columns, eight deep. So two words of a column lie together.
constexpr Size word_place(Size word, Size column, Size columns) { return (word / 2 * columns + column) * 2 + word % 2; }

// The first 64 bits of both vectors, or the second 64 bits of both.
template <class Vector>
INLINE Vector join_halves(Vector a, Vector b, int half) {
  return Vector(half ? vzip2q_s64(int64x2_t(a), int64x2_t(b)) : vzip1q_s64(int64x2_t(a), int64x2_t(b)));
}

template <int COLUMNS, Weights = Weights::BYTES, int ROWS, int VECTORS>
INLINE void add_products(Ints (&sums)[ROWS][VECTORS], const int8_t* rows, Size stride, const uint32_t* panel,
                         Size depth) {
  constexpr int ROW_PAIRS = (ROWS + 1) / 2, COLUMN_PAIRS = 2 * VECTORS;
  const auto partner = [](int r) { return std::min(2 * r + 1, ROWS - 1); };  // an odd last row pairs with itself
  int32x4_t squares[ROW_PAIRS][COLUMN_PAIRS];
  EACH_IN_TILE(ROW_PAIRS, COLUMN_PAIRS) {
    squares[r][v] = int32x4_t(join_halves(sums[2 * r][v / 2], sums[partner(r)][v / 2], v % 2));
  }
  for (Size at = 0; at < depth; at += 8, panel += 2 * COLUMNS) {
    int8x16_t inputs[ROW_PAIRS];
    UNROLL for (int r = 0; r < ROW_PAIRS; ++r) {
      inputs[r] = vcombine_s8(vld1_s8(rows + 2 * r * stride + at), vld1_s8(rows + partner(r) * stride + at));
    }
    UNROLL for (int v = 0; v < COLUMN_PAIRS; ++v) {
      const auto weights = load<int8x16_t>(panel + 4 * v);
      UNROLL for (int r = 0; r < ROW_PAIRS; ++r) squares[r][v] = vmmlaq_s32(squares[r][v], inputs[r], weights);
    }
  }
  EACH_IN_TILE(ROWS, VECTORS) sums[r][v] = Ints(join_halves(squares[r / 2][2 * v], squares[r / 2][2 * v + 1], r % 2));
}

#else

constexpr Size word_place(Size word, Size column, Size columns) { return word * columns + column; }

// Adds the products of one word of each row.
template <int WORD, int COLUMNS, int ROWS, int VECTORS>
INLINE void add_word(Ints (&sums)[ROWS][VECTORS], const int8x16_t (&inputs)[ROWS], const uint32_t* panel) {
  UNROLL for (int v = 0; v < VECTORS; ++v) {
    const auto weights = load<int8x16_t>(panel + WORD * COLUMNS + v * LANES);
    UNROLL for (int r = 0; r < ROWS; ++r) {
      sums[r][v] = Ints(vdotq_laneq_s32(int32x4_t(sums[r][v]), weights, inputs[r], WORD));
    }
  }
}

template <int COLUMNS, Weights = Weights::BYTES, int ROWS, int VECTORS>
INLINE void add_products(Ints (&sums)[ROWS][VECTORS], const int8_t* rows, Size stride, const uint32_t* panel,
                         Size depth) {
  for (Size at = 0; at < depth; at += 16, panel += 4 * COLUMNS) {
    int8x16_t inputs[ROWS];
    UNROLL for (int r = 0; r < ROWS; ++r) inputs[r] = vld1q_s8(rows + r * stride + at);
    add_word<0, COLUMNS>(sums, inputs, panel);
    add_word<1, COLUMNS>(sums, inputs, panel);
    add_word<2, COLUMNS>(sums, inputs, panel);
    add_word<3, COLUMNS>(sums, inputs, panel);
  }
}

#endif
