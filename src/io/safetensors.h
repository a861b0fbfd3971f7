#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/tensor.h"
#include "io/files.h"
#include "io/stored_type.h"
#include "io/streamed_file.h"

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

  /// Refuses a missing tensor, another shape, and any type but F32, BF16 and F16.
  void check(const std::string& name, const Shape& shape) const;
  /// Elements from `first` on, of a tensor that has been checked. Refuses any that is not finite.
  void read(const std::string& name, Index first, std::span<float> values) const;

  /// The sum of a hash of each whole tensor, so it does not depend on how tensors are sharded.
  std::uint64_t content_sum() const;

 private:
  InputFile file_;
  std::map<std::string, Entry> entries_;
};

/// Writes a safetensors file from front to back.
class SafetensorsWriter {
 public:
  struct Entry {
    std::string name;
    Shape shape;
    StoredType type;
    /// If set, the tensor is a copy of this one's bytes, with its shape and type.
    const SafetensorsReader::Entry* original = nullptr;

    Index bytes() const {
      return original != nullptr ? original->bytes : shape.elements() * size_of(type);
    }
  };

  SafetensorsWriter(const Path& path, const std::vector<Entry>& entries,
                    PageCache cache = PageCache::used);

  /// The next values, which belong to `entry`. Throws rather than write one that is not finite
  /// in its type.
  void append(const Entry& entry, std::span<const float> values);
  void append_bytes(std::string_view bytes);
  /// Syncs, and returns the file's checksum.
  std::string finish();

 private:
  void write(const void* data, Index bytes);

  StreamedFile file_;
  Index bytes_left_ = 0;
  std::vector<std::uint16_t> halves_;
};

}  // namespace turnout
