// Foveal's custom operators for ONNX Runtime, and its scans of an index.
// build.py compiles this once for each instruction set.
#include "attention.h"
#include "block_product.h"
#include "cached_attention.h"
#include "coded_scores.h"
#include "exact_scores.h"
#include "export.h"
#include "gated_delta_net.h"
#include "paged_attention.h"
#include "row_product.h"
#include "soft_cap.h"
#include "table_product.h"
#include "trial.h"

namespace {

template <class... Kernels>
void* domain_of() {
  void* domain;
  ort::check(ort::call(ort::CreateCustomOpDomain, "foveal", &domain));
  (ort::check(ort::call(ort::CustomOpDomain_Add, domain, new ort::Operator<Kernels>)), ...);
  return domain;
}

}  // namespace

// From now on, the kernels that this thread creates report to `current`. Null ends that.
EXPORT void report_to(Loading* current) { loading = current; }

EXPORT int run_trial(Size rounds) { return try_tiles(rounds); }

// Each page lies between two of the offsets in `data`.
EXPORT void score_codes(Size pages, Size count, Size width, const int8_t* bytes, const float* scales, const float* sum,
                        const uint8_t* data, const int64_t* offsets, float* scores) {
  CodedScores scorer({count, width, bytes, scales, sum});
  for (Size at = 0; at < pages; ++at) scores[at] = scorer.of(data + offsets[at], offsets[at + 1] - offsets[at]);
}

EXPORT void score_vectors(Size pages, Size columns, Size width, const float* query, const uint8_t* data,
                          const int64_t* offsets, float* scores) {
  for (Size at = 0; at < pages; ++at) {
    const Size rows = (offsets[at + 1] - offsets[at]) / (2 * width);
    scores[at] = exact_score(query, columns, width, reinterpret_cast<const Half*>(data + offsets[at]), rows);
  }
}

struct OrtApiBase {
  void* const* (*table_for)(uint32_t version);
};

EXPORT void* RegisterCustomOps(void* options, const OrtApiBase* base) {
  [[maybe_unused]] static void* const* table = ort::api = base->table_for(ort::VERSION);
  return ort::status_of([&] {
    // It outlives every session.
    static void* domain = domain_of<RowProduct, BlockProduct, TableProduct, Attention, PagedAttention, CachedAttention,
                                    GatedDeltaNet, SoftCap>();
    ort::check(ort::call(ort::AddCustomOpDomain, options, domain));
  });
}
