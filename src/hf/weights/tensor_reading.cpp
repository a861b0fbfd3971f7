#include <algorithm>
#include <utility>

#include "backend/host_tasks.h"
#include "core/error.h"
#include "core/interruption.h"
#include "hf/weights/tensor_files.h"
#include "io/checksum.h"
#include "io/limits.h"

namespace turnout {
namespace {

constexpr Index kReadElements = Index{1} << 16;
// A task fills at least a huge page's worth. Threads that fault on one page would each clear one.
constexpr Index kTaskElements = Index{1} << 20;
constexpr Index kTasksPerThread = 16;  // In a round, after which the progress bar moves.

Index owned_bytes(const StoredTensor& tensor, Index rank, Range stretch) {
  const Range offsets{tensor.offset + stretch.first, stretch.count};
  return tensor.parameter->placement.owned_among(rank, offsets).count *
         size_of(tensor.owned.dtype());
}

// Only a GPU's own thread may copy to it, a codec reads what another tensor wrote, and transposing
// would take room for a whole matrix on each thread.
bool suits_any_thread(const StoredTensor& tensor) {
  return tensor.owned.device() == Device::cpu && !tensor.codec && tensor.transposed.ndim() == 0;
}

// `fill_owned` for a stretch of the tensor's elements.
void fill_stretch(const StoredTensor& tensor, Index rank, Range stretch, const ValueReader& read) {
  const Parameter& parameter = *tensor.parameter;
  const Box stored = parameter.placement.stored(rank);
  std::vector<float> values, staged;
  for (Index at = stretch.first; at < stretch.end(); at += kReadElements) {
    const Range piece{tensor.offset + at, std::min(kReadElements, stretch.end() - at)};
    const Range wanted = parameter.placement.owned_among(rank, piece);
    if (wanted.count == 0) continue;
    check_interruption();
    values.resize(piece.count);
    read(at, values);
    const Tensor target = tensor.owned.slice(0, wanted.first - parameter.owned.first, wanted.count);
    const bool is_staged = target.device() != Device::cpu;
    if (is_staged) staged.resize(wanted.count);
    const Tensor filled =
        is_staged ? Tensor(staged.data(), target.dtype(), target.shape()) : target;
    if (is_staged && tensor.codec) parameter.backend->download(target, filled);
    stored.for_each_run(wanted, [&](Range run, Index offset) {
      const auto from = std::span(values).subspan(offset - piece.first, run.count);
      const Index position = run.first - wanted.first;
      if (tensor.codec) {
        const auto codes = std::span(filled.data<std::uint16_t>() + position, run.count);
        std::ranges::transform(codes, from, codes.begin(), tensor.codec->with);
      } else if (filled.dtype() == DType::f32) {
        std::ranges::copy(from, filled.data<float>() + position);
      } else {
        std::ranges::transform(from, filled.data<Bf16>() + position,
                               [](float value) { return Bf16::round(value); });
      }
    });
    if (is_staged) parameter.backend->upload(filled, target);
  }
}

}  // namespace

// It goes by bands of rows, whose cache lines last until all their elements are used.
void transpose(std::span<float> values, Index rows, Index columns) {
  constexpr Index kBand = 16;
  const std::vector<float> before(values.begin(), values.end());
  for (Index top = 0; top < rows; top += kBand) {
    for (Index column = 0; column < columns; ++column) {
      for (Index row = top; row < std::min(top + kBand, rows); ++row)
        values[column * rows + row] = before[row * columns + column];
    }
  }
}

TensorValues::TensorValues(const SafetensorsReader& file, const QuantizedTensor* quantized,
                           StoredTensor tensor)
    : file_(&file), quantized_(quantized), tensor_(std::move(tensor)) {
  if (quantized == nullptr) {
    file.check(tensor_.name, tensor_.shape);
  } else if (quantized->shape() != tensor_.shape) {
    refuse("{}: {} has shape {}, but config.json calls for {}; use the config it was saved with",
           file.file().path().string(), tensor_.name, quantized->shape().to_string(),
           tensor_.shape.to_string());
  }
}

void TensorValues::read_as_stored(Index first, std::span<float> values) const {
  quantized_ != nullptr ? quantized_->read(first, values)
                        : file_->read(tensor_.name, first, values);
}

void TensorValues::read(Index first, std::span<float> values) {
  if (tensor_.transposed.ndim() == 0) return read_as_stored(first, values);
  const Index size = tensor_.transposed.elements();
  read_by_blocks(size, first, values, [&](Index number, Index at, std::span<float> part) {
    if (std::exchange(matrix_number_, number) != number) {
      matrix_.resize(size);
      read_as_stored(number * size, matrix_);
      transpose(matrix_, tensor_.transposed[1], tensor_.transposed[0]);
    }
    std::copy_n(matrix_.begin() + at, part.size(), part.begin());
  });
}

bool TensorFiles::exist(const Path& folder, std::string_view stem) {
  return std::filesystem::exists(single_file(folder, stem)) ||
         std::filesystem::exists(index_file(folder, stem));
}

TensorFiles::TensorFiles(const Path& folder, std::string_view stem,
                         const std::optional<QuantFormat>& format)
    : folder_(folder) {
  if (std::filesystem::exists(single_file(folder, stem))) {
    add_file(single_file(folder, stem));
  } else {
    for (const std::string& shard : shards_in_index(index_file(folder, stem)))
      add_file(folder / shard);
  }
  if (format) quantized_ = QuantizedTensor::take_from(file_of_, *format);
}

const QuantizedTensor* TensorFiles::find_quantized(const std::string& name) const {
  const auto found = quantized_.find(name);
  return found == quantized_.end() ? nullptr : &found->second;
}

void TensorFiles::add_file(const Path& path) {
  files_.push_back(std::make_unique<SafetensorsReader>(path));
  for (const auto& [name, entry] : files_.back()->entries()) {
    require(file_of_.emplace(name, files_.back().get()).second,
            "{}: {} is also in another shard; download the model again", path.native(), name);
  }
  require(std::ssize(file_of_) <= kMostTensors, "{}: it has more tensors than the limit of {}",
          folder_.string(), kMostTensors);
}

std::vector<Index> TensorFiles::shape_of(const std::string& name) const {
  if (const QuantizedTensor* tensor = find_quantized(name))
    return {tensor->shape().begin(), tensor->shape().end()};
  return file_of_.contains(name) ? file_of_.at(name)->entries().at(name).shape
                                 : std::vector<Index>();
}

TensorValues TensorFiles::values(const StoredTensor& tensor) const {
  require(file_of_.contains(tensor.name), "{}: the tensor {} is missing; copy the files again",
          folder_.string(), tensor.name);
  return {*file_of_.at(tensor.name), find_quantized(tensor.name), tensor};
}

void TensorFiles::read(const StoredTensor& tensor, Index rank) const {
  fill_owned(tensor, rank, std::bind_front(&TensorValues::read, values(tensor)));
}

// Most of the time goes to the first touch of each page, which the threads therefore share too.
void TensorFiles::read(const Context& host, std::span<const StoredTensor> tensors,
                       Index rank) const {
  Index bytes = 0;
  for (const StoredTensor& tensor : tensors)
    bytes += owned_bytes(tensor, rank, {0, tensor.shape.elements()});
  ProgressBar bar("loading", bytes, ProgressUnit::bytes);

  std::vector<std::pair<const StoredTensor*, Range>> round;
  const auto finish_round = [&] {
    run_host_tasks(host, std::ssize(round), [&](Index task) {
      const auto& [tensor, stretch] = round[task];
      fill_stretch(*tensor, rank, stretch, std::bind_front(&TensorValues::read, values(*tensor)));
    });
    for (const auto& [tensor, stretch] : round) bar.advance(owned_bytes(*tensor, rank, stretch));
    round.clear();
    check_interruption();
  };
  for (const StoredTensor& tensor : tensors) {
    const Index elements = tensor.shape.elements();
    if (!suits_any_thread(tensor)) {
      read(tensor, rank);
      bar.advance(owned_bytes(tensor, rank, {0, elements}));
      continue;
    }
    for (Index at = 0; at < elements; at += kTaskElements) {
      round.emplace_back(&tensor, Range{at, std::min(kTaskElements, elements - at)});
      if (std::ssize(round) == kTasksPerThread * host.threads()) finish_round();
    }
  }
  finish_round();
}

void for_each_piece(Index elements, const ValueReader& visit) {
  std::vector<float> values;
  for (Index at = 0; at < elements; at += kReadElements) {
    check_interruption();
    values.resize(std::min(kReadElements, elements - at));
    visit(at, values);
  }
}

void fill_owned(const StoredTensor& tensor, Index rank, const ValueReader& read) {
  fill_stretch(tensor, rank, {0, tensor.shape.elements()}, read);
}

std::optional<StoredType> TensorFiles::type_of(const std::string& name) const {
  if (quantized_.contains(name)) return std::nullopt;
  return stored_type_named(file_of_.at(name)->entries().at(name).dtype);
}

StoredType TensorFiles::dominant_type() const {
  std::array<Index, kStoredTypes.size()> elements{};
  for (const auto& [name, reader] : file_of_) {
    if (const auto type = type_of(name))
      elements[static_cast<int>(*type)] += reader->entries().at(name).bytes / size_of(*type);
  }
  return kStoredTypes[std::ranges::max_element(elements) - elements.begin()].type;
}

bool TensorFiles::has_changed() const {
  return std::ranges::any_of(files_, [](const auto& each) { return each->file().has_changed(); });
}

void TensorFiles::require_unchanged() const {
  for (const auto& reader : files_) {
    require(!reader->file().has_changed(),
            "{}: it changed while it was in use; restore it, and run the command again",
            reader->file().path().string());
  }
}

Fingerprint TensorFiles::fingerprint() const {
  constexpr Index kSampleBytes = 4096;
  std::map<std::string_view, const SafetensorsReader*> as_stored;
  for (const auto& reader : files_) {
    for (const auto& [name, entry] : reader->entries()) as_stored.emplace(name, reader.get());
  }
  Checksum checksum;
  for (const auto& [name, reader] : as_stored) {
    const auto& entry = reader->entries().at(std::string(name));
    checksum.add(name).add(entry.bytes);
    checksum.add(reader->file().read_up_to(entry.offset, std::min(entry.bytes, kSampleBytes)));
  }
  std::uint64_t sum = 0;
  for (const auto& reader : files_) sum += reader->content_sum();
  return {checksum.hex(), fmt::format("{:016x}", sum)};
}

}  // namespace turnout
