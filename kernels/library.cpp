// Foveal's custom operators for ONNX Runtime. hatch_build.py compiles this once for each instruction set.
#include "attention.h"
#include "block_product.h"
#include "cached_attention.h"
#include "row_product.h"
#include "table_product.h"

namespace {

template <class... Kernels>
void* domain_of() {
  void* domain;
  ort::check(ort::call(ort::CreateCustomOpDomain, "foveal", &domain));
  (ort::check(ort::call(ort::CustomOpDomain_Add, domain, new ort::Operator<Kernels>)), ...);
  return domain;
}

}  // namespace

struct OrtApiBase {
  void* const* (*table_for)(uint32_t version);
};

extern "C" __attribute__((visibility("default"))) void* RegisterCustomOps(void* options, const OrtApiBase* base) {
  [[maybe_unused]] static void* const* table = ort::api = base->table_for(ort::VERSION);
  return ort::status_of([&] {
    // It outlives every session.
    static void* domain = domain_of<RowProduct, BlockProduct, TableProduct, Attention, CachedAttention>();
    ort::check(ort::call(ort::AddCustomOpDomain, options, domain));
  });
}
