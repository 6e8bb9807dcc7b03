// MaxSim of one query with pages in the 3-bit codes of retrieval/codes.py, which describes their layout.
#pragma once

#include <cmath>
#include <vector>

#include "tile.h"

struct CodedQuery {
  Size count, width;
  const int8_t* bytes;  // [count][width], quantised to ±63
  const float* scales;  // the quantisation scale of each vector
  const float* sum;  // the sum of the query's vectors
};

class CodedScores {
 public:
  explicit CodedScores(const CodedQuery& query)
      : query(query), words(query.width / 4), codes(words * TILE_VECTORS), best(query.count), zeros(query.count) {
    for (Size at = 0; at < query.count * query.width; ++at) zeros[at / query.width] += 3.5f * query.bytes[at];
  }

  float of(const uint8_t* page, Size bytes) {
    const Size rows = (bytes - 4 * query.width) / (BLOCK * (2 + 3 * query.width / 8)) * BLOCK;
    if (rows <= 0) return NAN;
    const uint8_t *steps = page + 4 * query.width, *packed = steps + 2 * rows;
    // Later codes are prefetched a few cache lines at a time between products, because a burst would stall.
    const Size row_bytes = 3 * query.width / 8;
    const Size lines = pieces(TILE_COLUMNS * row_bytes / 64, pieces(query.count, QUERIES));
    std::fill(best.begin(), best.end(), splat(-INFINITY));
    for (Size row = 0; row < rows; row += TILE_COLUMNS) {
      const uint8_t *next = packed + row * row_bytes + AHEAD, *until = next + TILE_COLUMNS * row_bytes;
      with_constant<TILE_VECTORS>((rows - row) / LANES, [&](auto vectors) {
        for (int v = 0; v < vectors; ++v) unpack(packed, row + v * LANES, v);
        for (Size first = 0; first < query.count; first += QUERIES) {
          for (Size line = 0; line < lines && next < until; ++line, next += 64) __builtin_prefetch(next);
          with_constant<QUERIES>(query.count - first, [&](auto count) {
            match<count, vectors>(first, reinterpret_cast<const Half*>(steps) + row);
          });
        }
      });
    }
    Floats of_mean = {};
    for (Size at = 0; at < query.width; at += LANES) of_mean = fma(load(page + 4 * at), load(query.sum + at), of_mean);
    float score = total(of_mean);
    for (Size q = 0; q < query.count; ++q) score += query.scales[q] * largest(best[q]);
    return score;
  }

 private:
  static constexpr int BLOCK = 16, PLANE = 4 * BLOCK, QUERIES = 5, AHEAD = 4096;
  static constexpr Size RUN = 32;  // the products of this many words can be summed in 16 bits

  INLINE void unpack(const uint8_t* packed, Size row, int v) {
    const uint8_t* from = packed + row / BLOCK * (words / 8 * 3 * PLANE) + row % BLOCK * 4;
    constexpr int32_t EACH = 0x01010101;
    for (Size word = 0; word < words; word += 8, from += 3 * PLANE) {
      Ints planes[3], *to = &codes[word * TILE_VECTORS + v];
      UNROLL for (int p = 0; p < 3; ++p) {
        planes[p] = load<Ints>(from + p * PLANE);
        to[2 * p * TILE_VECTORS] = planes[p] & 7 * EACH;
        to[(2 * p + 1) * TILE_VECTORS] = planes[p] >> 3 & 7 * EACH;
      }
      to[6 * TILE_VECTORS] = (planes[0] >> 6 & 3 * EACH) | (planes[2] >> 4 & 4 * EACH);
      to[7 * TILE_VECTORS] = (planes[1] >> 6 & 3 * EACH) | (planes[2] >> 5 & 4 * EACH);
    }
  }

  template <int COUNT, int VECTORS>
  ALONE void match(Size first, const Half* steps) {
    auto add_words = [&, width = query.width](Ints(&sums)[COUNT][VECTORS], Size start, Size count) INLINED {
      const int8_t* bytes = query.bytes + first * width + 4 * start;
      const Ints* unpacked = &codes[start * TILE_VECTORS];
      accumulate(
          sums, count, [&](int r, Size word) INLINED { return splat_word(bytes + r * width, word); },
          [&](Size word, int v) INLINED { return unpacked[word * TILE_VECTORS + v]; },
          [](Ints sum, Ints ours, Ints theirs) INLINED { return dot_small(sum, theirs, ours); });
    };
    Ints sums[COUNT][VECTORS] = {};
    if constexpr (!SATURATES) add_words(sums, 0, words);
    for (Size start = 0; SATURATES && start < words; start += RUN) {
      Ints parts[COUNT][VECTORS] = {};
      add_words(parts, start, std::min(RUN, words - start));
      EACH_IN_TILE(COUNT, VECTORS) sums[r][v] += settle_small(parts[r][v]);
    }
    Floats step[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; ++v) step[v] = load_halves(steps + v * LANES);
    UNROLL for (int r = 0; r < COUNT; ++r) {
      Floats most = best[first + r], zero = splat(zeros[first + r]);
      UNROLL for (int v = 0; v < VECTORS; ++v) most = larger((widen(sums[r][v]) - zero) * step[v], most);
      best[first + r] = most;
    }
  }

  const CodedQuery query;
  const Size words;  // in one vector; a word holds four values
  std::vector<Ints> codes;
  std::vector<Floats> best;
  std::vector<float> zeros;
};
