#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/tensor.h"
#include "io/files.h"

namespace turnout {

/// A safetensors file whose header has been checked against its size.
class SafetensorsReader {
 public:
  struct Entry {
    std::string dtype;
    std::vector<Index> shape;
    Index offset = 0, bytes = 0;
  };

  explicit SafetensorsReader(const Path& path);

  const InputFile& file() const { return file_; }
  const std::map<std::string, Entry>& entries() const { return entries_; }

  /// Converts F32, BF16 or F16 into the contiguous `target`. Refuses a missing tensor, another
  /// shape, and values that are not finite.
  void read(const std::string& name, const Tensor& target) const;

 private:
  InputFile file_;
  std::map<std::string, Entry> entries_;
};

struct NamedTensor {
  std::string name;
  Tensor tensor;  // Contiguous f32.
  bool stays_f32 = false;
};

/// Writes and syncs, converting a piece at a time. Throws rather than write a non-finite value.
void write_safetensors(const Path& path, std::span<const NamedTensor> tensors, DType dtype);

}  // namespace turnout
