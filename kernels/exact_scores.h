// MaxSim of one query in f32 with a page's vectors in f16.
#pragma once

#include <cmath>
#include <vector>

#include "tile.h"

// `query` is [width][columns]: a vector in each column, and zeros up to a multiple of LANES.
inline float exact_score(const float* query, Size columns, Size width, const Half* page, Size rows) {
  std::vector<float> wide(TILE_ROWS * width);
  std::vector<Floats> best(columns / LANES, splat(-INFINITY));
  for (Size row = 0; row < rows; row += TILE_ROWS, page += TILE_ROWS * width) {
    const Size values = std::min<Size>(TILE_ROWS, rows - row) * width;
    for (Size at = 0; at + LANES <= values; at += LANES) store(&wide[at], load_halves(page + at));
    for (Size at = values - values % LANES; at < values; ++at) wide[at] = from_half(page[at]);
    with_constant<TILE_ROWS>(rows - row, [&](auto count) {
      for (Size column = 0; column < columns; column += TILE_COLUMNS) {
        with_constant<TILE_VECTORS>((columns - column) / LANES, [&](auto vectors) {
          constexpr int ROWS = decltype(count)::value, VECTORS = decltype(vectors)::value;
          Floats sums[ROWS][VECTORS] = {};
          accumulate(
              sums, width, [&](int r, Size at) INLINED { return splat(wide[r * width + at]); },
              [&](Size at, int v) INLINED { return load(query + at * columns + column + v * LANES); },
              [](Floats sum, Floats a, Floats b) INLINED { return fma(a, b, sum); });
          Floats* own = &best[column / LANES];
          EACH_IN_TILE(ROWS, VECTORS) own[v] = larger(sums[r][v], own[v]);
        });
      }
    });
  }
  float score = 0;
  for (Floats each : best) score += total(each);
  return score;
}
