// What RowProduct and BlockProduct fuse around the matrix product: before it, a norm or an activation and the
// Hadamard rotation; after it, the bias and the residual.
#pragma once

#include <cmath>

#include "loading.h"

enum ProductInput { X, CODES, SCALES, BIAS, GAIN, SHIFT, ADDEND };

// What is applied to the input. graph/fusion.py writes these numbers in the `before` attribute.
enum class Before { NOTHING, RMS_NORM, LAYER_NORM, ACTIVATION, GATED_ACTIVATION };

// How a row of inputs, or a block of one, was rounded.
struct RowScale {
  int32_t offset;  // cancels the zero point of the weights' codes
  float step;
};

inline std::string matrix_name(const ort::Node& node, const std::string& layout) {
  return layout + "\n" + node.input_name(CODES) + "\n" + node.input_name(SCALES);
}

struct ProductForm {
  Size inputs, rotation;  // a rotation of 1 changes nothing
  Before before;
  float unrotate;  // one over the square root of the rotation's size
  float epsilon = 0;
  float linear = 0, cubic = 0;  // the activation is x * sigmoid(linear * x + cubic * x³)

  explicit ProductForm(const ort::Node& node)
      : inputs(node.integer("inputs")), rotation(node.integer("rotation")), before(Before(node.integer("before"))) {
    require(rotation == 1 || rotation == 16 || rotation == 32 || rotation == 64,
            "the rotation is not 1, 16, 32 or 64 wide");
    unrotate = 1 / std::sqrt(float(rotation));
    if (normed()) epsilon = node.real("epsilon");
    if (activated()) linear = node.real("linear"), cubic = node.real("cubic");
  }

  bool normed() const { return before == Before::RMS_NORM || before == Before::LAYER_NORM; }
  bool activated() const { return before == Before::ACTIVATION || before == Before::GATED_ACTIVATION; }
  Size row_length() const { return before == Before::GATED_ACTIVATION ? 2 * inputs : inputs; }
};

class ProductRun {
 public:
  Size rows;

  ProductRun(const ort::Run& run, const ProductForm& form, Size outputs) : run(run), form(form), outputs(outputs) {
    ort::Tensor input = run.input(X);
    require(input.rank && input.shape[input.rank - 1] == form.row_length(), "the input does not fit the weights");
    rows = input.count() / form.row_length();
    x = input.as<float>();
    bias = optional(BIAS, outputs), addend = optional(ADDEND, rows * outputs);
    gain = optional(GAIN, form.inputs), shift = optional(SHIFT, form.inputs);
    require(form.normed() == bool(gain), "a norm needs its gain");
    input.shape[input.rank - 1] = outputs;
    y = run.output<float>(0, input.shape, input.rank);
  }

  // Calls round(row, values) for each row, after normalising or activating it, rotating it and padding it with zeros
  // to `length`. The values are too large by the square root of the rotation's size, which `step_for` corrects.
  template <class Round>
  void prepare(Size length, Round round) const {
    prepare(length, [](Size, float*) {}, round);
  }

  // The same, but adjust(row, values) can change a row just before its rotation.
  template <class Adjust, class Round>
  void prepare(Size length, Adjust adjust, Round round) const {
    Size together = pieces(2048, length);  // a smaller task would cost more to hand over than to do
    run.parallel_for(pieces(rows, together), [&](Size task) {
      Scratch<float> values(length);
      for (Size row = task * together; row < std::min(rows, (task + 1) * together); ++row) {
        read(x + row * form.row_length(), values, length);
        adjust(row, values);
        rotate(values, round_up(form.inputs, form.rotation));
        round(row, values);
      }
    });
  }

  float* output(Size row) const { return y + row * outputs; }

  // The size of one step, if `peak` was rounded to `level`.
  float step_for(float peak, int level) const { return peak * (form.unrotate / level); }

