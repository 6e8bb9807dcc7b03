// A decoder's causal attention. It appends to an f16 cache in place, and sums in f32.
//
// Chunks start at fixed places, and each query joins its own in order. So a token's result is the same to the
// bit whether it is decoded alone, in a batch, among drafted tokens or in a prompt.
#pragma once

#include <vector>

#include "heads.h"
#include "tile.h"

class CachedAttention {
 public:
  static constexpr const char* NAME = "CachedAttention";
  static constexpr ort::Port INPUTS[] = {{ort::FLOAT},       {ort::FLOAT},       {ort::FLOAT},       {ort::FLOAT, true},
                                         {ort::FLOAT, true}, {ort::FLOAT, true}, {ort::FLOAT, true}, {ort::FLOAT16},
                                         {ort::FLOAT16},     {ort::INT32},       {ort::INT32}};
  static constexpr ort::Type OUTPUTS[] = {ort::FLOAT, ort::FLOAT16, ort::FLOAT16};

  explicit CachedAttention(const ort::Node& node)
      : form(node), kv_heads(node.integer("kv_heads")), scale(node.real("scale")) {
    require(kv_heads > 0 && form.heads % kv_heads == 0, "the heads do not share keys evenly");
  }

  void run(const ort::Run& run) const {
    Pass pass(run, *this);
    pass.query.tokens <= FEW_TOKENS ? pass.by_chunks(run) : pass.by_bands(run);
  }

 private:
  enum { KEYS = OWN_INPUTS, VALUES, NEW_LENGTHS, LAST_INDICES };
  static constexpr Size PAGE = 64;  // a head's keys are [pages, size, PAGE], as runtime/memory.py knows
  static constexpr Size FEW_TOKENS = 16;
  static constexpr Size BAND = 48;  // queries that share one pass over the cache

  AttentionForm form;
  Size kv_heads;
  float scale;

  // One key head of one sequence. Its queries are numbered by token, then by head.
  struct Sequence {
    Size row, head, past, fresh;
    Half *keys, *values;
  };

  struct Pass {
    Heads query, key, value;
    Size heads, group, size;
    float scale;
    float* output;
    std::vector<Sequence> sequences;

    Pass(const ort::Run& run, const CachedAttention& op)
        : query(run, op.form, QUERY, op.form.heads),
          key(run, op.form, KEY, op.kv_heads),
          value(run, op.form, VALUE, op.kv_heads),
          heads(op.form.heads),
          group(heads / op.kv_heads),
          size(query.size),
          scale(op.scale * LOG2_E) {
      ort::Tensor keys = run.input(KEYS), values = run.input(VALUES);
      ort::Tensor fresh = run.input(NEW_LENGTHS), last = run.input(LAST_INDICES);
      const Size batch = query.batch, capacity = keys.shape[2], cache[] = {batch, op.kv_heads, capacity, size};
      require(query.matches(key) && query.matches(value) && key.tokens == query.tokens &&
                  value.tokens == query.tokens && fresh.count() == batch && last.count() == batch,
              "the keys do not fit the queries");
      require(std::equal(cache, cache + 4, keys.shape) && std::equal(cache, cache + 4, values.shape) &&
                  capacity % PAGE == 0 && size % 16 == 0,
              "the cache has the wrong shape");
      require(run.output<Half>(1, cache, 4) == keys.data && run.output<Half>(2, cache, 4) == values.data,
              "the past and the present must be bound to the same memory");
      const Size shape[] = {batch, query.tokens, heads * size};
      output = run.output<float>(0, shape, 3);
      for (Size row = 0; row < batch; ++row) {
        const Size count = fresh.as<int32_t>()[row], past = last.as<int32_t>()[row] + 1 - count;
        require(0 <= count && count <= query.tokens && 0 <= past && past + count <= capacity,
                "a length is out of range");
        std::fill(output + (row * query.tokens + count) * shape[2], output + (row + 1) * query.tokens * shape[2], 0);
        for (Size head = 0; head < op.kv_heads && count; ++head) {
          const Size start = (row * op.kv_heads + head) * capacity * size;
          sequences.push_back({row, head, past, count, keys.as<Half>() + start, values.as<Half>() + start});
        }
      }
    }

    // With few queries, the threads share out the chunks, and the parts are joined afterwards.
    void by_chunks(const ort::Run& run) const {
      Size chunks = 0;
      for (const Sequence& each : sequences) chunks = std::max(chunks, pieces(each.past + each.fresh, CHUNK));
      const Size most = query.tokens * group, tasks = sequences.size() * chunks;
      Scratch<Softmax> parts(tasks * most);
      Scratch<float> part_sums(tasks * most * size), sums(size);
      run.parallel_for(tasks, [&](Size task) {
        const Sequence& each = sequences[task / chunks];
        const Size start = task % chunks * CHUNK, count = each.fresh * group;
        if (start >= each.past + each.fresh) return;
        append(each, std::max(start, each.past), std::min(start + CHUNK, each.past + each.fresh));
        Scratch<float> queries(count * size);
        read_queries(each, 0, count, queries);
        attend(each, 0, count, queries, start, parts + task * most, part_sums + task * most * size);
      });
      for (size_t index = 0; index < sequences.size(); ++index) {
        const Sequence& each = sequences[index];
        for (Size at = 0; at < each.fresh * group; ++at) {
          Softmax softmax;
          std::fill_n(&sums[0], size, 0);
          for (Size chunk = 0; chunk * CHUNK < visible(each, at); ++chunk) {
            const Size place = (index * chunks + chunk) * most + at;
            softmax.join(sums, parts[place], part_sums + place * size, size);
          }
          softmax.finish(sums, result(each, at), size);
        }
      }
    }

