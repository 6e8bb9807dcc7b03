// A vision encoder's attention, in int16. It is twice as fast as f32, and far more accurate than the int8 products.
//
// Each vector is scaled by its L2 norm and not by its largest value. A dot product is at most the product of the
// norms, so no sum can overflow 32 bits, whatever the values.
#pragma once

#include "heads.h"
#include "tile.h"

class Attention {
 public:
  static constexpr const char* NAME = "Attention";
  static constexpr ort::Port INPUTS[] = {{ort::FLOAT},       {ort::FLOAT},       {ort::FLOAT},
                                         {ort::FLOAT, true}, {ort::FLOAT, true}, {ort::FLOAT, true},
                                         {ort::FLOAT, true}, {ort::INT32, true}};
  static constexpr ort::Type OUTPUTS[] = {ort::FLOAT};

  explicit Attention(const ort::Node& node) : form(node) {}

  void run(const ort::Run& run) const {
    Pass pass(run, form);
    const Size heads = pass.query.batch * form.heads, bands = pieces(pass.query.tokens, BAND);
    run.parallel_for(heads * pass.chunks, [&](Size task) { pass.pack(task % heads, task / heads); });
    run.parallel_for(heads * bands, [&](Size task) { pass.attend(task / bands, task % bands * BAND); });
  }

 private:
  static constexpr size_t KEY_COUNTS = OWN_INPUTS;  // for each row of the batch, how many of its keys are real
  static constexpr Size BAND = 96;  // queries that share one pass over the keys
  static constexpr float KEY_NORM = 32000;  // the L2 norm of a quantised key or query
  static constexpr float WEIGHT_BITS = 14;  // softmax weights go up to 2^14, so a chunk's have a norm of at most 2^18
  static constexpr float VALUE_NORM = 8000;  // the L2 norm of one quantised channel of the values, over a chunk

  AttentionForm form;

  struct Pass {
    Heads query, key, value;
    Size heads, size, padded, pairs, chunks, capacity;
    const int32_t* key_counts;
    Scratch<int32_t> packed;  // for each head and chunk, a `Chunk`
    float* output;

    struct Chunk {
      int32_t* keys;  // [capacity / TILE_COLUMNS, pairs of channels, TILE_COLUMNS]
      int32_t* values;  // [pairs of keys, padded]
      float *key_steps, *value_steps;
      Size count;
    };

    Pass(const ort::Run& run, const AttentionForm& form)
        : query(run, form, QUERY, form.heads),
          key(run, form, KEY, form.heads),
          value(run, form, VALUE, form.heads),
          heads(form.heads),
          size(query.size),
          padded(round_up(size, LANES)),
          pairs(pieces(size, 2)),
          chunks(pieces(key.tokens, CHUNK)),
          capacity(std::min(CHUNK, round_up(key.tokens, TILE_COLUMNS))),
          packed(query.batch * heads * chunks * chunk_words()) {
      require(query.matches(key) && key.matches(value) && key.tokens == value.tokens,
              "the keys do not fit the queries");
      ort::Tensor counts = run.input(KEY_COUNTS);
      require(!counts.rank || counts.count() == query.batch, "each row needs one count of keys");
      key_counts = counts.as<int32_t>();
      Size shape[] = {query.batch, query.tokens, heads * size};
      output = run.output<float>(0, shape, 3);
    }

    Size chunk_words() const { return capacity * (pairs + padded / 2 + 1) + padded; }

    // `head` is numbered across the whole batch: row * heads + the head within that row.
    Chunk chunk(Size head, Size index) const {
      int32_t *keys = packed + (head * chunks + index) * chunk_words(), *values = keys + capacity * pairs;
      float* steps = reinterpret_cast<float*>(values + capacity / 2 * padded);
      Size real = key_counts ? std::min<Size>(key_counts[head / heads], key.tokens) : key.tokens;
      return {keys, values, steps, steps + capacity, std::clamp<Size>(real - index * CHUNK, 0, CHUNK)};
    }

    // Quantises a query or a key to int16, and returns its scale. The padding of `buffer` must be zeros.
    float round(const Heads& from, Size head, Size token, float* buffer, void* to) const {
      from.read(head / heads, token, head % heads, buffer);
      Floats squares = {};
      for (Size at = 0; at < padded; at += LANES) squares = fma(load(buffer + at), load(buffer + at), squares);
      float step = std::sqrt(total(squares) + 1e-36f) / KEY_NORM;
      for (Size at = 0; at < padded; at += LANES) {
        store_shorts(static_cast<int16_t*>(to) + at, nearest(load(buffer + at) * (1 / step)));
      }
      return step;
    }

