// A decoder's quantised matrix product. Weights and inputs both have a scale for each block of a row.
// A row is computed by the same operations whatever the other rows are, so it gives the same bits in any batch.
#pragma once

#include "byte_tile.h"
#include "product.h"

class BlockProduct {
 public:
  static constexpr const char* NAME = "BlockProduct";
  static constexpr ort::Port INPUTS[] = {{ort::FLOAT},       {ort::UINT8},       {ort::FLOAT},
                                         {ort::FLOAT, true}, {ort::FLOAT, true}, {ort::FLOAT, true},
                                         {ort::FLOAT, true}, {ort::UINT8, true}};
  static constexpr ort::Type OUTPUTS[] = {ort::FLOAT};

  // The codes are MatMulNBits': [outputs, blocks, bytes], in blocks of 64 at 8 bits or of 32 at 4.
  // With 8-bit codes, `input_bits` is the least that the inputs are rounded to: 8 or 16.
  // With `zero_points`, 4-bit codes have one for each block, also as in MatMulNBits: [outputs, pairs of blocks].
  explicit BlockProduct(const ort::Node& node) : form(node) {
    const ort::Tensor codes = node.constant(CODES), scales = node.constant(SCALES);
    const Size bits = node.integer("bits");
    // A build that saturates is as fast with 16 bits as with any exact form of 8.
    kind = bits == 4 ? NIBBLES : SATURATES || node.integer("input_bits", 8) == 16 ? FINE : BYTES;
    outputs = codes.shape[0], blocks = codes.shape[1], panels = pieces(outputs, COLUMNS);
    require((bits == 4 || bits == 8) && codes.rank == 3 && codes.shape[2] == 4 * words(kind) &&
                blocks * depth(kind) >= round_up(form.inputs, form.rotation) && scales.count() == outputs * blocks,
            "the codes have the wrong shape");
    const uint8_t* zeros = nullptr;
    std::string layout = "blocks";
    if (node.integer("zero_points", 0)) {
      const ort::Tensor points = node.constant(ZERO_POINTS);
      require(bits == 4 && points.count() == outputs * pieces(blocks, 2), "the zero points have the wrong shape");
      kind = SHIFTED, zeros = points.as<uint8_t>(), layout += " less " + node.input_name(ZERO_POINTS);
    }
    packed.describe(matrix_name(node, layout), panels * panel_words(), [this, codes, scales, zeros](uint32_t* to) {
      with_kind([&](auto kind) { this->template pack<kind>(codes.as<uint32_t>(), scales.as<uint32_t>(), zeros, to); });
    });
  }

  void run(const ort::Run& run) const {
    with_kind([&](auto kind) { this->template multiply<kind>(run); });
  }

 private:
  enum { ZERO_POINTS = ADDEND + 1 };

  // 4-bit weights; 4-bit weights with zero points; 8-bit weights; 8-bit weights with 16-bit inputs.
  enum Kind { NIBBLES, SHIFTED, BYTES, FINE };

  // A zero point takes the place of its scale's last four bits, so a step reads no more memory for it.
  // Those bits are zeros in a scale that came from f16 or bf16, and under 2e-6 of any other.
  static constexpr int32_t ZERO_BITS = 15;

  static constexpr int VECTORS = BLOCK_TILE.vectors, COLUMNS = BLOCK_TILE.columns();
  static constexpr Size BAND = 96;  // rows that share one pass over the weights
  static constexpr Size FEW_ROWS = 8, MOST_STREAMS = 4;
  static_assert(FEW_ROWS * MOST_STREAMS <= BAND);

  static constexpr bool nibbles(Kind kind) { return kind == NIBBLES || kind == SHIFTED; }
  static constexpr int depth(Kind kind) { return nibbles(kind) ? 32 : 64; }  // the inputs in a block
  static constexpr int words(Kind kind) { return nibbles(kind) ? 4 : 16; }  // of one column's codes in a block
  static constexpr int input_bytes(Kind kind) { return kind == FINE ? 128 : depth(kind); }  // of one row in a block
  static constexpr Weights weights_of(Kind kind) { return nibbles(kind) ? Weights::NIBBLES : Weights::BYTES; }

  ProductForm form;
  Kind kind;
  Size outputs, blocks, panels, threads = session_threads();
  PackedWeights packed;  // [panels, blocks, words + 1, COLUMNS]: a block's codes, then its scales

