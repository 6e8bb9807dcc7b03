// A vision encoder's attention, on the integer tiles.
//
// The keys of each chunk lose their mean, which leaves values that fit 8 bits well, as in SageAttention (Zhang et al.,
// 2024). The mean's share of a score is added back in f32. Where queries and keys are so long that 8 bits would blur
// the scores, what the rounding left over is multiplied too. The softmax weights have 16 bits, because most of them
// are tiny and they count together. The values lose their mean too, and have 8 bits.
#pragma once

#include "byte_tile.h"
#include "heads.h"

class Attention {
 public:
  static constexpr const char* NAME = "Attention";
  static constexpr ort::Port INPUTS[] = {{ort::FLOAT},       {ort::FLOAT},       {ort::FLOAT},
                                         {ort::FLOAT, true}, {ort::FLOAT, true}, {ort::FLOAT, true},
                                         {ort::FLOAT, true}, {ort::INT32, true}};
  static constexpr ort::Type OUTPUTS[] = {ort::FLOAT};

  explicit Attention(const ort::Node& node) : form(node) {}

  void run(const ort::Run& run) const {
    const Pass pass(run, form);
    const Size heads = pass.query.batch * form.heads, bands = pieces(pass.query.tokens, BAND);
    run.parallel_for(heads * pass.chunks, [&](Size task) {
      pass.pack_keys(task % heads, task / heads);
      pass.pack_values(task % heads, task / heads);
    });
    run.parallel_for(heads * bands, [&](Size task) { pass.attend(task / bands, task % bands * BAND); });
  }

 private:
  static constexpr size_t KEY_COUNTS = OWN_INPUTS;  // for each row of the batch, how many of its keys are real
  static constexpr int ROWS = ATTENTION_TILE.rows, VECTORS = ATTENTION_TILE.vectors, COLUMNS = ATTENTION_TILE.columns();
  static constexpr Size BAND = 96;  // queries that share one pass over the keys
  static constexpr Size KEY_STEP = std::max<Size>(DEPTH_STEP, LANES);  // the weights of a query are padded to this
  static constexpr float WEIGHT_BITS = 14;  // softmax weights go up to 2^14, so a chunk's products fit in 32 bits
  static constexpr int REST_BITS = 7;  // what rounding leaves over is kept in steps of 1/128
  static constexpr float MOST_BLUR = 0.03f;  // the largest standard error of an 8-bit score, in nats

  AttentionForm form;

  // The mean squares from which the error of rounded scores is estimated.
  struct Spread {
    float length = 0, step = 0;  // of a whole vector, and of its quantisation step
  };

  struct Rounded {
    float step;
    int32_t sum, rest_sum;
    Spread spread;
  };

  struct Pass {
    Heads query, key, value;
    Size heads, size, depth, width, chunks, capacity;  // a key is padded to `depth`, and a value to `width`
    const int32_t* key_counts;
    Scratch<uint32_t> packed;  // for each head and chunk, a `Chunk`
    Scratch<Spread> spreads;  // the mean among each chunk's keys
    float* output;

    struct Chunk {
      uint32_t *keys, *key_rests;  // panels of COLUMNS keys
      uint32_t* values;  // panels of COLUMNS channels
      float *key_steps, *key_means, *value_steps, *value_means;
      Spread* spread;
      Size count;
    };

    Pass(const ort::Run& run, const AttentionForm& form)
        : query(run, form, QUERY, form.heads),
          key(run, form, KEY, form.heads),
          value(run, form, VALUE, form.heads),
          heads(form.heads),
          size(query.size),
          depth(round_up(size, KEY_STEP)),
          width(round_up(size, LANES)),
          chunks(pieces(key.tokens, CHUNK)),
          capacity(std::min(CHUNK, round_up(key.tokens, 64))),
          packed(query.batch * heads * chunks * chunk_words()),
          spreads(query.batch * heads * chunks) {
      require(query.matches(key) && key.matches(value) && key.tokens == value.tokens,
              "the keys do not fit the queries");
      require(size <= 512, "a head has more than 512 channels");  // its scores could overflow
      ort::Tensor counts = run.input(KEY_COUNTS);
      require(!counts.rank || counts.count() == query.batch, "each row needs one count of keys");
      key_counts = counts.as<int32_t>();
      Size shape[] = {query.batch, query.tokens, heads * size};
      output = run.output<float>(0, shape, 3);
    }

    Size key_words() const { return capacity * depth / 4; }
    Size value_words() const { return capacity / 4 * round_up(width, COLUMNS); }
    Size chunk_words() const { return round_up(2 * key_words() + value_words() + capacity + 3 * depth, 16); }

    // `head` is numbered across the whole batch: row * heads + the head within that row.
    Chunk chunk(Size head, Size index) const {
      uint32_t *keys = packed + (head * chunks + index) * chunk_words(), *values = keys + 2 * key_words();
      float *steps = reinterpret_cast<float*>(values + value_words()), *means = steps + capacity;
      const Size real = key_counts ? std::min<Size>(key_counts[head / heads], key.tokens) : key.tokens;
      const Size count = std::clamp<Size>(real - index * CHUNK, 0, CHUNK);
      return {keys,
              keys + key_words(),
              values,
              steps,
              means,
              means + depth,
              means + 2 * depth,
              spreads + head * chunks + index,
              count};
    }

