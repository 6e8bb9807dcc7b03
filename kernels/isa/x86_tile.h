// A tile's product on x86 without AMX. byte_tile.h describes the interface.
#pragma once

#include "x86_products.h"

constexpr Size DEPTH_STEP = 4;
constexpr TileShape DEEP_TILE = REGISTERS == 32 ? TileShape{6, 4} : TileShape{SATURATES ? 4 : 6, 2};
constexpr TileShape BLOCK_TILE = REGISTERS == 32 ? TileShape{8, 2} : DEEP_TILE;
constexpr TileShape ATTENTION_TILE = DEEP_TILE;

struct Tiles {
  explicit Tiles(Weights = Weights::BYTES) {}
};

template <int COLUMNS, Weights WEIGHTS = Weights::BYTES, int ROWS, int VECTORS>
INLINE void add_products(Ints (&sums)[ROWS][VECTORS], const int8_t* rows, Size stride, const uint32_t* panel,
                         Size depth) {
  add_vector_products<COLUMNS, WEIGHTS>(sums, rows, stride, panel, depth);
}
