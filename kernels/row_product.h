// A vision encoder's matrix product, in int8, with one scale for each row of the input and one for each output.
//
// Beside what product.h fuses, it takes the optional steps of `RowExtras`.
#pragma once

#include "byte_tile.h"
#include "isa/split_pairs.h"
#include "product.h"

// An interval that values are clamped to. NaN stays NaN.
struct Bounds {
  bool given;
  float low = 0, high = 0;

  // The two ends are the inputs `first` and `first` + 1.
  Bounds(const ort::Run& run, size_t first) {
    const ort::Tensor lows = run.input(first), highs = run.input(first + 1);
    given = lows.data || highs.data;
    if (!given) return;
    require(lows.data && highs.data && lows.count() == 1 && highs.count() == 1, "bounds must be two numbers");
    low = *lows.as<float>(), high = *highs.as<float>();
  }

  INLINE Floats clamp(Floats x) const { return smaller(splat(high), larger(splat(low), x)); }
};

// After its norm or activation, the input is multiplied by a second tensor and then clamped. The output is clamped,
// and then has an RMS norm over each group of as many columns as its gain has. The residual is added last.
// graph/row_fusion.py numbers these inputs alike.
struct RowExtras {
  enum { FACTOR = ADDEND + 1, INPUT_MIN, INPUT_MAX, OUTPUT_MIN, OUTPUT_MAX, OUTPUT_GAIN };

  Size inputs, outputs, group;
  Bounds input_bounds, output_bounds;
  const float *factor, *gain, *addend;

  RowExtras(const ort::Run& run, Size rows, Size inputs, Size outputs)
      : inputs(inputs), outputs(outputs), input_bounds(run, INPUT_MIN), output_bounds(run, OUTPUT_MIN) {
    const ort::Tensor factors = run.input(FACTOR), gains = run.input(OUTPUT_GAIN);
    factor = factors.as<float>(), gain = gains.as<float>(), group = gains.count();
    addend = run.input(ADDEND).as<float>();
    require(!factor || factors.count() == rows * inputs, "the factor does not fit the input");
    require(!gain || outputs % group == 0, "the output's gain does not fit the output");
    require(!run.input(BIAS).data || !(gain || output_bounds.given), "a biased output cannot be clamped or normed");
  }

  // The zeros that pad the row stay as they are.
  void adjust_input(Size row, float* values) const {
    if (!factor && !input_bounds.given) return;
    const float* factors = factor ? factor + row * inputs : nullptr;
    const Bounds bounds = input_bounds;
    for_vectors(inputs, [&](auto get, auto put) INLINED {
      const Floats x = factors ? get(values) * get(factors) : get(values);
      put(values, bounds.given ? bounds.clamp(x) : x);
    });
  }

  void norm_output(Size row, float* values, float epsilon) const {
    const float* gains = gain;
    for (Size first = 0; first < outputs; first += group) {
      float* own = values + first;
      const float* addends = addend ? addend + row * outputs + first : nullptr;
      Floats squares = {};
      for_vectors(group, [&](auto get, auto) INLINED { squares = fma(get(own), get(own), squares); });
      const float scale = 1 / std::sqrt(total(squares) / group + epsilon);
      for_vectors(group, [&](auto get, auto put) INLINED {
        put(own, fma(get(own) * scale, get(gains), addends ? get(addends) : Floats{}));
      });
    }
  }

  // Calls work(get, put) for each vector of a row of `count` values. They load and store it, given the row's start.
  template <class Work>
  static INLINE void for_vectors(Size count, Work work) {
    Size at = 0;
    for (; at + LANES <= count; at += LANES) {
      work([&](const float* from) { return load(from + at); }, [&](float* to, Floats x) { store(to + at, x); });
    }
    if (at == count) return;
    work([&](const float* from) { return load_some(from + at, count - at); },
         [&](float* to, Floats x) { store_some(to + at, x, count - at); });
  }
};