    // Reads a chunk's keys or values as [count, depth], less their mean, which it also gives.
    void read_centred(const Heads& from, Size head, Size index, Size count, float* to, float* means) const {
      std::fill_n(means, depth, 0);
      for (Size at = 0; at < count; ++at) {
        float* own = to + at * depth;
        from.read(head / heads, index * CHUNK + at, head % heads, own);
        std::fill(own + size, own + depth, 0);
        for (Size channel = 0; channel < depth; channel += LANES) {
          store(means + channel, load(means + channel) + load(own + channel));
        }
      }
      for (Size channel = 0; channel < depth; channel += LANES) {
        const Floats mean = load(means + channel) / float(std::max<Size>(count, 1));
        store(means + channel, mean);
        for (float* own = to + channel; own < to + count * depth; own += depth) store(own, load(own) - mean);
      }
    }

    // Writes a query or a key as `depth` bytes, and then what that rounding left over as `depth` more.
    template <bool IN_PAIRS>
    Rounded round(const float* values, int8_t* to) const {
      const Size count = depth;
      const float peak = peak_among<IN_PAIRS>(values, count), step = peak / BYTE_PEAK;
      const Floats factor = to_level(peak, BYTE_PEAK);
      Floats squares = {};
      Ints sums = {}, rest_sums = {};
      for (Size at = 0; at < count; at += LANES) {
        const Floats x = load(values + at), exact = x * factor;
        const Ints levels = nearest(exact), rests = nearest((exact - widen(levels)) * float(1 << REST_BITS));
        store_bytes(to + at, levels), store_bytes(to + count + at, rests);
        squares = fma(x, x, squares), sums += levels, rest_sums += rests;
      }
      return {step, total(sums), total(rest_sums), {total(squares), step * step}};
    }

    void pack_keys(Size head, Size index) const {
      const Chunk to = chunk(head, index);
      Scratch<float> keys(to.count * depth);
      Scratch<int8_t> bytes(2 * depth);
      if (to.count < capacity) std::memset(to.keys, 0, 4 * chunk_words());
      read_centred(key, head, index, to.count, keys, to.key_means);
      Spread spread;
      for (Size at = 0; at < to.count; ++at) {
        const Rounded rounded = round<false>(keys + at * depth, bytes);
        to.key_steps[at] = rounded.step;
        spread.length += rounded.spread.length / to.count, spread.step += rounded.spread.step / to.count;
        for (Size word = 0, words = depth / 4; word < words; ++word) {
          const Size place = at / COLUMNS * words * COLUMNS + word_place(word, at % COLUMNS, COLUMNS);
          to.keys[place] = for_bytes(load<uint32_t>(bytes + 4 * word) ^ 0x80808080);
          to.key_rests[place] = for_bytes(load<uint32_t>(bytes + 4 * (words + word)) ^ 0x80808080);
        }
      }
      *to.spread = spread;
    }

    void pack_values(Size head, Size index) const {
      const Chunk to = chunk(head, index);
      Scratch<float> values(round_up(to.count, 4) * depth);
      read_centred(value, head, index, to.count, values, to.value_means);
      std::fill(values + to.count * depth, values + round_up(to.count, 4) * depth, 0);
      for (Size channel = 0; channel < width; channel += LANES) {
        Ints peaks = Ints(splat(1e-30f));
        for (Size at = 0; at < to.count; ++at) peaks = peak_of(peaks, load(values + at * depth + channel));
        store(to.value_steps + channel, Floats(peaks) / float(BYTE_PEAK));
        const Floats factor = float(BYTE_PEAK) / Floats(peaks);
        uint32_t* panel = to.values + channel / COLUMNS * (capacity / 4) * COLUMNS;
        for (Size word = 0; word < pieces(to.count, 4); ++word) {
          Ints four = {};
          UNROLL for (int byte = 0; byte < 4; ++byte) {
            four |= ((nearest(load(values + (4 * word + byte) * depth + channel) * factor) + 128) & 0xff) << 8 * byte;
          }
          UNROLL for (int lane = 0; lane < LANES; ++lane) {
            panel[word_place(word, channel % COLUMNS + lane, COLUMNS)] = for_fine(four[lane]);
          }
        }
      }
    }

