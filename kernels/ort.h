// The few parts of ONNX Runtime's C API that the kernels use. Its wheels do not include onnxruntime_c_api.h.
// The API is a table of functions (OrtApi) that only ever grows, so this file names each function by its index.
// tests/runtime/test_ort_header.py checks these indices and the layout of Operator against the installed library.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <iterator>
#include <new>
#include <stdexcept>
#include <string>

using Size = int64_t;

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

namespace ort {

constexpr uint32_t VERSION = 24;  // the first version of the API that has all these functions

enum Function {
  CreateStatus = 0,
  GetErrorMessage = 2,
  CreateCustomOpDomain = 26,
  CustomOpDomain_Add = 27,
  AddCustomOpDomain = 28,
  GetTensorMutableData = 51,
  KernelInfoGetAttribute_float = 85,
  KernelInfoGetAttribute_int64 = 86,
  KernelContext_GetInputCount = 88,
  KernelContext_GetInput = 90,
  KernelContext_GetOutput = 91,
  ReleaseStatus = 93,
  KernelInfo_GetInputName = 232,
  KernelInfoGetConstantInput_tensor = 249,
  KernelContext_ParallelFor = 274,
  GetTensorElementTypeAndShapeDataReference = 414,
};

enum Type { ANY = 0, FLOAT = 1, UINT8 = 2, INT8 = 3, INT32 = 6, FLOAT16 = 10 };

inline void* const* api;

template <class Result = void*, class... Arguments>
Result call(Function function, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(api[function])(arguments...);
}

// A null status is success.
inline void check(void* status) {
  if (!status) return;
  std::string message = call<const char*>(GetErrorMessage, status);
  call<void>(ReleaseStatus, status);
  throw std::runtime_error(message);
}

template <class Work>
void* status_of(Work work) noexcept {
  constexpr int RUNTIME_EXCEPTION = 6;
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    return call(CreateStatus, RUNTIME_EXCEPTION, error.what());
  }
}

// An absent input is a tensor with no axes and no data.
struct Tensor {
  void* data = nullptr;
  int type = ANY;
  size_t rank = 0;
  Size shape[4] = {};

  explicit Tensor(void* value) {
    if (!value) return;
    const Size* axes;
    check(call(GetTensorElementTypeAndShapeDataReference, value, &type, &axes, &rank));
    require(rank <= 4, "a tensor has more than four axes");
    std::copy_n(axes, rank, shape);
    check(call(GetTensorMutableData, value, &data));
  }

  Size count() const {
    Size total = 1;
    for (size_t axis = 0; axis < rank; ++axis) total *= shape[axis];
    return total;
  }

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

// A node's attributes and constant inputs. It is valid only in the kernel's constructor.
struct Node {
  const void* info;

  Size integer(const char* name) const {
    Size value;
    check(call(KernelInfoGetAttribute_int64, info, name, &value));
    return value;
  }

  // An attribute that a node may leave out.
  Size integer(const char* name, Size otherwise) const {
    Size value;
    void* status = call(KernelInfoGetAttribute_int64, info, name, &value);
    if (status) call<void>(ReleaseStatus, status);
    return status ? otherwise : value;
  }

  std::string input_name(size_t index) const {
    size_t size = 0;  // with the final null
    check(call(KernelInfo_GetInputName, info, index, static_cast<char*>(nullptr), &size));
    std::string name(size, 0);
    check(call(KernelInfo_GetInputName, info, index, name.data(), &size));
    return name.c_str();
  }

  float real(const char* name) const {
    float value;
    check(call(KernelInfoGetAttribute_float, info, name, &value));
    return value;
  }

  Tensor constant(size_t index) const {
    int found;
    void* value;
    check(call(KernelInfoGetConstantInput_tensor, info, index, &found, &value));
    require(found, "the weights are not constant");
    return Tensor(value);
  }
};

// The inputs, outputs and thread pool of one run of a node.
struct Run {
  void* context;

  Tensor input(size_t index) const {
    size_t count;
    void* value = nullptr;
    check(call(KernelContext_GetInputCount, context, &count));
    if (index < count) check(call(KernelContext_GetInput, context, index, &value));
    return Tensor(value);
  }

  template <class T>
  T* output(size_t index, const Size* shape, size_t rank) const {
    void *value, *data;
    check(call(KernelContext_GetOutput, context, index, shape, rank, &value));
    check(call(GetTensorMutableData, value, &data));
    return static_cast<T*>(data);
  }

  // Calls task(0) to task(count - 1) on the session's threads.
  template <class Task>
  void parallel_for(Size count, Task task) const {
    std::atomic<bool> failed = false;
    auto guarded = [&](Size index) {
      try {
        task(index);
      } catch (const std::bad_alloc&) {
        failed = true;
      }
    };
    void (*entry)(void*, size_t) = [](void* self, size_t index) { (*static_cast<decltype(guarded)*>(self))(index); };
    if (count) check(call(KernelContext_ParallelFor, context, entry, size_t(count), size_t(0), &guarded));
    if (failed) throw std::bad_alloc();
  }
};

struct Port {
  Type type;
  bool optional = false;
};

// The layout of OrtCustomOp, filled in for a kernel class.
// The class has NAME, INPUTS, OUTPUTS, a constructor from a Node, and run().
template <class Kernel>
struct Operator {
  using Self = const void*;

  uint32_t version = VERSION;
  void* older_create = nullptr;
  const char* (*name)(Self) = [](Self) { return Kernel::NAME; };
  const char* (*provider)(Self) = [](Self) { return "CPUExecutionProvider"; };
  int (*input_type)(Self, size_t) = [](Self, size_t index) -> int { return Kernel::INPUTS[index].type; };
  size_t (*input_count)(Self) = [](Self) { return std::size(Kernel::INPUTS); };
  int (*output_type)(Self, size_t) = [](Self, size_t index) -> int { return Kernel::OUTPUTS[index]; };
  size_t (*output_count)(Self) = [](Self) { return std::size(Kernel::OUTPUTS); };
  void* older_compute = nullptr;
  void (*destroy)(void*) = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  int (*input_optional)(Self, size_t) = [](Self, size_t index) -> int { return Kernel::INPUTS[index].optional; };
  int (*output_optional)(Self, size_t) = [](Self, size_t) { return 0; };
  int (*input_memory)(Self, size_t) = [](Self, size_t) { return 0; };
  void* variadic[4] = {};
  void* (*create)(Self, const void*, const void*, void**) = [](Self, const void*, const void* info, void** kernel) {
    return status_of([&] { *kernel = new Kernel(Node{info}); });
  };
  void* (*compute)(void*, void*) = [](void* kernel, void* context) {
    return status_of([&] { static_cast<const Kernel*>(kernel)->run(Run{context}); });
  };
  void* infer_shapes = nullptr;
  int (*first_opset)(Self) = [](Self) { return 1; };
  int (*last_opset)(Self) = [](Self) { return 1; };
  void* aliases[4] = {};
};

}  // namespace ort
