// A tile's product with AMX. Tiles of fewer than 16 rows run in vector registers, on the same panels.
// byte_tile.h describes the interface.
#pragma once

#include "x86_products.h"

constexpr Size DEPTH_STEP = 64;
constexpr TileShape DEEP_TILE = {32, 2}, BLOCK_TILE = {32, 2}, ATTENTION_TILE = {16, 2};

// The inputs that one instruction takes from each row.
constexpr int amx_depth(Weights weights) { return weights == Weights::NIBBLES ? 32 : 64; }

// GCC's intrinsics do not tell the compiler which memory they read, so it must be told to write that first.
INLINE void make_visible(const void* memory) { asm volatile("" ::"r"(memory) : "memory"); }

// Configures the thread's tile registers: 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 weights.
struct Tiles {
  explicit Tiles(Weights weights = Weights::BYTES) {
    struct alignas(64) {
      uint8_t palette = 1, start_row = 0, reserved[14] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } config;
    for (int tile = 0; tile < 8; ++tile) {
      config.row_bytes[tile] = tile == 4 || tile == 5 ? amx_depth(weights) : 64;
      config.rows[tile] = tile >= 6 ? amx_depth(weights) / 4 : 16;
    }
    make_visible(&config);
    _tile_loadconfig(&config);
    make_visible(&config);
  }
  ~Tiles() { _tile_release(); }
};

template <int COLUMNS, Weights WEIGHTS = Weights::BYTES, int ROWS, int VECTORS>
INLINE void add_products(Ints (&sums)[ROWS][VECTORS], const int8_t* rows, Size stride, const uint32_t* panel,
                         Size depth) {
  if constexpr (ROWS < 16) {
    add_vector_products<COLUMNS, WEIGHTS>(sums, rows, stride, panel, depth);
  } else {
    static_assert((ROWS == 16 || ROWS == 32) && VECTORS <= 2);
    constexpr bool TALL = ROWS == 32, BROAD = VECTORS == 2;
    constexpr Size SUMS_STRIDE = sizeof sums[0];
    make_visible(sums), make_visible(rows), make_visible(panel);
    _tile_loadd(0, &sums[0][0], SUMS_STRIDE);
    if constexpr (BROAD) _tile_loadd(1, &sums[0][1], SUMS_STRIDE);
    if constexpr (TALL) _tile_loadd(2, &sums[16][0], SUMS_STRIDE);
    if constexpr (TALL && BROAD) _tile_loadd(3, &sums[16][1], SUMS_STRIDE);
    for (Size at = 0; at < depth; at += amx_depth(WEIGHTS)) {
      const uint32_t* weights = panel + at / 4 * COLUMNS;
      _tile_loadd(4, rows + at, stride);
      _tile_loadd(6, weights, 4 * COLUMNS);
      _tile_dpbsud(0, 4, 6);
      if constexpr (BROAD) {
        _tile_loadd(7, weights + LANES, 4 * COLUMNS);
        _tile_dpbsud(1, 4, 7);
      }
      if constexpr (TALL) {
        _tile_loadd(5, rows + 16 * stride + at, stride);
        _tile_dpbsud(2, 5, 6);
        if constexpr (BROAD) _tile_dpbsud(3, 5, 7);
      }
    }
    _tile_stored(0, &sums[0][0], SUMS_STRIDE);
    if constexpr (BROAD) _tile_stored(1, &sums[0][1], SUMS_STRIDE);
    if constexpr (TALL) _tile_stored(2, &sums[16][0], SUMS_STRIDE);
    if constexpr (TALL && BROAD) _tile_stored(3, &sums[16][1], SUMS_STRIDE);
  }
}
