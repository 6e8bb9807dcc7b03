// One run of a decoder's causal attention. It appends to an f16 KV cache in place, and sums in f32.
//
// Keys are taken in chunks that start at fixed places, and each query joins its chunks in order. So a token's result
// is the same to the bit whether it is decoded alone, in a batch, among guessed tokens or in a prompt.
#pragma once

#include <optional>
#include <vector>

#include "heads.h"
#include "tile.h"

// The attributes that every operator for a decoder's attention has.
struct CausalForm : AttentionForm {
  Size kv_heads, threads = session_threads();
  Size window;  // a query sees this many keys back, its own included, or with 0 all of them
  float scale;

  explicit CausalForm(const ort::Node& node)
      : AttentionForm(node),
        kv_heads(node.integer("kv_heads")),
        window(node.integer("window", 0)),
        scale(node.real("scale")) {
    require(window >= 0, "the window is negative");
    require(kv_heads > 0 && heads % kv_heads == 0, "the heads do not share keys evenly");
  }
};

class CausalPass {
 public:
  // Tokens in a page. One head's page of keys is [size, PAGE], and its page of values is [PAGE, size].
  static constexpr Size PAGE = 64;

  // One key head of one sequence. Its queries are numbered by token, then by head.
  struct Sequence {
    Size first_token, head, past, fresh;
    Half *keys, *values;  // in page 0
    const int32_t* table;  // the sequence's pages, in order
    Size page_stride;
    const int32_t* lookaheads = nullptr;  // for each fresh token, how many later ones it sees too

    Size length() const { return past + fresh; }
    Half* key_page(Size place) const { return keys + table[place / PAGE] * page_stride; }
    Half* value_page(Size place) const { return values + table[place / PAGE] * page_stride; }
  };

  const Heads query;
  const Size heads, group, size;
  float* output;

  CausalPass(const ort::Run& run, const CausalForm& form)
      : query(run, form, QUERY, form.heads),
        heads(form.heads),
        group(heads / form.kv_heads),
        size(query.size),
        scale(form.scale * LOG2_E),
        threads(form.threads),
        window(form.window) {
    if (run.input(KEY).rank) {
      key.emplace(run, form, KEY, form.kv_heads), value.emplace(run, form, VALUE, form.kv_heads);
      require(query.matches(*key) && query.matches(*value) && key->tokens == query.tokens &&
                  value->tokens == query.tokens,
              "the keys do not fit the queries");
    }
    require(size % 16 == 0, "the head size is not a multiple of 16");
    const Size shape[] = {query.batch, query.tokens, heads * size};
    output = run.output<float>(0, shape, 3);
  }

  void add(const Sequence& each) {
    if (each.fresh) (each.fresh <= FEW_TOKENS ? decoding : prefilling).push_back(each);
  }

  // The first key that the token at `place` sees.
  Size window_start(Size place) const { return window ? std::max<Size>(0, place + 1 - window) : 0; }

  void run(const ort::Run& run) const {
    if (!decoding.empty()) by_chunks(run);
    if (!prefilling.empty()) by_bands(run);
  }

 private:
  static constexpr Size FEW_TOKENS = 16;
  static constexpr int MOST_ROWS = 6;  // in a tile
  static constexpr int SUMS = REGISTERS * 3 / 4;  // the registers that a tile's sums can take
  static constexpr Size BAND = 48;  // queries that share one pass over the cache

  float scale;
  Size threads, window;
  std::optional<Heads> key, value;  // absent if an earlier layer has already put them in the cache
  std::vector<Sequence> decoding, prefilling;

  struct Task {
    const Sequence& sequence;
    Size start;  // the first key of a chunk or a page, or the first query of a band
    Size first_part;
  };

