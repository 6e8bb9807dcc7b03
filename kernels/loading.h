// What the kernels and runtime/packed.py tell each other while a session is being opened.
#pragma once

#include <functional>
#include <mutex>
#include <string>

#include "memory.h"
#include "ort.h"

// One matrix of weights, in the layout that this build multiplies. runtime/packed.py repeats these fields.
struct PackedMatrix {
  const char* name;  // the same for two matrices only if their packed forms are
  Size bytes;
  const void* data;  // the loader sets this to where it has mapped the packed form
  void (*pack)(const PackedMatrix*, void* zeros);
  PackedMatrix* next;
};

struct Loading {
  Size threads;  // of the session
  PackedMatrix* matrices;  // a list, to which each kernel adds its own
};

inline thread_local Loading* loading = nullptr;  // null in a session that Foveal's runtime did not open

inline Size session_threads() { return loading ? loading->threads : 1; }

// Weights that the loader maps from its cache. If it does not, they are packed in memory when they are first used.
class PackedWeights : PackedMatrix {
 public:
  void describe(std::string matrix_name, Size words, std::function<void(uint32_t*)> pack_into) {
    own_name = std::move(matrix_name), packer = std::move(pack_into);
    name = own_name.c_str(), bytes = 4 * words, data = nullptr;
    pack = [](const PackedMatrix* self, void* zeros) {
      static_cast<const PackedWeights*>(self)->packer(static_cast<uint32_t*>(zeros));
    };
    if (loading) next = loading->matrices, loading->matrices = this;
  }

  const uint32_t* words() const {
    if (data) return static_cast<const uint32_t*>(data);
    const std::lock_guard<std::mutex> locked(packing);
    if (!in_memory.start()) {
      in_memory = Block(bytes);
      std::memset(in_memory.start(), 0, bytes);
      pack(this, in_memory.start());
    }
    return reinterpret_cast<const uint32_t*>(in_memory.start());
  }

 private:
  std::string own_name;
  std::function<void(uint32_t*)> packer;
  mutable std::mutex packing;
  mutable Block in_memory;
};