    void attend(Size head, Size first) const {
      const Size count = std::min(BAND, query.tokens - first);
      const float scale = LOG2_E / std::sqrt(float(size));
      Scratch<float> queries(BAND * depth), sums(BAND * width), chunk_sums(ROWS * width);
      Scratch<int8_t> bytes(BAND * 2 * depth);
      Rounded rounded[BAND];
      Softmax softmax[BAND];
      std::fill_n(&sums[0], BAND * width, 0);
      for (Size row = 0; row < round_up(count, ROWS); ++row) {  // copies of the last query pad the tile
        float* own = queries + row * depth;
        query.read(head / heads, first + std::min(row, count - 1), head % heads, own);
        std::fill(own + size, own + depth, 0);
        rounded[row] = round<true>(own, bytes + row * 2 * depth);
      }

      const Tiles tiles;
      alignas(CACHE_LINE) float scores[ROWS][CHUNK];
      alignas(CACHE_LINE) int8_t weights[ROWS][2 * CHUNK];
      for (Size index = 0; index < chunks; ++index) {
        const Chunk keys = chunk(head, index);
        for (Size row = 0; row < count && keys.count; row += ROWS) {
          const bool finely = std::any_of(rounded + row, rounded + row + ROWS,
                                          [&](const Rounded& each) { return blurs(each.spread, *keys.spread); });
          finely ? score<true>(bytes + row * 2 * depth, rounded + row, keys, scores)
                 : score<false>(bytes + row * 2 * depth, rounded + row, keys, scores);
          Softmax parts[ROWS];
          for (int r = 0; r < ROWS; ++r) {
            const float step = rounded[row + r].step * scale / (finely ? 1 << REST_BITS : 1);
            parts[r] = weigh(scores[r], keys.count, step, weights[r]);
            parts[r].peak += scale * dot(queries + (row + r) * depth, keys.key_means);
          }
          for (Size channel = 0; channel < width; channel += COLUMNS) {
            with_constant<VECTORS>((width - channel) / LANES,
                                   [&](auto vectors) { mix<vectors>(weights[0], parts, keys, channel, chunk_sums); });
          }
          for (int r = 0; r < ROWS; ++r) {
            softmax[row + r].join(sums + (row + r) * width, parts[r], chunk_sums + r * width, width);
          }
        }
      }
      for (Size row = 0; row < count; ++row) {
        float* to = output + ((head / heads * query.tokens + first + row) * heads + head % heads) * size;
        softmax[row].finish(sums + row * width, to, size);
      }
    }

    // A rounding error has a variance of a twelfth of its step's square.
    bool blurs(Spread query, Spread key) const {
      return query.step * key.length + key.step * query.length > 12 * MOST_BLUR * MOST_BLUR * size;
    }

    INLINE float dot(const float* a, const float* b) const {
      Floats sums = {};
      for (Size at = 0; at < width; at += LANES) sums = fma(load(a + at), load(b + at), sums);
      return total(sums);
    }

    template <bool FINELY>
    ALONE void score(const int8_t* queries, const Rounded* rounded, const Chunk& keys, float (*scores)[CHUNK]) const {
      const Size length = depth, stride = 2 * length;
      for (Size first = 0; first < keys.count; first += COLUMNS) {
        const Size panel = first * length / 4;
        Ints dots[ROWS][VECTORS];
        EACH_IN_TILE(ROWS, VECTORS) dots[r][v] = splat(-WEIGHT_ZERO * rounded[r].sum);
        add_products<COLUMNS>(dots, queries, stride, keys.keys + panel, length);
        if constexpr (FINELY) {
          EACH_IN_TILE(ROWS, VECTORS) {
            dots[r][v] = (dots[r][v] << REST_BITS) - WEIGHT_ZERO * (rounded[r].sum + rounded[r].rest_sum);
          }
          add_products<COLUMNS>(dots, queries, stride, keys.key_rests + panel, length);
          add_products<COLUMNS>(dots, queries + length, stride, keys.keys + panel, length);
        }
        const float* steps = keys.key_steps + first;
        EACH_IN_TILE(ROWS, VECTORS) store(scores[r] + first + v * LANES, widen(dots[r][v]) * load(steps + v * LANES));
      }
    }

    // The total is that of the rounded weights. It is at most 2^22, so a float holds it exactly.
    static INLINE Softmax weigh(float* scores, Size visible, float step, int8_t* weights) {
      const Size count = round_up(visible, KEY_STEP);
      const float peak = mask(scores, visible, count);
      step = std::max(step, 1e-30f);  // a masked score times 0 would be NaN
      Ints sums = {};
      for (Size at = 0; at < count; at += LANES) {
        const Ints weight = nearest(power_of_two(fma(load(scores + at) - peak, splat(step), splat(WEIGHT_BITS))));
        store_fine(weights, CHUNK, at, weight);
        sums += weight;
      }
      return {peak * step, float(total(sums))};
    }

    template <int COUNT>
    ALONE void mix(const int8_t* weights, const Softmax* parts, const Chunk& keys, Size channel, float* to) const {
      const float *steps = keys.value_steps + channel, *means = keys.value_means + channel;
      const Size stride = width;
      Ints dots[ROWS][COUNT];
      multiply_fine<COLUMNS>(dots, weights, CHUNK, keys.values + channel * capacity / 4,
                             round_up(keys.count, KEY_STEP));
      EACH_IN_TILE(ROWS, COUNT) {
        const Floats centred = widen(dots[r][v] - WEIGHT_ZERO * int32_t(parts[r].weight));
        store(to + r * stride + channel + v * LANES,
              fma(centred, load(steps + v * LANES), load(means + v * LANES) * parts[r].weight));
      }
    }
  };
};