class RowProduct {
 public:
  static constexpr const char* NAME = "RowProduct";
  static constexpr ort::Port INPUTS[] = {{ort::FLOAT},       {ort::ANY},         {ort::FLOAT},       {ort::FLOAT, true},
                                         {ort::FLOAT, true}, {ort::FLOAT, true}, {ort::FLOAT, true}, {ort::FLOAT, true},
                                         {ort::FLOAT, true}, {ort::FLOAT, true}, {ort::FLOAT, true}, {ort::FLOAT, true},
                                         {ort::FLOAT, true}};
  static constexpr ort::Type OUTPUTS[] = {ort::FLOAT};

  // The codes are [inputs, outputs]. They are signed bytes, or unsigned ones with the zero point 128.
  explicit RowProduct(const ort::Node& node) : form(node) {
    const ort::Tensor codes = node.constant(CODES), scales = node.constant(SCALES);
    outputs = scales.count(), length = round_up(codes.shape[0], 64), panels = pieces(outputs, COLUMNS);
    require((codes.type == ort::INT8 || codes.type == ort::UINT8) && codes.rank == 2 &&
                codes.shape[0] == round_up(form.inputs, form.rotation) && codes.shape[1] == outputs,
            "the codes have the wrong shape or type");
    if (node.integer("output_norm", 0)) output_epsilon = node.real("output_epsilon");
    packed.describe(matrix_name(node, "rows"), panels * panel_words(),
                    [this, codes, scales](uint32_t* to) { pack(codes, scales.as<float>(), to); });
  }

  void run(const ort::Run& run) const {
    const ProductRun product(run, form, outputs);
    const Size rows = product.rows, padded = round_up(rows, ROWS);
    const RowExtras extras(run, rows, form.inputs, outputs);
    require(bool(extras.gain) == (output_epsilon >= 0), "the output's norm needs its gain");
    Inputs inputs{Scratch<int8_t>(padded * stride()), Scratch<RowScale>(rows), SplitPairs(padded, length)};
    std::fill(inputs.bytes + rows * stride(), inputs.bytes + padded * stride(), 0);
    const auto adjust = [&](Size row, float* values) { extras.adjust_input(row, values); };
    product.prepare(length, adjust, [&](Size row, const float* values) {
      int8_t* bytes = inputs.bytes + row * stride();
      inputs.scales[row] = round(product, values, bytes);
      inputs.split.take_from(row, bytes);
    });
    const uint32_t* weights = packed.words();
    run.parallel_for(pieces(rows, BAND) * panels, [&](Size task) {
      const Tiles tiles;
      const Size first = task / panels * BAND, panel = task % panels;
      for (Size row = first; row < std::min(rows, first + BAND); row += ROWS) {
        tile(product, extras, inputs, row, weights + panel * panel_words(), panel * COLUMNS);
      }
    });
    if (!extras.gain) return;
    run.parallel_for(pieces(rows, BAND), [&](Size band) {
      for (Size row = band * BAND; row < std::min(rows, (band + 1) * BAND); ++row) {
        extras.norm_output(row, product.output(row), output_epsilon);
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
  float output_epsilon = -1;  // negative if the output has no norm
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

  void tile(const ProductRun& product, const RowExtras& extras, const Inputs& inputs, Size row, const uint32_t* panel,
            Size column) const {
    Ints sums[ROWS][VECTORS];
    multiply(inputs, row, panel, sums);
    const uint32_t* scales = panel + length / 4 * COLUMNS;
    for (Size r = 0; r < std::min<Size>(ROWS, product.rows - row); ++r) {
      const RowScale own = inputs.scales[row + r];
      Floats results[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; ++v) results[v] = widen(sums[r][v] + own.offset) * load(scales + v * LANES);
      float step = own.step;
      if (extras.output_bounds.given) {
        UNROLL for (int v = 0; v < VECTORS; ++v) results[v] = extras.output_bounds.clamp(results[v] * step);
        step = 1;
      }
      if (!extras.gain) {
        product.write(row + r, column, results, step);
        continue;
      }
      float* to = product.output(row + r) + column;  // without the residual, which must wait for the norm
      UNROLL for (int v = 0; v < VECTORS; ++v) {
        store_some(to + v * LANES, results[v] * step, outputs - column - v * LANES);
      }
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