  Size panel_words() const { return blocks * (words(kind) + 1) * COLUMNS; }

  template <class Work>
  void with_kind(Work work) const {
    if (kind == NIBBLES) work(std::integral_constant<Kind, NIBBLES>());
    if (kind == SHIFTED) work(std::integral_constant<Kind, SHIFTED>());
    if (kind == FINE) work(std::integral_constant<Kind, FINE>());
    if constexpr (!SATURATES) {
      if (kind == BYTES) work(std::integral_constant<Kind, BYTES>());
    }
  }

  // Spreads four 4-bit codes over the low halves of four bytes.
  static uint32_t spread(uint32_t codes) {
    codes = (codes & 0xff) | (codes & 0xff00) << 8;
    return (codes | codes << 4) & 0x0f0f0f0f;
  }

  // At 4 bits, the low halves of the bytes hold a block's first 16 codes, and the high halves hold the rest.
  template <Kind KIND>
  static uint32_t packed_word(const uint32_t* codes, int word) {
    if (!nibbles(KIND)) return KIND == FINE ? for_fine(codes[word]) : for_bytes(codes[word]);
    return spread(codes[word / 2] >> word % 2 * 16) | spread(codes[2 + word / 2] >> word % 2 * 16) << 4;
  }

  template <Kind KIND>
  void pack(const uint32_t* codes, const uint32_t* scales, const uint8_t* zeros, uint32_t* to) const {
    constexpr int WORDS = words(KIND);
    for (Size first = 0; first < outputs; first += COLUMNS) {
      for (Size block = 0; block < blocks; ++block, to += (WORDS + 1) * COLUMNS) {
        for (Size column = 0; column < std::min<Size>(COLUMNS, outputs - first); ++column) {
          const Size place = (first + column) * blocks + block;
          for (int word = 0; word < WORDS; ++word) {
            to[word_place(word, column, COLUMNS)] = packed_word<KIND>(codes + place * WORDS, word);
          }
          uint32_t scale = scales[place];
          if constexpr (KIND == SHIFTED) {
            const uint8_t pair = zeros[(first + column) * pieces(blocks, 2) + block / 2];
            scale = (scale & ~ZERO_BITS) | (pair >> block % 2 * 4 & ZERO_BITS);
          }
          to[WORDS * COLUMNS + column] = scale;
        }
      }
    }
  }

  template <Kind KIND>
  void multiply(const ort::Run& run) const {
    const ProductRun product(run, form, outputs);
    const Size rows = product.rows, bands = pieces(rows, BAND);
    const auto rows_from = [&](Size first) { return std::min(BAND, rows - first); };
    // Each band is [blocks, its rows].
    Scratch<int8_t> inputs(rows * blocks * input_bytes(KIND));
    Scratch<RowScale> scales(rows * blocks);
    product.prepare(blocks * depth(KIND), [&](Size row, const float* values) {
      const Size first = row / BAND * BAND;
      for (Size block = 0; block < blocks; ++block) {
        const Size place = first * blocks + block * rows_from(first) + row - first;
        scales[place] = round<KIND>(product, values + block * depth(KIND), inputs + place * input_bytes(KIND));
      }
    });
    const uint32_t* weights = packed.words();
    // With few rows, memory is the limit. A core reads it faster from several places at once, so a task then takes
    // several panels that lie far apart, and the next task goes on where each of them ends.
    const Size streams = rows <= FEW_ROWS ? std::clamp<Size>(panels / (2 * threads), 1, MOST_STREAMS) : 1;
    const Size apart = pieces(panels, streams);
    run.parallel_for(bands * apart, [&](Size task) {
      const Size first = task / apart * BAND, count = rows_from(first), panel = task % apart;
      const Size own = pieces(panels - panel, apart);
      Floats sums[BAND][VECTORS];  // [own panels, count]
      const auto sum = [&] {
        band<KIND>(sums, count, inputs + first * blocks * input_bytes(KIND), scales + first * blocks,
                   weights + panel * panel_words(), own, apart * panel_words());
      };
      if (count < 16) {  // too few for the tile registers, which take time to set up
        sum();
      } else {
        const Tiles tiles(weights_of(KIND));
        sum();
      }
      for (Size at = 0; at < own; ++at) {
        for (Size r = 0; r < count; ++r)
          product.write(first + r, (panel + at * apart) * COLUMNS, sums[at * count + r], 1);
      }
    });
  }