  template <int VECTORS>
  INLINE void write(Size row, Size column, const Floats (&sums)[VECTORS], float step) const {
    const Size count = outputs - column, place = row * outputs + column;
    const float *biases = bias ? bias + column : nullptr, *addends = addend ? addend + place : nullptr;
    float* to = y + place;
    UNROLL for (int v = 0; v < VECTORS; ++v) {
      const Size at = v * LANES;
      Floats x = sums[v] * step;
      if (count >= VECTORS * LANES) {
        if (biases) x += load(biases + at);
        store(to + at, addends ? x + load(addends + at) : x);
      } else {
        if (biases) x += load_some(biases + at, count - at);
        store_some(to + at, addends ? x + load_some(addends + at, count - at) : x, count - at);
      }
    }
  }

 private:
  const ort::Run& run;
  const ProductForm& form;
  Size outputs;
  const float *x, *bias, *gain, *shift, *addend;
  float* y;

  const float* optional(ProductInput index, Size count) const {
    ort::Tensor tensor = run.input(index);
    require(!tensor.data || tensor.count() == count, "a bias, a gain or a residual has the wrong size");
    return tensor.as<float>();
  }

  void read(const float* row, float* to, Size length) const {
    const Size count = form.inputs, whole = count / LANES * LANES;
    // Calls work(at, part) for each vector. part(from) loads it, with zeros past the row's end.
    auto each = [&](auto work) INLINED {
      for (Size at = 0; at < whole; at += LANES) work(at, [&](const float* from) { return load(from + at); });
      if (whole < count) work(whole, [&](const float* from) { return load_some(from + whole, count - whole); });
    };
    std::fill(to + whole, to + length, 0);
    if (form.normed()) {
      Floats sums = {}, squares = {};
      if (form.before == Before::LAYER_NORM) each([&](Size, auto part) { sums += part(row); });
      Floats mean = splat(total(sums) / count);
      each([&](Size at, auto part) {
        Floats centred = LANE < int32_t(count - at) ? part(row) - mean : Floats{};
        squares = fma(centred, centred, squares);
      });
      float scale = 1 / std::sqrt(total(squares) / count + form.epsilon);
      each([&](Size at, auto part) {
        store(to + at, fma((part(row) - mean) * scale, part(gain), shift ? part(shift) : Floats{}));
      });
    } else if (form.activated()) {
      const Floats linear = splat(-LOG2_E * form.linear), cubic = splat(-LOG2_E * form.cubic);
      const bool gated = form.before == Before::GATED_ACTIVATION;
      each([&](Size at, auto part) {
        Floats value = part(row), exponent = value * fma(value * value, cubic, linear);
        value /= 1.0f + power_of_two(smaller(splat(64.0f), exponent));
        store(to + at, gated ? value * part(row + count) : value);
      });
    } else {
      each([&](Size at, auto part) { store(to + at, part(row)); });
    }
  }

  void rotate(float* values, Size count) const {
    if (form.rotation == 16) hadamard<16>(values, count);
    if (form.rotation == 32) hadamard<32>(values, count);
    if (form.rotation == 64) hadamard<64>(values, count);
  }

  // The fast form of the Hadamard transform in graph/quantize.py: sums and differences at each power of two.
  template <int SIZE>
  static void hadamard(float* values, Size count) {
    constexpr int VECTORS = SIZE / LANES;
    for (float* group = values; group < values + count; group += SIZE) {
      Floats x[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; ++v) {
        x[v] = load(group + v * LANES);
        UNROLL for (int step = 1; step < LANES; step *= 2) {
          x[v] = fma(x[v], (LANE & step) != 0 ? splat(-1.0f) : splat(1.0f), swap_lanes(x[v], step));
        }
      }
      UNROLL for (int step = 1; step < VECTORS; step *= 2) {
        UNROLL for (int v = 0; v < VECTORS; ++v) {
          if (v & step) continue;
          Floats low = x[v], high = x[v + step];
          x[v] = low + high, x[v + step] = low - high;
        }
      }
      UNROLL for (int v = 0; v < VECTORS; ++v) store(group + v * LANES, x[v]);
    }
  }
};
