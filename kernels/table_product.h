// Multiplies a few rows by the f16 KV cache blocks that a block table names, without gathering them first.
// Fixed-shape decode steps use it.
//
// With `transposed`, it multiplies queries by keys to give scores. Otherwise it multiplies softmax weights by values.
#pragma once

#include "memory.h"
#include "ort.h"
#include "tile.h"

class TableProduct {
 public:
  static constexpr const char* NAME = "TableProduct";
  static constexpr ort::Port INPUTS[] = {{ort::FLOAT}, {ort::FLOAT16}, {ort::INT32}};
  static constexpr ort::Type OUTPUTS[] = {ort::FLOAT};

  explicit TableProduct(const ort::Node& node) : transposed(node.integer("transposed")) {}

  void run(const ort::Run& run) const {
    const ort::Tensor x = run.input(0), blocks = run.input(1), table = run.input(2);
    const Size sequences = x.shape[0] * x.shape[1], rows = x.shape[2], block = blocks.shape[1], size = blocks.shape[2];
    require(x.rank == 4 && blocks.rank == 3 && sequences && block && size && size % 16 == 0, "the shapes are wrong");
    const Size each = table.count() / sequences, length = each * block, tasks = pieces(each, BLOCKS_A_TASK);
    require(each * sequences == table.count() && x.shape[3] == (transposed ? size : length), "the table does not fit");
    const int32_t* places = table.as<int32_t>();
    require(std::all_of(places, places + table.count(), [&](Size at) { return 0 <= at && at < blocks.shape[0]; }),
            "the table names a block that is not there");
    const Size shape[] = {x.shape[0], x.shape[1], rows, transposed ? length : size}, results = rows * shape[3];
    float* output = run.output<float>(0, shape, 4);

    Scratch<float> parts(transposed ? 1 : sequences * tasks * results);
    run.parallel_for(sequences * tasks, [&](Size task) {
      const Size sequence = task / tasks, first = task % tasks * BLOCKS_A_TASK;
      const float* left = x.as<float>() + sequence * rows * x.shape[3];
      if (!transposed) std::fill_n(parts + task * results, results, 0);
      for (Size at = first; at < std::min(first + BLOCKS_A_TASK, each); ++at) {
        const Half* right = blocks.as<Half>() + places[sequence * each + at] * block * size;
        for (Size row = 0; row < rows; row += TILE_ROWS) {
          with_constant<TILE_ROWS>(rows - row, [&](auto count) {
            const Size start = row * length + at * block;
            transposed
                ? score<count>(left + row * size, right, block, size, output + sequence * results + start, length)
                : mix<count>(left + start, length, right, block, size, parts + task * results + row * size);
          });
        }
      }
    });
    if (transposed) return;
    std::fill_n(output, sequences * results, 0);
    for (Size task = 0; task < sequences * tasks; ++task) {
      for (Size at = 0; at < results; ++at) output[task / tasks * results + at] += parts[task * results + at];
    }
  }

 private:
  static constexpr Size BLOCKS_A_TASK = 4;
  bool transposed;

  static INLINE Floats cached(const Half* from) {
    fetch_ahead(from);
    return load_halves(from);
  }

  template <int ROWS>
  static ALONE void score(const float* queries, const Half* keys, Size block, Size size, float* to, Size stride) {
    for (Size token = 0; token < block; ++token) {
      Floats dots[ROWS] = {};
      for (Size at = 0; at < size; at += LANES) {
        const Floats key = cached(keys + token * size + at);
        UNROLL for (int r = 0; r < ROWS; ++r) dots[r] = fma(load(queries + r * size + at), key, dots[r]);
      }
      UNROLL for (int r = 0; r < ROWS; ++r) to[r * stride + token] = total(dots[r]);
    }
  }

  template <int ROWS>
  static ALONE void mix(const float* weights, Size stride, const Half* values, Size block, Size size, float* sums) {
    for (Size channel = 0; channel < size; channel += TILE_COLUMNS) {
      with_constant<TILE_VECTORS>((size - channel) / LANES, [&](auto vectors) {
        constexpr int VECTORS = vectors;
        Floats mixed[ROWS][VECTORS];
        EACH_IN_TILE(ROWS, VECTORS) mixed[r][v] = load(sums + r * size + channel + v * LANES);
        accumulate(
            mixed, block, [&](int r, Size step) { return splat(weights[r * stride + step]); },
            [&](Size step, int v) { return cached(values + step * size + channel + v * LANES); },
            [](Floats sum, Floats row, Floats column) { return fma(row, column, sum); });
        EACH_IN_TILE(ROWS, VECTORS) store(sums + r * size + channel + v * LANES, mixed[r][v]);
      });
    }
  }
};