  // With few queries, the threads share out the chunks of keys, and the partial results are joined afterwards.
  void by_chunks(const ort::Run& run) const {
    std::vector<Task> tasks;
    Size part_count = 0;
    for (const Sequence& each : decoding) {
      for (Size start = first_chunk(each, 0); start < each.length(); start += CHUNK, part_count += each.fresh * group)
        tasks.push_back({each, start, part_count});
    }
    Scratch<Softmax> parts(part_count);
    Scratch<float> part_sums(part_count * size), sums(size);
    // Where that leaves threads idle, they also share out a chunk's queries, once its new keys are in place.
    const Size slices = std::min(group, pieces(threads, tasks.size()));
    if (slices > 1) {
      for (const Sequence& each : decoding) append(each, each.past, each.length());
    }
    run.parallel_for(tasks.size() * slices, [&](Size index) {
      const auto& [each, start, first_part] = tasks[index / slices];
      const Size all = each.fresh * group, slice = index % slices;
      const Size first = all * slice / slices, count = all * (slice + 1) / slices - first, part = first_part + first;
      const Half* page = each.key_page(std::max(start, first_visible(each, 0)));
      for (Size at = 0; at < PAGE * size; at += CACHE_LINE / sizeof(Half)) prefetch(page + at);
      if (slices == 1) append(each, std::max(start, each.past), std::min(start + CHUNK, each.length()));
      Scratch<float> queries(count * size);
      read_queries(each, first, count, queries);
      attend(each, first, count, queries, start, parts + part, part_sums + part * size);
    });
    for (const auto& [each, start, first_part] : tasks) {
      const Size count = each.fresh * group;
      for (Size at = 0; at < count && start == first_chunk(each, 0); ++at) {
        Softmax softmax;
        std::fill_n(&sums[0], size, 0);
        for (Size chunk = first_chunk(each, at); chunk < visible(each, at); chunk += CHUNK) {
          const Size place = first_part + (chunk - start) / CHUNK * count + at;
          softmax.join(sums, parts[place], part_sums + place * size, size);
        }
        softmax.finish(sums, result(each, at), size);
      }
    }
  }

  // With many queries, the threads share out bands of queries, and each goes through all the keys.
  void by_bands(const ort::Run& run) const {
    std::vector<Task> pages, tasks;
    for (const Sequence& each : prefilling) {
      for (Size start = each.past / PAGE * PAGE; start < each.length(); start += PAGE)
        pages.push_back({each, start, 0});
    }
    run.parallel_for(pages.size(), [&](Size index) {
      const Task& page = pages[index];
      append(page.sequence, std::max(page.start, page.sequence.past),
             std::min(page.start + PAGE, page.sequence.length()));
    });
    for (const Sequence& each : prefilling) {
      for (Size first = 0; first < each.fresh * group; first += BAND) tasks.push_back({each, first, 0});
    }
    run.parallel_for(tasks.size(), [&](Size index) {
      const Sequence& each = tasks[index].sequence;
      const Size first = tasks[index].start, count = std::min(BAND, each.fresh * group - first);
      Scratch<float> queries(count * size), sums(count * size), part_sums(count * size);
      Softmax softmax[BAND], parts[BAND];
      read_queries(each, first, count, queries);
      std::fill_n(&sums[0], count * size, 0);
      for (Size start = first_chunk(each, first); start < visible(each, first + count - 1); start += CHUNK) {
        attend(each, first, count, queries, start, parts, part_sums);
        for (Size at = 0; at < count; ++at) {
          if (sees(each, first + at, start))
            softmax[at].join(sums + at * size, parts[at], part_sums + at * size, size);
        }
      }
      for (Size at = 0; at < count; ++at) softmax[at].finish(sums + at * size, result(each, first + at), size);
    });
  }

  // A query attends to the keys from `first_visible` up to `visible`. Neither falls from one query to the next.
  Size first_visible(const Sequence& each, Size index) const { return window_start(each.past + index / group); }

  Size visible(const Sequence& each, Size index) const {
    const Size token = index / group;
    return each.past + token + 1 + (each.lookaheads ? each.lookaheads[token] : 0);
  }

  Size first_chunk(const Sequence& each, Size index) const { return first_visible(each, index) / CHUNK * CHUNK; }

  bool sees(const Sequence& each, Size index, Size chunk) const {
    return first_chunk(each, index) <= chunk && chunk < visible(each, index);
  }

  float* result(const Sequence& each, Size index) const {
    return output + ((each.first_token + index / group) * heads + each.head * group + index % group) * size;
  }

  void append(const Sequence& each, Size start, Size end) const {
    if (!key) return;
    Scratch<float> rotated(size);
    for (Size place = start; place < end; ++place) {
      const Size token = each.first_token + place - each.past;
      key->read(0, token, each.head, rotated);
      const float* values = value->unturned(0, token, each.head);
      Half *column = each.key_page(place) + place % PAGE, *row = each.value_page(place) + place % PAGE * size;
      for (Size at = 0; at < size; ++at) {
        column[at * PAGE] = to_half(rotated[at]);
        row[at] = to_half(values[at]);
      }
    }
  }

  void read_queries(const Sequence& each, Size first, Size count, float* to) const {
    for (Size index = first; index < first + count; ++index) {
      query.read(0, each.first_token + index / group, each.head * group + index % group, to + (index - first) * size);
    }
  }

