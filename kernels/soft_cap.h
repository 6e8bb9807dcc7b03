// limit * tanh(x / limit), which keeps a decoder's logits within the limit.
#pragma once

#include "loading.h"

class SoftCap {
 public:
  static constexpr const char* NAME = "SoftCap";
  static constexpr ort::Port INPUTS[] = {{ort::FLOAT}};
  static constexpr ort::Type OUTPUTS[] = {ort::FLOAT};

  explicit SoftCap(const ort::Node& node) : limit(node.real("limit")) { require(limit > 0, "the limit is not positive"); }

  void run(const ort::Run& run) const {
    const ort::Tensor input = run.input(0);
    const float* from = input.as<float>();
    float* to = run.output<float>(0, input.shape, input.rank);
    const Size count = input.count();
    run.parallel_for(pieces(count, TASK), [&](Size task) {
      for (Size at = task * TASK; at < std::min(count, (task + 1) * TASK); at += LANES)
        store_some(to + at, capped(load_some(from + at, count - at)), count - at);
    });
  }

 private:
  static constexpr Size TASK = 1 << 14;  // values

  float limit;

  INLINE Floats capped(Floats x) const {
    const Ints size = Ints(x) & 0x7fffffff, sign = Ints(x) ^ size;
    const Floats decay = power_of_two(Floats(size) * (-2 * LOG2_E / limit));
    return Floats(Ints((1 - decay) / (1 + decay) * limit) ^ sign);
  }
};
