// A custom operator that uses everything in kernels/ort.h. ort_probe.py loads it and checks what it reports.
#include <malloc.h>

#include <vector>

#include "ort.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

int live_kernels = 0;
int wrong_function = -1, wrong_by = 0, swapped_field = -1;

Size heap_bytes() {
  const auto heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

// ort::check must give an error's message, and free its status.
void check_statuses() {
  const std::string message(1000, 'x');
  const Size before = heap_bytes();
  for (int round = 0; round < 100; ++round) {
    std::string caught;
    try {
      ort::check(ort::call(ort::CreateStatus, 1, message.c_str()));
    } catch (const std::runtime_error& error) {
      caught = error.what();
    }
    require(caught == message, "a status lost its message");
  }
  require(heap_bytes() - before < 50 * Size(message.size()), "statuses are not freed");
}

struct Probe {
  static constexpr const char* NAME = "Probe";
  static constexpr ort::Port INPUTS[] = {{ort::FLOAT}, {ort::UINT8},   {ort::INT8},
                                         {ort::INT32}, {ort::FLOAT16}, {ort::FLOAT, true}};
  static constexpr ort::Type OUTPUTS[] = {ort::FLOAT, ort::INT32};

  float scale;
  Size shift;

  explicit Probe(const ort::Node& node)
      : scale(node.real("scale")), shift(node.integer("shift") + *node.constant(1).as<uint8_t>()) {
    check_statuses();
    require(node.input_name(1) == "weight", "an input has the wrong name");
    require(node.integer("shift", 1) == -7 && node.integer("absent", 1) == 1, "an optional attribute is wrong");
    ++live_kernels;
  }
  ~Probe() { --live_kernels; }

  // The outputs are x * scale + shift, and the number of values in each input.
  void run(const ort::Run& run) const {
    const ort::Tensor x = run.input(0);
    require(x.count(), "the probe's input is empty");
    float* y = run.output<float>(0, x.shape, x.rank);
    run.parallel_for(x.count(), [&](Size at) { y[at] = x.as<float>()[at] * scale + shift; });
    const Size inputs = std::size(INPUTS);
    int32_t* counts = run.output<int32_t>(1, &inputs, 1);
    for (Size at = 0; at < inputs; ++at) counts[at] = run.input(at).data ? run.input(at).count() : 0;
  }
};

}  // namespace

EXPORT int count_live_kernels() { return live_kernels; }
EXPORT int count_fields() { return sizeof(ort::Operator<Probe>) / sizeof(void*); }

// These two introduce a fault: a wrong number in ort::Function, or two neighbouring fields in the wrong order.
EXPORT void misnumber(int function, int by) { wrong_function = function, wrong_by = by; }
EXPORT void swap_with_next(int field) { swapped_field = field; }

struct OrtApiBase {
  void* const* (*table_for)(uint32_t version);
};

EXPORT void* RegisterCustomOps(void* options, const OrtApiBase* base) {
  void* const* real = base->table_for(ort::VERSION);
  static std::vector<void*> table(real, real + LAST_FUNCTION + 1);
  if (wrong_function >= 0) table[wrong_function] = real[wrong_function + wrong_by];
  ort::api = table.data();
  return ort::status_of([&] {
    void *domain, **fields = reinterpret_cast<void**>(new ort::Operator<Probe>);
    if (swapped_field >= 0) std::swap(fields[swapped_field], fields[swapped_field + 1]);
    ort::check(ort::call(ort::CreateCustomOpDomain, "probe", &domain));
    ort::check(ort::call(ort::CustomOpDomain_Add, domain, fields));
    ort::check(ort::call(ort::AddCustomOpDomain, options, domain));
  });
}