    void by_bands(const ort::Run& run) const {
      run.parallel_for(sequences.size(), [&](Size index) {
        append(sequences[index], sequences[index].past, sequences[index].past + sequences[index].fresh);
      });
      const Size bands = pieces(query.tokens * group, BAND);
      run.parallel_for(sequences.size() * bands, [&](Size task) {
        const Sequence& each = sequences[task / bands];
        const Size first = task % bands * BAND, count = std::min(BAND, each.fresh * group - first);
        if (count <= 0) return;
        Scratch<float> queries(count * size), sums(count * size), part_sums(count * size);
        Softmax softmax[BAND], parts[BAND];
        read_queries(each, first, count, queries);
        std::fill_n(&sums[0], count * size, 0);
        for (Size start = 0; start < visible(each, first + count - 1); start += CHUNK) {
          attend(each, first, count, queries, start, parts, part_sums);
          for (Size at = 0; at < count; ++at) {
            if (start < visible(each, first + at))
              softmax[at].join(sums + at * size, parts[at], part_sums + at * size, size);
          }
        }
        for (Size at = 0; at < count; ++at) softmax[at].finish(sums + at * size, result(each, first + at), size);
      });
    }

    Size visible(const Sequence& each, Size index) const { return each.past + index / group + 1; }

    float* result(const Sequence& each, Size index) const {
      return output + ((each.row * query.tokens + index / group) * heads + each.head * group + index % group) * size;
    }

    void append(const Sequence& each, Size start, Size end) const {
      Scratch<float> turned(size);
      for (Size place = start; place < end; ++place) {
        key.read(each.row, place - each.past, each.head, turned);
        const float* values = value.unturned(each.row, place - each.past, each.head);
        Half* column = each.keys + place / PAGE * PAGE * size + place % PAGE;
        for (Size at = 0; at < size; ++at) {
          column[at * PAGE] = to_half(turned[at]);
          each.values[place * size + at] = to_half(values[at]);
        }
      }
    }

    void read_queries(const Sequence& each, Size first, Size count, float* to) const {
      for (Size index = first; index < first + count; ++index) {
        query.read(each.row, index / group, each.head * group + index % group, to + (index - first) * size);
      }
    }

    // Queries `first` on, over the chunk at `start`. The part of a query that sees none of it is left unset.
    void attend(const Sequence& each, Size first, Size count, const float* queries, Size start, Softmax* parts,
                float* sums) const {
      for (Size at = 0; at < count; at += TILE_ROWS) {
        with_constant<TILE_ROWS>(count - at, [&](auto rows) {
          tile<rows>(each, first + at, queries + at * size, start, parts + at, sums + at * size);
        });
      }
    }

    static INLINE Floats add(Floats sum, Floats row, Floats column) { return fma(row, column, sum); }

    static INLINE Floats cached(const Half* from, int vector) {
      if (vector * LANES * sizeof(Half) % CACHE_LINE == 0) fetch_ahead(from + vector * LANES);
      return load_halves(from + vector * LANES);
    }

    template <int ROWS>
    ALONE void tile(const Sequence& each, Size first, const float* queries, Size start, Softmax* parts,
                    float* sums) const {
      const Size count = std::min(CHUNK, visible(each, first + ROWS - 1) - start), width = size;
      if (count <= 0) return;
      alignas(CACHE_LINE) float scores[ROWS][CHUNK];
      for (Size at = 0; at < count; at += TILE_COLUMNS) {
        const Half* keys = each.keys + (start + at) / PAGE * PAGE * width + at % PAGE;
        Floats dots[ROWS][TILE_VECTORS];
        EACH_IN_TILE(ROWS, TILE_VECTORS) dots[r][v] = Floats{};
        accumulate(
            dots, width, [&](int r, Size step) { return splat(queries[r * width + step]); },
            [&](Size step, int v) { return cached(keys + step * PAGE, v); }, add);
        EACH_IN_TILE(ROWS, TILE_VECTORS) store(scores[r] + at + v * LANES, dots[r][v] * scale);
      }

      const Half* values = each.values + start * width;
      for (Size at = -AHEAD; at < 0; at += CACHE_LINE) fetch_ahead(reinterpret_cast<const char*>(values) + at);
      for (int r = 0; r < ROWS; ++r) {
        const Size seen = visible(each, first + r) - start;
        if (seen > 0) parts[r] = weigh(scores[r], seen, round_up(count, LANES));
      }
      for (Size channel = 0; channel < width; channel += TILE_COLUMNS) {
        with_constant<TILE_VECTORS>((width - channel) / LANES, [&](auto vectors) {
          constexpr int VECTORS = vectors;
          Floats mixed[ROWS][VECTORS];
          EACH_IN_TILE(ROWS, VECTORS) mixed[r][v] = Floats{};
          accumulate(
              mixed, count, [&](int r, Size step) { return splat(scores[r][step]); },
              [&](Size step, int v) { return cached(values + step * width + channel, v); }, add);
          EACH_IN_TILE(ROWS, VECTORS) store(sums + r * width + channel + v * LANES, mixed[r][v]);
        });
      }
    }

    // Scores to weights, in place.
    static INLINE Softmax weigh(float* scores, Size visible, Size count) {
      const float peak = mask(scores, visible, count);
      Floats sums = {};
      for (Size at = 0; at < count; at += LANES) {
        Floats weights = power_of_two(load(scores + at) - peak);
        store(scores + at, weights);
        sums += weights;
      }
      return {peak, total(sums)};
    }
  };
};
