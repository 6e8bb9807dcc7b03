// A short run of the integer tiles, which runtime/kernel_trials.py times to choose between two builds.
#pragma once

#include "byte_tile.h"
#include "memory.h"

// Multiplies matrices of a vision encoder's width `rounds` times. Returns whether plain C++ gives the same sums.
inline bool try_tiles(Size rounds) {
  constexpr int ROWS = DEEP_TILE.rows, VECTORS = DEEP_TILE.vectors, COLUMNS = DEEP_TILE.columns();
  constexpr Size HEIGHT = 96, DEPTH = 768, WIDTH = 64;
  const auto input = [](Size row, Size at) { return int8_t((row * 37 + at * 11) % 127 - 63); };
  const auto code = [](Size column, Size at) { return uint8_t(column * 53 + at * 29); };  // its zero point is 128
  Scratch<int8_t> inputs(HEIGHT * DEPTH);
  Scratch<uint32_t> panels(WIDTH * DEPTH / 4);
  Scratch<int32_t> results(HEIGHT * WIDTH);
  for (Size at = 0; at < HEIGHT * DEPTH; ++at) inputs[at] = input(at / DEPTH, at % DEPTH);
  for (Size column = 0; column < WIDTH; ++column) {
    for (Size at = 0; at < DEPTH; at += 4) {
      const uint8_t four[] = {code(column, at), code(column, at + 1), code(column, at + 2), code(column, at + 3)};
      const Size panel = column / COLUMNS * COLUMNS * DEPTH / 4;
      panels[panel + word_place(at / 4, column % COLUMNS, COLUMNS)] = for_bytes(load<uint32_t>(four));
    }
  }

  const Tiles tiles;
  for (Size round = 0; round < rounds; ++round) {
    for (Size column = 0; column < WIDTH; column += COLUMNS) {
      for (Size row = 0; row < HEIGHT; row += ROWS) {
        Ints sums[ROWS][VECTORS] = {};
        add_products<COLUMNS>(sums, inputs + row * DEPTH, DEPTH, panels + column * DEPTH / 4, DEPTH);
        EACH_IN_TILE(ROWS, VECTORS) store(results + (row + r) * WIDTH + column + v * LANES, sums[r][v]);
      }
    }
    asm volatile("" ::: "memory");  // or the compiler could do only the last round
  }

  for (Size row = 0; row < HEIGHT; ++row) {
    const Size column = row * 7 % WIDTH;
    int32_t sum = 0;
    for (Size at = 0; at < DEPTH; ++at) sum += input(row, at) * (code(column, at) - 128 + WEIGHT_ZERO);
    if (results[row * WIDTH + column] != sum) return false;
  }
  return true;
}