    void pack(Size head, Size index) const {
      const Chunk to = chunk(head, index);
      Scratch<float> buffer(padded);
      Scratch<int32_t> rounded(padded / 2);
      std::fill_n(&buffer[0], padded, 0);
      if (to.count < capacity) std::memset(to.keys, 0, 4 * chunk_words());
      for (Size at = 0; at < to.count; ++at) {
        to.key_steps[at] = round(key, head, index * CHUNK + at, buffer, rounded);
        int32_t* column = to.keys + at / TILE_COLUMNS * pairs * TILE_COLUMNS + at % TILE_COLUMNS;
        for (Size pair = 0; pair < pairs; ++pair) column[pair * TILE_COLUMNS] = rounded[pair];
      }

      auto values = [&](Size at, Size channel) {
        if (at >= to.count) return Floats{};
        return load_some(value.unturned(head / heads, index * CHUNK + at, head % heads) + channel, size - channel);
      };
      std::fill_n(to.value_steps, padded, 1e-36f);
      for (Size at = 0; at < to.count; ++at) {
        for (Size channel = 0; channel < padded; channel += LANES) {
          Floats x = values(at, channel);
          store(to.value_steps + channel, fma(x, x, load(to.value_steps + channel)));
        }
      }
      for (Size channel = 0; channel < padded; ++channel) {
        to.value_steps[channel] = std::sqrt(to.value_steps[channel]) / VALUE_NORM;
        buffer[channel] = 1 / to.value_steps[channel];
      }
      for (Size at = 0; at < to.count; at += 2) {
        for (Size channel = 0; channel < padded; channel += LANES) {
          Floats factor = load(buffer + channel);
          Ints even = nearest(values(at, channel) * factor), odd = nearest(values(at + 1, channel) * factor);
          store(to.values + at / 2 * padded + channel, (even & 0xffff) | odd << 16);
        }
      }
    }

    void attend(Size head, Size first) const {
      const Size count = std::min(BAND, query.tokens - first);
      Scratch<float> buffer(padded), sums(BAND * padded), chunk_sums(TILE_ROWS * padded);
      Scratch<int16_t> queries(BAND * padded);
      float scales[BAND];
      Softmax softmax[BAND];
      std::fill_n(&buffer[0], padded, 0), std::fill_n(&sums[0], BAND * padded, 0);
      for (Size row = 0; row < round_up(count, TILE_ROWS); ++row) {  // copies of the last query pad the tile
        float step = round(query, head, first + std::min(row, count - 1), buffer, queries + row * padded);
        scales[row] = step * LOG2_E / std::sqrt(float(size));
      }

      alignas(CACHE_LINE) float scores[TILE_ROWS][CHUNK];
      alignas(CACHE_LINE) int16_t weights[TILE_ROWS][CHUNK];
      for (Size index = 0; index < chunks; ++index) {
        const Chunk keys = chunk(head, index);
        for (Size row = 0; row < count && keys.count; row += TILE_ROWS) {
          Softmax parts[TILE_ROWS];
          score(queries + row * padded, keys, scores);
          for (int r = 0; r < TILE_ROWS; ++r) parts[r] = weigh(scores[r], keys.count, scales[row + r], weights[r]);
          for (Size channel = 0; channel < padded; channel += TILE_COLUMNS) {
            with_constant<TILE_VECTORS>((padded - channel) / LANES,
                                        [&](auto vectors) { mix<vectors>(weights, keys, channel, chunk_sums); });
          }
          for (int r = 0; r < TILE_ROWS; ++r) {
            softmax[row + r].join(sums + (row + r) * padded, parts[r], chunk_sums + r * padded, padded);
          }
        }
      }
      for (Size row = 0; row < count; ++row) {
        float* to = output + ((head / heads * query.tokens + first + row) * heads + head % heads) * size;
        softmax[row].finish(sums + row * padded, to, size);
      }
    }

    static INLINE Ints add(Ints sum, Ints row, Ints column) { return dot_shorts(sum, row, column); }

    ALONE void score(const int16_t* queries, const Chunk& keys, float (*scores)[CHUNK]) const {
      for (Size first = 0; first < keys.count; first += TILE_COLUMNS) {
        const int32_t* panel = keys.keys + first * pairs;
        Ints dots[TILE_ROWS][TILE_VECTORS];
        EACH_IN_TILE(TILE_ROWS, TILE_VECTORS) dots[r][v] = Ints{};
        accumulate(
            dots, pairs, [&](int r, Size step) { return splat_word(queries + r * padded, step); },
            [&](Size step, int v) { return load<Ints>(panel + step * TILE_COLUMNS + v * LANES); }, add);
        const float* steps = keys.key_steps + first;
        EACH_IN_TILE(TILE_ROWS, TILE_VECTORS) {
          store(scores[r] + first + v * LANES, widen(dots[r][v]) * load(steps + v * LANES));
        }
      }
    }

    static INLINE Softmax weigh(float* scores, Size visible, float scale, int16_t* weights) {
      const Size count = round_up(visible, LANES);
      const float peak = mask(scores, visible, count);
      Floats sums = {};
      for (Size at = 0; at < count; at += LANES) {
        Floats weight = power_of_two(fma(load(scores + at) - peak, splat(scale), splat(WEIGHT_BITS)));
        store_shorts(weights + at, nearest(weight));
        sums += weight;
      }
      return {peak * scale, total(sums)};
    }

    template <int VECTORS>
    ALONE void mix(const int16_t (*weights)[CHUNK], const Chunk& keys, Size channel, float* to) const {
      const int32_t* values = keys.values + channel;
      const float* steps = keys.value_steps + channel;
      const Size row_stride = padded;
      Ints dots[TILE_ROWS][VECTORS];
      EACH_IN_TILE(TILE_ROWS, VECTORS) dots[r][v] = Ints{};
      accumulate(
          dots, pieces(keys.count, 2), [&](int r, Size step) { return splat_word(weights[r], step); },
          [&](Size step, int v) { return load<Ints>(values + step * row_stride + v * LANES); }, add);
      EACH_IN_TILE(TILE_ROWS, VECTORS) {
        store(to + r * row_stride + channel + v * LANES, widen(dots[r][v]) * load(steps + v * LANES));
      }
    }
  };
};
