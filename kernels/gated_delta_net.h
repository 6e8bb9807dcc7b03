// Gated DeltaNet for packed sequences: its gates, its convolution, the delta rule and the gated norm after it.
//
// The tokens of all sequences lie in one row. Sequence s has those from token_offsets[s] to token_offsets[s + 1], and
// its state is in row state_slots[s] of recurrent_states, from `state_offset` on. The state is updated in place. It
// holds each value head's matrix, and then the convolution's inputs at the last few tokens, [taps - 1, channels].
//
// Every token takes the same steps in the same order. So its result is the same to the bit whether it is decoded
// alone, in a batch or in a prompt, and wherever that prompt is cut.
#pragma once

#include <cmath>
#include <vector>

#include "delta_rule.h"

class GatedDeltaNet {
 public:
  static constexpr const char* NAME = "GatedDeltaNet";
  static constexpr ort::Port INPUTS[] = {{ort::FLOAT}, {ort::FLOAT}, {ort::FLOAT}, {ort::FLOAT}, {ort::FLOAT},
                                         {ort::FLOAT}, {ort::FLOAT}, {ort::FLOAT}, {ort::INT32}, {ort::INT32}};
  static constexpr ort::Type OUTPUTS[] = {ort::FLOAT};

  explicit GatedDeltaNet(const ort::Node& node)
      : key_heads(node.integer("key_heads")),
        value_heads(node.integer("value_heads")),
        key_size(node.integer("key_size")),
        value_size(node.integer("value_size")),
        state_offset(node.integer("state_offset")),
        channels(2 * key_heads * key_size + value_heads * value_size),
        epsilon(node.real("epsilon")) {
    require(key_heads > 0 && value_heads > 0 && value_heads % key_heads == 0, "the heads do not share keys evenly");
    require(key_size > 0 && value_size > 0 && key_size % 16 == 0 && value_size % 16 == 0,
            "a head's size is not a multiple of 16");
    const ort::Tensor stored = node.constant(TAPS);
    taps = stored.shape[2];
    require(stored.rank == 3 && stored.count() == channels * taps && 0 < taps && taps <= MOST_TAPS,
            "the convolution's weights have the wrong shape");
    tap_weights.resize(taps * channels);
    for (Size at = 0; at < stored.count(); ++at) tap_weights[at % taps * channels + at / taps] = stored.as<float>()[at];
  }

  void run(const ort::Run& run) const {
    const Pass pass(run, *this);
    // A task has one key head and the value heads that share it, so no two tasks touch the same part of a state.
    // Where that leaves threads idle, they share out those heads' strips of columns, and finish in a second pass.
    const Size heads = pass.sequences * key_heads, strips = pieces(value_size, DeltaRule::STRIP);
    const Size slices = std::min(strips, pieces(threads, std::max<Size>(heads, 1)));
    const auto column = [&](Size slice) { return std::min(value_size, strips * slice / slices * DeltaRule::STRIP); };
    run.parallel_for(heads * slices, [&](Size task) {
      const Size head = task / slices, slice = task % slices;
      pass.mix(head / key_heads, head % key_heads, column(slice), column(slice + 1));
      if (slices == 1) pass.finish(head / key_heads, head % key_heads);
    });
    if (slices > 1) run.parallel_for(heads, [&](Size head) { pass.finish(head / key_heads, head % key_heads); });
  }

 private:
  enum {
    PROJECTED,  // [1, tokens, queries, keys, values and output gates]
    NORMED,  // [1, tokens, width], the layer's input
    GATE_WEIGHTS,  // [2 * value heads, width]: the rows for the decays, then those for the strengths
    TAPS,  // [channels, 1, taps]
    DECAY_BIAS,  // [value heads]
    DECAY_RATES,  // [value heads], all negative
    GAIN,  // [value size]
    STATES,
    TOKEN_OFFSETS,
    STATE_SLOTS,
  };
  static constexpr Size MOST_TAPS = 16;
  static constexpr Size BLOCK = 32;  // tokens whose queries, keys and values are prepared together
  static constexpr float LENGTH_EPSILON = 1e-6f;
  static constexpr float LEAST_LOG_DECAY = -40;  // a smaller decay counts as 0, which avoids slow subnormal numbers

  Size key_heads, value_heads, key_size, value_size, state_offset, channels, taps;
  float epsilon;
  Size threads = session_threads();
  std::vector<float> tap_weights;  // [taps, channels]

