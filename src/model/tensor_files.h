#pragma once

#include "comm/communicator.h"
#include "io/safetensors.h"
#include "model/parameter.h"

// Tensors that are spread over ranks, in safetensors files that know nothing of ranks:
// STEM.safetensors, or the shards that STEM.safetensors.index.json lists.

namespace turnout {

/// A tensor on disk: a run of the elements of a parameter, or of something laid out like one.
struct StoredTensor {
  std::string name;
  Shape shape;
  const Parameter* parameter;
  Tensor owned;      // This rank's part of the whole parameter, as its master is.
  Index offset = 0;  // Within the parameter.
};

class TensorFiles {
 public:
  static bool exist(const Path& folder, std::string_view stem);
  TensorFiles(const Path& folder, std::string_view stem);

  /// The file that has each tensor.
  const std::map<std::string, const SafetensorsReader*>& names() const { return file_of_; }
  /// Checks the whole tensor's entry, and reads only what the rank owns.
  void read(const StoredTensor& tensor, Index rank) const;

 private:
  void add_file(const Path& path);

  Path folder_;
  std::vector<std::unique_ptr<SafetensorsReader>> files_;
  std::map<std::string, const SafetensorsReader*> file_of_;
};

constexpr Index kShardBytes = 5'000'000'000;

/// A file, and the rank that wrote it.
using Writers = std::map<std::string, Index>;

/// Collective. Shards of about `shard_bytes` are dealt out to the ranks, and each is sent its
/// shard's values a few megabytes at a time. `owned` must be f32.
Writers write_tensor_files(Communicator& comm, const Path& folder, std::string_view stem,
                           const std::vector<StoredTensor>& tensors, DType dtype,
                           Index shard_bytes = kShardBytes);

}  // namespace turnout
