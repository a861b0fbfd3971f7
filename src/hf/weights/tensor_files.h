#pragma once

#include <algorithm>
#include <functional>

#include "comm/communicator.h"
#include "hf/weights/quantized_tensor.h"
#include "hf/weights/shard_index.h"
#include "io/fingerprint.h"
#include "io/safetensors.h"
#include "nn/parameter.h"
#include "ops/context.h"

// Tensors that are spread over ranks, in safetensors files that know nothing of ranks.

namespace turnout {

/// Fills values of one parameter, from an offset on.
using ValueReader = std::function<void(Index, std::span<float>)>;

/// A tensor on disk: a run of the elements of a parameter, or of something laid out like one.
struct StoredTensor {
  std::string name;
  Shape shape;
  const Parameter* parameter;  // Null for one that is only copied.
  Tensor owned;                // This rank's part of the whole parameter, as its master is.
  Index offset = 0;            // Within the parameter.
  /// If set, memory has matrices of this shape end to end, and the disk has each one transposed.
  Shape transposed{};
  /// If set, it gives the values to write, which no rank holds.
  ValueReader produce{};
  std::optional<StoredType> type{};  // If it is not to be written in the file's usual one.
  /// If set, the bytes of that file's tensor of this name are written, and `shape` counts them.
  const SafetensorsReader* copied_from = nullptr;
  std::optional<FieldCodec> codec{};  // If set, `owned` is u16, and holds the values as a field.
  /// If set, writing takes this range of `owned` from it. The result is on the host, and may be in
  /// the buffer.
  std::function<Tensor(Range, std::vector<std::byte>&)> read_owned{};

  bool is_held_by_ranks() const { return !produce && copied_from == nullptr; }
};

/// Makes the chosen parameters' tensors take their values from readers, one alive at a time.
void produce_from(std::vector<StoredTensor>& tensors, FunctionRef<bool(const Parameter&)> is_chosen,
                  const std::function<ValueReader(const Parameter&)>& reader_of);

/// Cuts `elements` into chunks, and visits each with its offset and a buffer of its size.
void for_each_piece(Index elements, const ValueReader& visit);

/// Fills what the rank owns of a tensor. `read` gets offsets within the tensor.
void fill_owned(const StoredTensor& tensor, Index rank, const ValueReader& read);

/// Transposes a matrix of this shape.
void transpose(std::span<float> values, Index rows, Index columns);

/// Splits a read of `values`, from `first` on, among blocks of `size` that lie end to end.
/// `read` gets a block's number, an offset in it, and the values to fill from there.
template <class Read>
void read_by_blocks(Index size, Index first, std::span<float> values, const Read& read) {
  while (!values.empty()) {
    const Index count = std::min(size - first % size, std::ssize(values));
    read(first / size, first % size, values.first(count));
    first += count;
    values = values.subspan(count);
  }
}

/// Reads a stored tensor in the order that it has in memory.
class TensorValues {
 public:
  /// Checks the tensor's entry. `quantized` is null unless the file has it so.
  TensorValues(const SafetensorsReader& file, const QuantizedTensor* quantized,
               StoredTensor tensor);
  void read(Index first, std::span<float> values);

 private:
  void read_as_stored(Index first, std::span<float> values) const;

  const SafetensorsReader* file_;
  const QuantizedTensor* quantized_;
  StoredTensor tensor_;
  std::vector<float> matrix_;  // The last transposed one that was read.
  Index matrix_number_ = -1;
};

class TensorFiles {
 public:
  static bool exist(const Path& folder, std::string_view stem);
  /// With a format, the codes and scales of a quantised tensor appear as that one tensor.
  TensorFiles(const Path& folder, std::string_view stem,
              const std::optional<QuantFormat>& format = {});

  const FileOfTensor& names() const { return file_of_; }
  const std::map<std::string, QuantizedTensor>& quantized() const { return quantized_; }
  /// Null unless the tensor is there, and quantised.
  const QuantizedTensor* find_quantized(const std::string& name) const;
  /// Empty if there is no such tensor.
  std::vector<Index> shape_of(const std::string& name) const;
  /// Refuses a tensor that is missing, or has another shape or an unusable type.
  void check(const StoredTensor& tensor) const { values(tensor); }
  TensorValues values(const StoredTensor& tensor) const;
  /// Checks the whole tensor's entry, and reads only what the rank owns.
  void read(const StoredTensor& tensor, Index rank) const;
  /// The same on the threads of `host`, which is on the CPU, with a progress bar. Tensors that
  /// share their memory through a codec are read in the order given.
  void read(const Context& host, std::span<const StoredTensor> tensors, Index rank) const;

  /// Unset for a quantised tensor, and for a type that is not a float's.
  std::optional<StoredType> type_of(const std::string& name) const;
  /// The type of the most elements.
  StoredType dominant_type() const;
  /// Whether the size or the time of some file is no longer what it was.
  bool has_changed() const;
  void require_unchanged() const;
  /// The sampled part is from names, sizes and the first 4 KiB of each tensor.
  Fingerprint fingerprint() const;

 private:
  void add_file(const Path& path);

  Path folder_;
  std::vector<std::unique_ptr<SafetensorsReader>> files_;
  FileOfTensor file_of_;
  std::map<std::string, QuantizedTensor> quantized_;
};

constexpr Index kShardBytes = 5'000'000'000;

struct WrittenFile {
  Index rank;            // The one that wrote it.
  std::string checksum;  // Only that rank has it.
};
/// By the files' names.
using Writers = std::map<std::string, WrittenFile>;

/// Collective. Shards of about `shard_bytes` are dealt out to the ranks, and each is sent its
/// shard's values a few megabytes at a time. In the background they bypass the page cache.
Writers write_tensor_files(Communicator& comm, const Path& folder, std::string_view stem,
                           const std::vector<StoredTensor>& tensors, StoredType type,
                           Index shard_bytes = kShardBytes);

}  // namespace turnout
