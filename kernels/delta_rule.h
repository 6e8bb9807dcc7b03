// The gated delta rule for one head. Its state is a matrix S of [key size, value size], and for each token:
//
//   correction = strength * (value - decay * Sᵀ key)
//   S = decay * S + key correctionᵀ
//   result = Sᵀ query
//
// No column of S affects another. So S is stored as strips of a few columns, [strips, key size, columns], and each
// strip stays in the first-level cache while all the tokens pass over it.
#pragma once

#include "loading.h"
#include "tile.h"

struct DeltaRule {
  static constexpr int STRIP_VECTORS = LANES == 4 ? 4 : 2, STRIP = STRIP_VECTORS * LANES;

  Size tokens, key_size, value_size;  // the value size is a multiple of LANES
  const float *queries, *keys;  // [tokens, key size]
  float* values;  // [tokens, value size], which the results replace
  const float *decays, *strengths;  // [tokens]

  void run(float* matrix) const {
    for (Size column = 0; column < value_size; column += STRIP) {
      with_constant<STRIP_VECTORS>((value_size - column) / LANES,
                                   [&](auto vectors) { run_strip<vectors>(matrix + column * key_size, column); });
    }
  }

 private:
  template <int VECTORS>
  ALONE void run_strip(float* strip, Size column) const {
    constexpr int COLUMNS = VECTORS * LANES;
    const Size rows = key_size;
    Floats recalled[VECTORS] = {};  // Sᵀ key
    for (Size row = 0; row < rows; ++row) {
      UNROLL for (int at = 0; at < COLUMNS; at += CACHE_LINE / 4) fetch_ahead(strip + row * COLUMNS + at);
      const Floats key = splat(keys[row]);
      UNROLL for (int v = 0; v < VECTORS; ++v) recalled[v] =
          fma(load(strip + row * COLUMNS + v * LANES), key, recalled[v]);
    }
    for (Size token = 0; token < tokens; ++token) {
      // One pass updates the strip, reads the result, and recalls with the next key as the loop above would.
      const float *query = queries + token * rows, *key = keys + token * rows;
      const float* next_key = token + 1 < tokens ? key + rows : key;
      float* value = values + token * value_size + column;
      const Floats decay = splat(decays[token]);
      Floats correction[VECTORS], result[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; ++v) {
        correction[v] = (load(value + v * LANES) - decay * recalled[v]) * strengths[token];
        result[v] = recalled[v] = Floats{};
      }
      for (Size row = 0; row < rows; ++row) {
        const Floats writing = splat(key[row]), reading = splat(query[row]), recalling = splat(next_key[row]);
        UNROLL for (int v = 0; v < VECTORS; ++v) {
          float* place = strip + row * COLUMNS + v * LANES;
          const Floats updated = fma(writing, correction[v], load(place) * decay);
          store(place, updated);
          result[v] = fma(updated, reading, result[v]);
          recalled[v] = fma(updated, recalling, recalled[v]);
        }
      }
      UNROLL for (int v = 0; v < VECTORS; ++v) store(value + v * LANES, result[v]);
    }
  }
};
