// A decoder's quantised matrix product. Weights and inputs both have a scale for each block of a row.
// A row is computed by the same operations whatever the other rows are, so it gives the same bits in any batch.
#pragma once

#include "product.h"
#include "tile.h"

class BlockProduct {
 public:
  static constexpr const char* NAME = "BlockProduct";
  static constexpr ort::Port INPUTS[] = {{ort::FLOAT},       {ort::UINT8},       {ort::FLOAT},      {ort::FLOAT, true},
                                         {ort::FLOAT, true}, {ort::FLOAT, true}, {ort::FLOAT, true}};
  static constexpr ort::Type OUTPUTS[] = {ort::FLOAT};

  // The codes are MatMulNBits': [outputs, blocks, bytes], in blocks of 64 at 8 bits or of 32 at 4.
  explicit BlockProduct(const ort::Node& node) : form(node), bits(node.integer("bits")) {
    ort::Tensor codes = node.constant(CODES), scales = node.constant(SCALES);
    outputs = codes.shape[0], blocks = codes.shape[1];
    require((bits == 4 || bits == 8) && codes.rank == 3 && codes.shape[2] == 4 * words(bits) &&
                blocks * block(bits) >= round_up(form.inputs, form.rotation) && scales.count() == outputs * blocks,
            "the codes have the wrong shape");
    panels = pieces(outputs, COLUMNS);
    packed = weight_memory(panels * panel_words());
    bits == 8 ? pack<8>(codes.as<uint32_t>(), scales.as<uint32_t>())
              : pack<4>(codes.as<uint32_t>(), scales.as<uint32_t>());
    release(codes.data, codes.count());
    release(scales.data, 4 * scales.count());
  }

  void run(const ort::Run& run) const { bits == 8 ? multiply<8>(run) : multiply<4>(run); }

 private:
  static constexpr int ROWS = REGISTERS / 4, VECTORS = 2, COLUMNS = VECTORS * LANES;
  static constexpr Size BAND = 64;  // rows that share one pass over the weights

  static constexpr int block(Size bits) { return 8 * bits; }
  static constexpr int words(Size bits) { return block(bits) * bits / 32; }

  template <int BITS>
  struct Rounded {
    int8_t bytes[block(BITS)];
    int32_t offset;  // cancels the zero point of the weights' codes
    float step;
  };

  ProductForm form;
  Size bits, outputs, blocks, panels;
  std::shared_ptr<uint32_t> packed;  // [panels, blocks, words + 1, COLUMNS]: a block's codes, then its scales

  Size panel_words() const { return blocks * (words(bits) + 1) * COLUMNS; }

  template <int BITS>
  void pack(const uint32_t* codes, const uint32_t* scales) {
    for (Size first = 0; first < outputs; first += COLUMNS) {
      uint32_t* to = packed.get() + first / COLUMNS * panel_words();
      for (Size index = 0; index < blocks; ++index, to += (words(BITS) + 1) * COLUMNS) {
        for (Size column = 0; column < std::min<Size>(COLUMNS, outputs - first); ++column) {
          const Size place = (first + column) * blocks + index;
          const uint32_t* from = codes + place * words(BITS);
          for (int word = 0; word < words(BITS); ++word) {
            to[word * COLUMNS + column] = BITS == 8 ? as_stored(from[word]) : from[word];
          }
          to[words(BITS) * COLUMNS + column] = scales[place];
        }
      }
    }
  }

  template <int BITS>
  void multiply(const ort::Run& run) const {
    ProductRun product(run, form, outputs);
    const Size rows = product.rows;
    Scratch<Rounded<BITS>> inputs(round_up(rows, ROWS) * blocks);  // [tiles, blocks, ROWS]
    product.prepare(blocks * block(BITS), [&](Size row, const float* values) {
      Rounded<BITS>* to = inputs + row / ROWS * ROWS * blocks + row % ROWS;
      for (Size index = 0; index < blocks; ++index) round(product, values + index * block(BITS), to[index * ROWS]);
    });
    run.parallel_for(pieces(rows, BAND) * panels, [&](Size task) {
      const Size first = task / panels * BAND, end = std::min(rows, first + BAND);
      for (Size row = first; row < end; row += ROWS) {
        with_constant<ROWS>(end - row,
                            [&](auto count) { tile<BITS, count>(product, inputs + row * blocks, row, task % panels); });
      }
    });
  }

  template <int BITS>
  static INLINE void round(const ProductRun& product, const float* values, Rounded<BITS>& to) {
    // A word of 4-bit codes has the even inputs in its low halves and the odd ones in its high halves.
    constexpr Ints EVEN_FIRST = (LANE & 8) | (LANE & 3) << 1 | (LANE & 4) >> 2;
    constexpr int BLOCK = block(BITS);
    Ints peaks = {}, sums = {};
    UNROLL for (int at = 0; at < BLOCK; at += LANES) peaks = peak_of(peaks, load(values + at));
    float peak = largest_size(peaks);
    Floats factor = product.to_levels(peak);
    UNROLL for (int at = 0; at < BLOCK; at += LANES) {
      Floats x = load(values + at) * factor;
      Ints levels = nearest(BITS == 4 ? pick(x, EVEN_FIRST) : x);
      store_bytes(to.bytes + at, levels);
      sums += (levels << 24) >> 24;  // NaN converts to INT_MIN, which must not overflow the sum
    }
    to.offset = -total(sums) * (BITS == 8 ? STORED_ZERO : 8);
    to.step = product.step_for(peak);
  }

  template <int BITS, int COUNT>
  ALONE void tile(const ProductRun& product, const Rounded<BITS>* input, Size row, Size panel) const {
    constexpr int WORDS = words(BITS);
    const uint32_t* weights = packed.get() + panel * panel_words();
    Floats sums[COUNT][VECTORS] = {};
    for (Size index = 0; index < blocks; ++index, input += ROWS, weights += COLUMNS) {
      Ints dots[COUNT][VECTORS];
      EACH_IN_TILE(COUNT, VECTORS) dots[r][v] = splat(input[r].offset);
      _Pragma("GCC unroll 4") for (int word = 0; word < WORDS; ++word, weights += COLUMNS) {
        Ints codes[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; ++v) codes[v] = load<Ints>(weights + v * LANES);
        UNROLL for (int at = 0; at < COLUMNS; at += CACHE_LINE / 4) fetch_ahead(weights + at);
        if constexpr (BITS == 8) {
          EACH_IN_TILE(COUNT, VECTORS) dots[r][v] = dot_codes(dots[r][v], codes[v], splat_word(input[r].bytes, word));
        } else {
          UNROLL for (int half = 0; half < 2; ++half) EACH_IN_TILE(COUNT, VECTORS) {
            Ints bytes = splat_word(input[r].bytes, 2 * word + half);
            dots[r][v] = dot_bytes(dots[r][v], codes[v] >> 4 * half & 0x0f0f0f0f, bytes);
          }
        }
      }
      UNROLL for (int at = 0; at < COLUMNS; at += CACHE_LINE / 4) fetch_ahead(weights + at);
      EACH_IN_TILE(COUNT, VECTORS) {
        sums[r][v] = fma(widen(dots[r][v]), load(weights + v * LANES) * input[r].step, sums[r][v]);
      }
    }
    for (int r = 0; r < COUNT; ++r) product.write(row + r, panel * COLUMNS, sums[r], 1);
  }
};