  static INLINE Floats silu(Floats x) { return x / (1.0f + power_of_two(smaller(splat(64.0f), x * -LOG2_E))); }

  static INLINE float dot(const float* a, const float* b, Size count) {
    Floats sums[4] = {};
    Size at = 0;
    for (; at + 4 * LANES <= count; at += 4 * LANES) {
      UNROLL for (int v = 0; v < 4; ++v) sums[v] = fma(load(a + at + v * LANES), load(b + at + v * LANES), sums[v]);
    }
    for (; at < count; at += LANES)
      sums[0] = fma(load_some(a + at, count - at), load_some(b + at, count - at), sums[0]);
    return total((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  // One sequence's tokens in this run, and its state.
  struct Sequence {
    Size first, count;
    float *matrices, *history;
  };

  struct Pass {
    const GatedDeltaNet& op;
    Size sequences, width, value_width, row_length, slot_values;
    const float *projected, *normed, *gate_weights, *decay_bias, *decay_rates, *gain;
    const int32_t *offsets, *slots;
    float *states, *output;

    Pass(const ort::Run& run, const GatedDeltaNet& op)
        : op(op), value_width(op.value_heads * op.value_size), row_length(op.channels + value_width) {
      const ort::Tensor x = run.input(PROJECTED), input = run.input(NORMED), memory = run.input(STATES);
      const ort::Tensor starts = run.input(TOKEN_OFFSETS), rows = run.input(STATE_SLOTS);
      const Size tokens = x.shape[1];
      sequences = rows.count(), width = input.shape[2], slot_values = memory.shape[1];
      projected = x.as<float>(), normed = input.as<float>(), states = memory.as<float>();
      offsets = starts.as<int32_t>(), slots = rows.as<int32_t>();
      require(x.rank == 3 && x.shape[0] == 1 && x.shape[2] == row_length && input.rank == 3 &&
                  input.count() == tokens * width,
              "the inputs do not fit the heads");

      const auto weights = [&](size_t index, Size count) {
        const ort::Tensor tensor = run.input(index);
        require(tensor.rank && tensor.count() == count, "a gate's or a norm's weights have the wrong size");
        return tensor.as<float>();
      };
      gate_weights = weights(GATE_WEIGHTS, 2 * op.value_heads * width), gain = weights(GAIN, op.value_size);
      decay_bias = weights(DECAY_BIAS, op.value_heads), decay_rates = weights(DECAY_RATES, op.value_heads);

      require(starts.count() == sequences + 1 && offsets[0] == 0 && offsets[sequences] == tokens &&
                  std::is_sorted(offsets, offsets + sequences + 1),
              "the sequences do not fit the tokens");
      const Size state_values = value_width * op.key_size + (op.taps - 1) * op.channels;
      require(memory.rank == 2 && op.state_offset >= 0 && op.state_offset + state_values <= slot_values,
              "the recurrent states have the wrong shape");
      for (Size index = 0; index < sequences; ++index) {
        require(0 <= slots[index] && slots[index] < memory.shape[0], "a state's slot does not exist");
        require(!std::count(slots, slots + index, slots[index]), "two sequences have the same state");
      }
      const Size shape[] = {1, tokens, value_width};
      output = run.output<float>(0, shape, 3);
    }

    Sequence sequence_at(Size index) const {
      float* state = states + slots[index] * slot_values + op.state_offset;
      return {offsets[index], offsets[index + 1] - offsets[index], state, state + value_width * op.key_size};
    }

    // Runs the delta rule for some columns of a key head's value heads, and leaves its results in the output.
    void mix(Size index, Size key_head, Size first_column, Size end_column) const {
      const Size key_size = op.key_size, value_size = op.value_size, group = op.value_heads / op.key_heads;
      const Size key_width = op.key_heads * key_size, query_start = key_head * key_size;
      const Size columns = end_column - first_column;
      const Sequence sequence = sequence_at(index);

      Scratch<float> queries(BLOCK * key_size), keys(BLOCK * key_size), values(BLOCK * columns);
      float decays[BLOCK], strengths[BLOCK];
      for (Size start = 0; start < sequence.count; start += BLOCK) {
        const Size count = std::min(BLOCK, sequence.count - start), token = sequence.first + start;
        convolve(sequence, start, count, query_start, key_size, queries);
        convolve(sequence, start, count, key_width + query_start, key_size, keys);
        set_lengths(queries, count, 1 / std::sqrt(float(key_size)));
        set_lengths(keys, count, 1);
        for (Size head = key_head * group; head < (key_head + 1) * group; ++head) {
          const Size column = head * value_size + first_column;
          convolve(sequence, start, count, 2 * key_width + column, columns, values);
          compute_gates(token, count, head, decays, strengths);
          DeltaRule{count, key_size, columns, queries, keys, values, decays, strengths}.run(sequence.matrices +
                                                                                            column * key_size);
          for (Size at = 0; at < count; ++at) {
            std::copy_n(values + at * columns, columns, output + (token + at) * value_width + column);
          }
        }
      }
    }

    // What must wait until all the columns of a key head's value heads have been mixed.
    void finish(Size index, Size key_head) const {
      const Size key_size = op.key_size, group = op.value_heads / op.key_heads, key_width = op.key_heads * key_size;
      const Sequence sequence = sequence_at(index);
      for (Size head = key_head * group; head < (key_head + 1) * group; ++head) normalise(sequence, head);
      keep_history(sequence, key_head * key_size, key_size);
      keep_history(sequence, key_width + key_head * key_size, key_size);
      keep_history(sequence, 2 * key_width + key_head * group * op.value_size, group * op.value_size);
    }

    // The convolution's input at one of the sequence's tokens. Tokens before this run have negative numbers.
    const float* unconvolved(const Sequence& sequence, Size token) const {
      if (token < 0) return sequence.history + (token + op.taps - 1) * op.channels;
      return projected + (sequence.first + token) * row_length;
    }

    // Writes [count, size]: `size` channels from `channel` on, convolved over tokens and passed through SiLU.
    void convolve(const Sequence& sequence, Size start, Size count, Size channel, Size size, float* to) const {
      const float* weights = op.tap_weights.data() + channel;
      const Size taps = op.taps, channels = op.channels;
      for (Size token = start; token < start + count; ++token, to += size) {
        const float* rows[MOST_TAPS];
        for (Size tap = 0; tap < taps; ++tap) rows[tap] = unconvolved(sequence, token - (taps - 1) + tap) + channel;
        for (Size at = 0; at < size; at += LANES) {
          Floats sum = {};
          for (Size tap = 0; tap < taps; ++tap)
            sum = fma(load(rows[tap] + at), load(weights + tap * channels + at), sum);
          store(to + at, silu(sum));
        }
      }
    }

    // The oldest row is written first, so a row of the old history is read before it is replaced.
    void keep_history(const Sequence& sequence, Size channel, Size size) const {
      for (Size row = 0; row < op.taps - 1 && sequence.count; ++row) {
        const float* from = unconvolved(sequence, sequence.count - (op.taps - 1) + row);
        std::copy_n(from + channel, size, sequence.history + row * op.channels + channel);
      }
    }

    // Scales each of `count` queries or keys to the given length.
    void set_lengths(float* heads, Size count, float length) const {
      const Size size = op.key_size;
      for (float* head = heads; head < heads + count * size; head += size) {
        const float scale = length / std::sqrt(dot(head, head, size) + LENGTH_EPSILON);
        for (Size at = 0; at < size; at += LANES) store(head + at, load(head + at) * scale);
      }
    }

    // The gates' products are computed here, because a stock product rounds a lone row differently from a batch.
    void compute_gates(Size first, Size count, Size head, float* decays, float* strengths) const {
      for (Size at = 0; at < count; ++at) {
        const float* x = normed + (first + at) * width;
        const float a = dot(x, gate_weights + head * width, width) + decay_bias[head];
        const float b = dot(x, gate_weights + (op.value_heads + head) * width, width);
        const float softplus = std::max(a, 0.0f) + std::log1p(std::exp(-std::abs(a)));
        const float log_decay = decay_rates[head] * softplus;
        decays[at] = log_decay < LEAST_LOG_DECAY ? 0 : std::exp(log_decay);
        strengths[at] = 1 / (1 + std::exp(-b));
      }
    }

    // An RMS norm of each token's result, times the SiLU of its output gate.
    void normalise(const Sequence& sequence, Size head) const {
      const Size size = op.value_size;
      for (Size token = sequence.first; token < sequence.first + sequence.count; ++token) {
        const float* gates = projected + token * row_length + op.channels + head * size;
        float* results = output + token * value_width + head * size;
        const float scale = 1 / std::sqrt(dot(results, results, size) / size + op.epsilon);
        for (Size at = 0; at < size; at += LANES) {
          store(results + at, load(results + at) * scale * load(gain + at) * silu(load(gates + at)));
        }
      }
    }
  };
};
