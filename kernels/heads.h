// What the attention kernels share: reading a head's values, and an online softmax over chunks of keys.
#pragma once

#include <cmath>

#include "loading.h"

enum AttentionInput { QUERY, KEY, VALUE, QUERY_COS, QUERY_SIN, KEY_COS, KEY_SIN, OWN_INPUTS };

constexpr Size CHUNK = 256;  // keys that the softmax takes at a time

struct AttentionForm {
  Size heads, head_size;  // a head size of 0 means the tensor's width divided by the number of heads
  Size starts[3];  // the column at which the query, the key and the value start, as they can share one tensor

  explicit AttentionForm(const ort::Node& node)
      : heads(node.integer("heads")),
        head_size(node.integer("head_size")),
        starts{node.integer("query_start"), node.integer("key_start"), node.integer("value_start")} {
    require(heads > 0 && head_size >= 0, "there are no heads");
  }
};

// The query, the key or the value: [batch, tokens, heads * size], with its rotary angles if it has any.
class Heads {
 public:
  Size batch, tokens, size;

  Heads(const ort::Run& run, const AttentionForm& form, AttentionInput which, Size heads) {
    ort::Tensor x = run.input(which);
    batch = x.shape[0], tokens = x.shape[1], width = x.shape[2];
    size = form.head_size ? form.head_size : width / heads;
    Size start = form.starts[which];
    require(x.rank == 3 && size && start >= 0 && start + heads * size <= width, "the heads do not fit their tensor");
    data = x.as<float>() + start;
    if (which == VALUE) return;
    ort::Tensor cosines = run.input(QUERY_COS + 2 * which), sines = run.input(QUERY_SIN + 2 * which);
    if (!cosines.rank) return;
    require(2 * cosines.count() == batch * tokens * size && sines.count() == cosines.count() && size % 2 == 0,
            "the angles do not fit the heads");
    cos = cosines.as<float>(), sin = sines.as<float>();
  }

  bool matches(const Heads& other) const { return batch == other.batch && size == other.size; }

  const float* unturned(Size row, Size token, Size head) const {
    return data + (row * tokens + token) * width + head * size;
  }

  // Copies one head's `size` values, with any rotary embedding applied. Channel i pairs with channel i + size / 2.
  void read(Size row, Size token, Size head, float* __restrict to) const {
    const float* from = unturned(row, token, head);
    if (!cos) return void(std::copy_n(from, size, to));
    const Size half = size / 2, first = (row * tokens + token) * half;
    for (Size at = 0; at < half; at += LANES) {
      Floats low = load_some(from + at, half - at), high = load_some(from + half + at, half - at);
      Floats c = load_some(cos + first + at, half - at), s = load_some(sin + first + at, half - at);
      store_some(to + at, low * c - high * s, half - at);
      store_some(to + half + at, high * c + low * s, half - at);
    }
  }

 private:
  Size width;
  const float *data, *cos = nullptr, *sin = nullptr;
};

// The running softmax of one query. Each key's weight is 2 ^ (score - peak), and `weight` is their total.
// The caller keeps the weighted sums of the values.
struct Softmax {
  float peak = -INFINITY, weight = 0;

  // Merges in the softmax over further keys. `count` is a multiple of LANES.
  INLINE void join(float* sums, Softmax other, const float* other_sums, Size count) {
    float joint = std::max(peak, other.peak);
    Floats own = power_of_two(splat(peak - joint)), theirs = power_of_two(splat(other.peak - joint));
    for (Size at = 0; at < count; at += LANES)
      store(sums + at, fma(load(sums + at), own, load(other_sums + at) * theirs));
    peak = joint, weight = weight * own[0] + other.weight * theirs[0];
  }

  void finish(const float* sums, float* to, Size count) const {
    for (Size at = 0; at < count; at += LANES) store_some(to + at, load(sums + at) * (1 / weight), count - at);
  }
};

// Masks the scores from `visible` up to `count`, a multiple of LANES, and returns the largest remaining one.
INLINE float mask(float* scores, Size visible, Size count) {
  std::fill(scores + std::min(visible, count), scores + count, -INFINITY);
  Floats peaks = load(scores);
  for (Size at = LANES; at < count; at += LANES) peaks = larger(peaks, load(scores + at));
  return largest(peaks);
}
