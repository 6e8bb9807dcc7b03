// A decoder's attention for packed sequences, over a KV cache in shared pages.
//
// The tokens of all sequences lie in one row. Sequence s has those from token_offsets[s] to token_offsets[s + 1],
// and past_lengths[s] earlier ones in the pages that row s of page_table names. The new keys and values are written
// into kv_pages, [pages, layers, key heads * 2, tokens in a page * head size], where `layer` picks this node's part.
//
// With a `window`, the table need not name the pages that lie before it. With `lookaheads`, each token also sees that
// many later ones of its sequence. A node with no keys and values reads those that an earlier node has written.
#pragma once

#include "causal_pass.h"

class PagedAttention {
 public:
  static constexpr const char* NAME = "PagedAttention";
  static constexpr ort::Port INPUTS[] = {
      {ort::FLOAT},       {ort::FLOAT, true}, {ort::FLOAT, true}, {ort::FLOAT, true},
      {ort::FLOAT, true}, {ort::FLOAT, true}, {ort::FLOAT, true}, {ort::FLOAT16},
      {ort::INT32},       {ort::INT32},       {ort::INT32},       {ort::INT32, true}};
  static constexpr ort::Type OUTPUTS[] = {ort::FLOAT};

  explicit PagedAttention(const ort::Node& node) : form(node), layer(node.integer("layer")) {}

  void run(const ort::Run& run) const {
    constexpr Size PAGE = CausalPass::PAGE;
    CausalPass pass(run, form);
    const ort::Tensor pages = run.input(KV_PAGES), table = run.input(PAGE_TABLE);
    const ort::Tensor offsets = run.input(TOKEN_OFFSETS), pasts = run.input(PAST_LENGTHS), ahead = run.input(LOOKAHEADS);
    const Size sequences = pasts.count(), head_values = PAGE * pass.size;
    const Size layer_values = 2 * form.kv_heads * head_values;
    const int32_t* offset = offsets.as<int32_t>();
    require(pages.rank == 4 && 0 <= layer && layer < pages.shape[1] && pages.shape[2] == 2 * form.kv_heads &&
                pages.shape[3] == head_values,
            "the pages have the wrong shape");
    require(pass.query.batch == 1 && table.rank == 2 && table.shape[0] == sequences &&
                offsets.count() == sequences + 1 && offset[0] == 0 && offset[sequences] == pass.query.tokens,
            "the sequences do not fit the tokens");
    require(!ahead.rank || ahead.count() == pass.query.tokens, "the lookaheads do not fit the tokens");
    for (Size index = 0; index < sequences; ++index) {
      const Size count = offset[index + 1] - offset[index], past = pasts.as<int32_t>()[index];
      const int32_t* own = table.as<int32_t>() + index * table.shape[1];
      require(count >= 0 && past >= 0 && past + count <= table.shape[1] * PAGE, "a length is out of range");
      const auto exists = [&](int32_t page) { return 0 <= page && page < pages.shape[0]; };
      require(std::all_of(own + pass.window_start(past) / PAGE, own + pieces(past + count, PAGE), exists),
              "the table names a page that does not exist");
      const int32_t* lookaheads = ahead.rank ? ahead.as<int32_t>() + offset[index] : nullptr;
      for (Size token = 0; lookaheads && token < count; ++token) {
        const Size most = token + 1 < count ? lookaheads[token + 1] + 1 : 0;
        require(0 <= lookaheads[token] && lookaheads[token] <= most, "a token sees further than the next one does");
      }
      for (Size head = 0; head < form.kv_heads; ++head) {
        Half* keys = pages.as<Half>() + layer * layer_values + 2 * head * head_values;
        pass.add({offset[index], head, past, count, keys, keys + head_values, own, pages.shape[1] * layer_values,
                  lookaheads});
      }
    }
    pass.run(run);
  }

 private:
  enum { KV_PAGES = OWN_INPUTS, PAGE_TABLE, TOKEN_OFFSETS, PAST_LENGTHS, LOOKAHEADS };

  CausalForm form;
  Size layer;
};
