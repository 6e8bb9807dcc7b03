// Lets x86 without VNNI multiply inputs and weights that both use the whole range of a byte.
//
// It adds the products of two neighbouring inputs in 16 bits, which overflow if the inputs sum to more than ±128.
// The odd inputs of such a word are taken out of the row, and multiplied afterwards.
#pragma once

#include "../byte_tile.h"
#include "../memory.h"

#if defined(__aarch64__) || defined(USE_VNNI)

struct SplitPairs {
  static constexpr int PEAK = BYTE_PEAK;

  SplitPairs(Size, Size) {}
  void take_from(Size, int8_t*) const {}
  template <int COLUMNS, class Sums>
  void add_to(Sums&, Size, const uint32_t*) const {}
};

#else

class SplitPairs {
 public:
  static constexpr int PEAK = 112;  // of the inputs; this splits one word in 70, where 127 would split one in 25

  SplitPairs(Size rows, Size length) : rows(rows), length(length), words((length / 4 + 1) * rows), counts(rows) {
    std::fill_n(&counts[0], rows, 0);
    std::fill_n(&words[0], rows, Word{});
  }

  void take_from(Size row, int8_t* inputs) const {
    Size count = 0;
    for (Size at = 0, end = length; at < end; at += 4 * LANES) {
      const Ints sums = pair_products(splat(0x01010101), load<Ints>(inputs + at));
      const Ints too_large = (Ints(WIDE(abs_epi16)(Bits(sums))) + 0x007f007f) & 0x01000100;
      for (unsigned lanes = nonzero_lanes(too_large); lanes; lanes &= lanes - 1) {
        const Size index = at / 4 + __builtin_ctz(lanes);
        const auto word = load<uint32_t>(inputs + 4 * index);
        words[count++ * rows + row] = {int32_t(index), int32_t(word & 0xff00ff00)};
        store(inputs + 4 * index, word & 0x00ff00ff);
      }
    }
    words[count * rows + row] = {};
    counts[row] = count;
  }

  // Adds the products of what was taken from the tile's rows, which start at `first`.
  template <int COLUMNS, int ROWS, int VECTORS>
  INLINE void add_to(Ints (&sums)[ROWS][VECTORS], Size first, const uint32_t* panel) const {
    const Size* count = counts + first;
    Size most = 0;
    UNROLL for (int r = 0; r < ROWS; ++r) most = std::max(most, count[r]);
    for (Size at = 0; at < most; ++at) {
      UNROLL for (int r = 0; r < ROWS; ++r) {
        const Word& word = words[std::min(at, count[r]) * rows + first + r];
        UNROLL for (int v = 0; v < VECTORS; ++v) {
          sums[r][v] = dot_bytes(sums[r][v], load<Ints>(panel + word.index * COLUMNS + v * LANES), splat(word.inputs));
        }
      }
    }
  }

 private:
  struct Word {
    int32_t index, inputs;
  };

  Size rows, length;
  Scratch<Word> words;  // [words taken, rows], so that most of it is never touched. A row's last word is zeros.
  Scratch<Size> counts;
};

#endif