  // The queries from `first` on, over the chunk at `start`. The part of a query that sees none of it is left unset.
  void attend(const Sequence& each, Size first, Size count, const float* queries, Size start, Softmax* parts,
              float* sums) const {
    for (Size at = 0; at < count; at += MOST_ROWS) {
      with_constant<MOST_ROWS>(count - at, [&](auto rows) {
        tile<rows>(each, first + at, queries + at * size, start, parts + at, sums + at * size);
      });
    }
  }

  static INLINE Floats multiply_add(Floats sum, Floats row, Floats column) { return fma(row, column, sum); }

  static INLINE void prefetch(const Half* address) { __builtin_prefetch(address, 0, 2); }

  // Pages lie anywhere, so reading one prefetches the same place in the next, which is `ahead` values away.
  static INLINE Floats cached(const Half* from, int vector, Size ahead) {
    if (vector * LANES * sizeof(Half) % CACHE_LINE == 0) prefetch(from + vector * LANES + ahead);
    return load_halves(from + vector * LANES);
  }

  template <int ROWS>
  ALONE void tile(const Sequence& each, Size first, const float* queries, Size chunk, Softmax* parts,
                  float* sums) const {
    // Pages before the window may be gone. Their keys would get a weight of exactly 0, so no sum changes.
    const Size start = std::max(chunk, first_visible(each, first) / PAGE * PAGE);
    const Size count = std::min(chunk + CHUNK, visible(each, first + ROWS - 1)) - start, width = size;
    if (count <= 0) return;
    // Fewer rows leave registers for more columns, whose independent sums keep the multipliers busy.
    constexpr int MOST_VECTORS = std::min<int>(PAGE / LANES, ROWS * 8 <= SUMS ? 8 : ROWS * 4 <= SUMS ? 4 : 2);
    constexpr int COLUMNS = MOST_VECTORS * LANES;
    // The pages in the order in which they are read: the keys, the values, and then the next chunk's first.
    const Size pages = pieces(count, PAGE);
    const Half* order[2 * CHUNK / PAGE + 1];
    for (Size page = 0; page < pages; ++page) {
      order[page] = each.key_page(start + page * PAGE);
      order[pages + page] = each.value_page(start + page * PAGE);
    }
    order[2 * pages] = each.key_page(std::min(chunk + CHUNK, each.length() - 1));

    alignas(CACHE_LINE) float scores[ROWS][CHUNK];
    for (Size at = 0; at < count; at += COLUMNS) {
      const Half* keys = order[at / PAGE] + at % PAGE;
      const Size ahead = order[at / PAGE + 1] - order[at / PAGE];
      Floats dots[ROWS][MOST_VECTORS];
      EACH_IN_TILE(ROWS, MOST_VECTORS) dots[r][v] = Floats{};
      accumulate(
          dots, width, [&](int r, Size step) { return splat(queries[r * width + step]); },
          [&](Size step, int v) { return cached(keys + step * PAGE, v, ahead); }, multiply_add);
      EACH_IN_TILE(ROWS, MOST_VECTORS) store(scores[r] + at + v * LANES, dots[r][v] * scale);
    }

    for (int r = 0; r < ROWS; ++r) {
      if (!sees(each, first + r, chunk)) continue;
      std::fill_n(scores[r], std::max<Size>(0, first_visible(each, first + r) - start), -INFINITY);
      parts[r] = weigh(scores[r], visible(each, first + r) - start, round_up(count, LANES));
    }
    for (Size channel = 0; channel < width; channel += COLUMNS) {
      with_constant<MOST_VECTORS>((width - channel) / LANES, [&](auto vectors) {
        constexpr int VECTORS = vectors;
        Floats mixed[ROWS][VECTORS];
        EACH_IN_TILE(ROWS, VECTORS) mixed[r][v] = Floats{};
        for (Size page = 0; page < pages; ++page) {
          const Half* values = order[pages + page] + channel;
          const Size ahead = order[pages + page + 1] - order[pages + page], done = page * PAGE;
          accumulate(
              mixed, std::min(PAGE, count - done), [&](int r, Size step) { return splat(scores[r][done + step]); },
              [&](Size step, int v) { return cached(values + step * width, v, ahead); }, multiply_add);
        }
        EACH_IN_TILE(ROWS, VECTORS) store(sums + r * width + channel + v * LANES, mixed[r][v]);
      });
    }
  }

  // Turns scores into weights, in place.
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
