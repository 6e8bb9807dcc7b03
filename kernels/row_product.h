// A vision encoder's matrix product, in int8, with one scale for each row of the input and one for each output.
#pragma once

#include "byte_tile.h"
#include "isa/split_pairs.h"
#include "product.h"

class RowProduct {
 public:
  static constexpr const char* NAME = "RowProduct";
  static constexpr ort::Port INPUTS[] = {{ort::FLOAT},       {ort::ANY},         {ort::FLOAT},      {ort::FLOAT, true},
                                         {ort::FLOAT, true}, {ort::FLOAT, true}, {ort::FLOAT, true}};
  static constexpr ort::Type OUTPUTS[] = {ort::FLOAT};

  // The codes are [inputs, outputs]. They are signed bytes, or unsigned ones with the zero point 128.
  explicit RowProduct(const ort::Node& node) : form(node) {
    const ort::Tensor codes = node.constant(CODES), scales = node.constant(SCALES);
    outputs = scales.count(), length = round_up(codes.shape[0], 64), panels = pieces(outputs, COLUMNS);
    require((codes.type == ort::INT8 || codes.type == ort::UINT8) && codes.rank == 2 &&
                codes.shape[0] == round_up(form.inputs, form.rotation) && codes.shape[1] == outputs,
            "the codes have the wrong shape or type");
    packed.describe(matrix_name(node, "rows"), panels * panel_words(),
                    [this, codes, scales](uint32_t* to) { pack(codes, scales.as<float>(), to); });
  }

  void run(const ort::Run& run) const {
    const ProductRun product(run, form, outputs);
    const Size rows = product.rows, padded = round_up(rows, ROWS);
    Inputs inputs{Scratch<int8_t>(padded * stride()), Scratch<RowScale>(rows), SplitPairs(padded, length)};
    std::fill(inputs.bytes + rows * stride(), inputs.bytes + padded * stride(), 0);
    product.prepare(length, [&](Size row, const float* values) {
      int8_t* bytes = inputs.bytes + row * stride();
      inputs.scales[row] = round(product, values, bytes);
      inputs.split.take_from(row, bytes);
    });
    const uint32_t* weights = packed.words();
    run.parallel_for(pieces(rows, BAND) * panels, [&](Size task) {
      const Tiles tiles;
      const Size first = task / panels * BAND, panel = task % panels;
      for (Size row = first; row < std::min(rows, first + BAND); row += ROWS) {
        tile(product, inputs, row, weights + panel * panel_words(), panel * COLUMNS);
      }
    });
  }

 private:
  static constexpr int ROWS = DEEP_TILE.rows, VECTORS = DEEP_TILE.vectors, COLUMNS = DEEP_TILE.columns();
  static constexpr Size BAND = 96;  // rows that stay in the L2 cache during one pass over the weights
  static_assert(BAND % ROWS == 0);

  struct Inputs {
    Scratch<int8_t> bytes;
    Scratch<RowScale> scales;
    SplitPairs split;
  };

  ProductForm form;
  Size length, outputs, panels;
  PackedWeights packed;  // each panel has its codes, and then its scales

  Size panel_words() const { return (length / 4 + 1) * COLUMNS; }
  Size stride() const { return length + CACHE_LINE; }  // so that a tile's rows fall in different cache sets

  void pack(const ort::Tensor& codes, const float* scales, uint32_t* panel) const {
    const Size width = outputs;
    const uint32_t to_unsigned = codes.type == ort::INT8 ? 0x80808080 : 0;
    for (Size first = 0; first < width; first += COLUMNS, panel += panel_words()) {
      const Size count = std::min<Size>(COLUMNS, width - first);
      for (Size word = 0; word < codes.shape[0] / 4; ++word) {
        const uint8_t* __restrict from = codes.as<uint8_t>() + 4 * word * width + first;
        for (Size at = 0; at < count; ++at) {
          const uint32_t four =
              from[at] | from[at + width] << 8 | from[at + 2 * width] << 16 | uint32_t(from[at + 3 * width]) << 24;
          panel[word_place(word, at, COLUMNS)] = for_bytes(four ^ to_unsigned);
        }
      }
      std::memcpy(panel + length / 4 * COLUMNS, scales + first, 4 * count);
    }
  }

  RowScale round(const ProductRun& product, const float* values, int8_t* to) const {
    const float peak = peak_among(values, length);
    const Floats factor = to_level(peak, SplitPairs::PEAK);
    Ints sums = {};
    for (Size at = 0, count = length; at < count; at += LANES) {
      const Ints levels = nearest(load(values + at) * factor);
      store_bytes(to + at, levels);
      sums += levels;
    }
    return {-WEIGHT_ZERO * total(sums), product.step_for(peak, SplitPairs::PEAK)};
  }

  void tile(const ProductRun& product, const Inputs& inputs, Size row, const uint32_t* panel, Size column) const {
    Ints sums[ROWS][VECTORS];
    multiply(inputs, row, panel, sums);
    const uint32_t* scales = panel + length / 4 * COLUMNS;
    for (Size r = 0; r < std::min<Size>(ROWS, product.rows - row); ++r) {
      const RowScale own = inputs.scales[row + r];
      Floats results[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; ++v) results[v] = widen(sums[r][v] + own.offset) * load(scales + v * LANES);
      product.write(row + r, column, results, own.step);
    }
  }

  ALONE void multiply(const Inputs& inputs, Size row, const uint32_t* panel, Ints (*results)[VECTORS]) const {
    Ints sums[ROWS][VECTORS];
    EACH_IN_TILE(ROWS, VECTORS) sums[r][v] = Ints{};
    add_products<COLUMNS>(sums, inputs.bytes + row * stride(), stride(), panel, length);
    inputs.split.add_to<COLUMNS>(sums, row, panel);
    EACH_IN_TILE(ROWS, VECTORS) results[r][v] = sums[r][v];
  }
};
