// A decoder's attention over a contiguous KV cache, with a row for each sequence.
// Export no longer writes this operator. It runs the graphs of stored folders, whose names end in .kernels1.
#pragma once

#include <numeric>

#include "causal_pass.h"

class CachedAttention {
 public:
  static constexpr const char* NAME = "CachedAttention";
  static constexpr ort::Port INPUTS[] = {{ort::FLOAT},       {ort::FLOAT},       {ort::FLOAT},       {ort::FLOAT, true},
                                         {ort::FLOAT, true}, {ort::FLOAT, true}, {ort::FLOAT, true}, {ort::FLOAT16},
                                         {ort::FLOAT16},     {ort::INT32},       {ort::INT32}};
  static constexpr ort::Type OUTPUTS[] = {ort::FLOAT, ort::FLOAT16, ort::FLOAT16};

  explicit CachedAttention(const ort::Node& node) : form(node) {}

  void run(const ort::Run& run) const {
    constexpr Size PAGE = CausalPass::PAGE;
    CausalPass pass(run, form);
    const ort::Tensor keys = run.input(KEYS), values = run.input(VALUES);
    const ort::Tensor fresh = run.input(NEW_LENGTHS), last = run.input(LAST_INDICES);
    const Size batch = pass.query.batch, tokens = pass.query.tokens, width = pass.heads * pass.size;
    const Size capacity = keys.shape[2], cache[] = {batch, form.kv_heads, capacity, pass.size};
    require(fresh.count() == batch && last.count() == batch, "the lengths do not fit the batch");
    require(
        std::equal(cache, cache + 4, keys.shape) && std::equal(cache, cache + 4, values.shape) && capacity % PAGE == 0,
        "the cache has the wrong shape");
    require(run.output<Half>(1, cache, 4) == keys.data && run.output<Half>(2, cache, 4) == values.data,
            "the past and the present must be bound to the same memory");
    std::vector<int32_t> in_order(capacity / PAGE);
    std::iota(in_order.begin(), in_order.end(), 0);
    for (Size row = 0; row < batch; ++row) {
      const Size count = fresh.as<int32_t>()[row], past = last.as<int32_t>()[row] + 1 - count;
      require(0 <= count && count <= tokens && 0 <= past && past + count <= capacity, "a length is out of range");
      std::fill(pass.output + (row * tokens + count) * width, pass.output + (row + 1) * tokens * width, 0);
      for (Size head = 0; head < form.kv_heads; ++head) {
        const Size start = (row * form.kv_heads + head) * capacity * pass.size;
        pass.add({row * tokens, head, past, count, keys.as<Half>() + start, values.as<Half>() + start, in_order.data(),
                  PAGE * pass.size});
      }
    }
    pass.run(run);
  }

 private:
  enum { KEYS = OWN_INPUTS, VALUES, NEW_LENGTHS, LAST_INDICES };

  CausalForm form;
};
