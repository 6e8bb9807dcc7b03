// A vision encoder's matrix product, in int8, with one scale for each row of the input and one for each output.
#pragma once

#include <vector>

#include "product.h"
#include "tile.h"

class RowProduct {
 public:
  static constexpr const char* NAME = "RowProduct";
  static constexpr ort::Port INPUTS[] = {{ort::FLOAT},       {ort::INT8},        {ort::FLOAT},      {ort::FLOAT, true},
                                         {ort::FLOAT, true}, {ort::FLOAT, true}, {ort::FLOAT, true}};
  static constexpr ort::Type OUTPUTS[] = {ort::FLOAT};

  // The codes are [inputs, outputs], and no two neighbours in a column sum to more than ±128.
  explicit RowProduct(const ort::Node& node) : form(node), length(round_up(form.inputs, form.rotation)) {
    ort::Tensor codes = node.constant(CODES), stored_scales = node.constant(SCALES);
    outputs = stored_scales.count();
    require(codes.rank == 2 && codes.shape[0] == length && codes.shape[1] == outputs, "the codes have the wrong shape");
    panels = pieces(outputs, TILE_COLUMNS);
    scales.assign(stored_scales.as<float>(), stored_scales.as<float>() + outputs);
    scales.resize(panels * TILE_COLUMNS), offsets.resize(panels * TILE_COLUMNS);
    packed = weight_memory(panels * panel_words());
    pack(codes.as<uint8_t>());
    release(codes.data, codes.count());
  }

  void run(const ort::Run& run) const {
    ProductRun product(run, form, outputs);
    const Size rows = product.rows, padded = round_up(rows, TILE_ROWS);
    Scratch<uint8_t> bytes(padded * stride());
    Scratch<float> steps(rows);
    std::fill(bytes + rows * stride(), bytes + padded * stride(), 0);
    product.prepare(length, [&](Size row, const float* values) {
      const Size count = length;
      Ints peaks = {};
      for (Size at = 0; at < count; at += LANES) peaks = peak_of(peaks, load(values + at));
      float peak = largest_size(peaks);
      Floats factor = product.to_levels(peak);
      uint8_t* to = bytes + row * stride();
      for (Size at = 0; at < count; at += LANES) store_bytes(to + at, nearest(load(values + at) * factor) + ZERO);
      steps[row] = product.step_for(peak);
    });
    run.parallel_for(pieces(rows, BAND) * panels, [&](Size task) {
      Size first = task / panels * BAND;
      for (Size row = first; row < std::min(rows, first + BAND); row += TILE_ROWS) {
        tile(product, bytes + row * stride(), steps, row, task % panels);
      }
    });
  }

 private:
  static constexpr int ZERO = 128;  // the zero point of the quantised input
  static constexpr Size BAND = 96;  // rows that stay in the L2 cache during one pass over the weights

  ProductForm form;
  Size length, outputs, panels;
  std::shared_ptr<uint32_t> packed;  // [panels, length / 4, TILE_COLUMNS], with four inputs in a word
  std::vector<float> scales;
  std::vector<int32_t> offsets;  // for each output, this cancels the input's zero point

  Size panel_words() const { return length / 4 * TILE_COLUMNS; }
  Size stride() const { return length + CACHE_LINE; }  // so that a tile's rows fall in different cache sets

  void pack(const uint8_t* codes) {
    const Size width = outputs;
    for (Size word = 0; word < length / 4; ++word) {
      for (Size panel = 0; panel < panels; ++panel) {
        const Size first = panel * TILE_COLUMNS, count = std::min<Size>(TILE_COLUMNS, width - first);
        const uint8_t* __restrict from = codes + 4 * word * width + first;
        uint32_t* __restrict to = packed.get() + panel * panel_words() + word * TILE_COLUMNS;
        for (Size at = 0; at < count; ++at) {
          to[at] = from[at] | from[at + width] << 8 | from[at + 2 * width] << 16 | uint32_t(from[at + 3 * width]) << 24;
        }
        for (Size at = 0; at < TILE_COLUMNS; at += LANES) {
          Ints sums = dot_bytes(Ints{}, splat(0x01010101), load<Ints>(to + at));
          store(&offsets[first + at], load<Ints>(&offsets[first + at]) - ZERO * sums);
        }
      }
    }
  }

  void tile(const ProductRun& product, const uint8_t* bytes, const float* steps, Size row, Size panel) const {
    Floats results[TILE_ROWS][TILE_VECTORS];
    multiply(bytes, panel, results);
    for (Size r = 0; r < std::min<Size>(TILE_ROWS, product.rows - row); ++r) {
      product.write(row + r, panel * TILE_COLUMNS, results[r], steps[row + r]);
    }
  }

  ALONE void multiply(const uint8_t* bytes, Size panel, Floats (*results)[TILE_VECTORS]) const {
    const uint32_t* weights = packed.get() + panel * panel_words();
    const Size column = panel * TILE_COLUMNS, row_stride = stride();
    Ints sums[TILE_ROWS][TILE_VECTORS];
    EACH_IN_TILE(TILE_ROWS, TILE_VECTORS) sums[r][v] = Ints{};
    accumulate(
        sums, length / 4, [&](int r, Size step) { return splat_word(bytes + r * row_stride, step); },
        [&](Size step, int v) { return load<Ints>(weights + step * TILE_COLUMNS + v * LANES); },
        [](Ints sum, Ints input, Ints weight) { return dot_bytes(sum, input, weight); });
    const int32_t* offset = &offsets[column];
    const float* scale = &scales[column];
    EACH_IN_TILE(TILE_ROWS, TILE_VECTORS) {
      results[r][v] = widen(sums[r][v] + load<Ints>(offset + v * LANES)) * load(scale + v * LANES);
    }
  }
};