  template <Kind KIND>
  static INLINE RowScale round(const ProductRun& product, const float* values, int8_t* to) {
    constexpr int DEPTH = depth(KIND), PEAK = KIND == FINE ? FINE_PEAK : BYTE_PEAK;
    const float peak = peak_among(values, DEPTH);
    const Floats factor = to_level(peak, PEAK);
    Ints sums = {};
    UNROLL for (int at = 0; at < DEPTH; at += LANES) {
      const Ints levels = nearest(load(values + at) * factor);
      KIND == FINE ? store_fine(to, DEPTH, at, levels) : store_bytes(to + at, levels);
      sums += levels;
    }
    const int zero = KIND == SHIFTED ? 1 : KIND == NIBBLES ? 8 : WEIGHT_ZERO;  // SHIFTED multiplies by its own later
    return {-total(sums) * zero, product.step_for(peak, PEAK)};
  }

  // The products of `rows` rows with `count` panels, `apart` words apart. Each block is read from memory once.
  template <Kind KIND>
  ALONE void band(Floats (*sums)[VECTORS], Size rows, const int8_t* inputs, const RowScale* scales,
                  const uint32_t* first_panel, Size count, Size apart) const {
    constexpr int CODE_WORDS = words(KIND) * COLUMNS, STRIDE = input_bytes(KIND);
    constexpr Size LINE_WORDS = CACHE_LINE / 4, LINES = (CODE_WORDS + COLUMNS) / LINE_WORDS;
    const Size ahead = count == 1 ? AHEAD : AHEAD / 2, share = pieces(LINES, count);
    std::fill_n(sums[0], count * rows * VECTORS, Floats{});
    for (Size block = 0; block < blocks; ++block, inputs += rows * STRIDE, scales += rows) {
      const uint32_t* blocks_start = first_panel + block * (CODE_WORDS + COLUMNS);
      for (Size panel = 0; panel < count; ++panel) {
        const uint32_t* weights = blocks_start + panel * apart;
        // Each panel's turn prefetches a share of the cache lines of all the panels, which keeps all streams busy.
        for (Size line = panel * share; line < std::min(LINES, (panel + 1) * share); ++line) {
          for (Size each = 0; each < count; ++each) fetch_ahead(blocks_start + each * apart + line * LINE_WORDS, ahead);
        }
        alignas(CACHE_LINE) uint32_t unpacked[2 * CODE_WORDS];
        if constexpr (nibbles(KIND)) {
          UNROLL for (int at = 0; at < CODE_WORDS; at += LANES) {
            store(unpacked + at, load<Ints>(weights + at) & 0x0f0f0f0f);
            store(unpacked + CODE_WORDS + at, load<Ints>(weights + at) >> 4 & 0x0f0f0f0f);
          }
        }
        const uint32_t* codes = nibbles(KIND) ? unpacked : weights;
        for_each_tile<BLOCK_TILE.rows>(rows, [&](Size row, auto size) INLINED {
          tile<KIND, size>(sums + panel * rows + row, inputs + row * STRIDE, scales + row, codes, weights + CODE_WORDS);
        });
      }
    }
  }

  template <Kind KIND, int ROWS>
  static INLINE void tile(Floats (*sums)[VECTORS], const int8_t* inputs, const RowScale* scales, const uint32_t* codes,
                          const uint32_t* weight_scales) {
    Ints dots[ROWS][VECTORS];
    if constexpr (KIND == FINE) {
      multiply_fine<COLUMNS>(dots, inputs, depth(KIND), codes, depth(KIND));
      EACH_IN_TILE(ROWS, VECTORS) dots[r][v] += scales[r].offset;
    } else {
      EACH_IN_TILE(ROWS, VECTORS) dots[r][v] = KIND == SHIFTED ? Ints{} : splat(scales[r].offset);
      add_products<COLUMNS, weights_of(KIND)>(dots, inputs, depth(KIND), codes, depth(KIND));
    }
    EACH_IN_TILE(ROWS, VECTORS) {
      Floats dot = widen(dots[r][v]), scale = load(weight_scales + v * LANES);
      if constexpr (KIND == SHIFTED) {  // all these integers are small enough to be exact as floats
        dot = fma(widen(Ints(scale) & ZERO_BITS), widen(splat(scales[r].offset)), dot);
        scale = Floats(Ints(scale) & ~ZERO_BITS);
      }
      sums[r][v] = fma(dot, scale * scales[r].step, sums[r][v]);
    }
  }
};
