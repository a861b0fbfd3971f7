#include "io/safetensors.h"

#include <fmt/ranges.h>
#include <hwy/base.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/error.h"
#include "io/cache.h"
#include "io/checksum.h"
#include "io/json.h"
#include "io/plain_text.h"

namespace turnout {
namespace {

static_assert(std::endian::native == std::endian::little, "the file formats are little-endian");

constexpr Index kLengthBytes = 8;

bool is_list_of_counts(const Json& value) {
  return value.is_array() && std::ranges::all_of(value, [](const Json& item) {
           return is_integer_within(item, 0, Index{1} << 60);
         });
}

SafetensorsReader::Entry parse_entry(const Path& path, const std::string& name, const Json& entry) {
  require(std::ssize(name) <= kLongestName,
          "{}: the tensor name {:.80}... is longer than the limit of {} bytes", path.native(), name,
          kLongestName);
  const Json missing;
  const auto field = [&](const char* key) -> const Json& {
    return entry.contains(key) ? entry[key] : missing;
  };
  const Json& range = field("data_offsets");
  if (!field("dtype").is_string() || !is_list_of_counts(field("shape")) ||
      !is_list_of_counts(range) || range.size() != 2 || range[0] > range[1]) {
    refuse("{}: the header's entry for {} is malformed; save or download the file again",
           path.string(), name);
  }
  require(std::ssize(field("shape")) <= kMostDimensions,
          "{}: {} has {} dimensions, above the limit of {}", path.native(), name,
          field("shape").size(), kMostDimensions);
  return {field("dtype"), field("shape"), range[0], range[1].get<Index>() - range[0].get<Index>()};
}

// The format allows no gap and no overlap.
void check_coverage(const InputFile& file, std::vector<std::pair<Index, Index>> ranges,
                    Index start) {
  std::ranges::sort(ranges);
  for (const auto& [offset, bytes] : ranges) {
    require(offset == start, "{}: its tensors overlap or leave gaps; save or download it again",
            file.path().string());
    start += bytes;
  }
  require(start == file.size(),
          "{}: it has {} bytes but its header describes {}, so it is {}; "
          "copy or download it again",
          file.path().string(), file.size(), start, start > file.size() ? "truncated" : "damaged");
}

bool all_finite(std::span<const float> values) {
  int infinite = 0;
  for (const float value : values) infinite |= static_cast<int>(!std::isfinite(value));
  return infinite == 0;
}

}  // namespace

SafetensorsReader::SafetensorsReader(const Path& path) : file_(path) {
  const std::string opening = file_.read_up_to(0, 32);
  if (opening.starts_with("version ")) require_plain_text(opening, path);
  Index length = 0;
  file_.read(0, kLengthBytes, &length);
  require(length > 0 && length <= file_.size() - kLengthBytes,
          "{}: it is truncated, or not a safetensors file; copy or download it again",
          path.string());
  require(length <= kHeaderLimits.bytes, "{}: its header has {} bytes, above the limit of {}",
          path.string(), length, kHeaderLimits.bytes);
  const Json header =
      parse_json_object(file_.read_up_to(kLengthBytes, length), path, kHeaderLimits);

  std::vector<std::pair<Index, Index>> ranges;
  for (const auto& [name, value] : header.items()) {
    if (name == "__metadata__") continue;
    Entry& entry = entries_[name] = parse_entry(path, name, value);
    entry.offset += kLengthBytes + length;
    ranges.emplace_back(entry.offset, entry.bytes);
  }
  check_coverage(file_, std::move(ranges), kLengthBytes + length);
}

void SafetensorsReader::check(const std::string& name, const Shape& shape) const {
  const std::string path = file_.path().string();
  require(entries_.contains(name), "{}: the tensor {} is missing; copy the file again", path, name);
  const Entry& entry = entries_.at(name);
  require(std::ranges::equal(entry.shape, shape),
          "{}: {} has shape [{}], but config.json calls for {}; use the config it was saved with",
          path, name, fmt::join(entry.shape, ", "), shape.to_string());
  const bool is_f32 = entry.dtype == "F32";
  require(is_f32 || entry.dtype == "F16" || entry.dtype == "BF16",
          "{}: {} is stored as {:.40}; use weights in F32, BF16 or F16, or a config.json whose "
          "quantization_config describes them",
          path, name, entry.dtype);
  require(entry.bytes == shape.elements() * (is_f32 ? 4 : 2),
          "{}: the size of {} does not match its shape; save the file again", path, name);
}

void SafetensorsReader::read(const std::string& name, Index first, std::span<float> values) const {
  const Entry& entry = entries_.at(name);
  const Index count = std::ssize(values);
  if (entry.dtype == "F32") {
    file_.read(entry.offset + 4 * first, 4 * count, values.data());
  } else {
    const bool is_f16 = entry.dtype == "F16";
    std::vector<std::uint16_t> halves(count);
    file_.read(entry.offset + 2 * first, 2 * count, halves.data());
    if (is_f16) {
      std::ranges::transform(halves, values.begin(), [](std::uint16_t bits) {
        return hwy::F32FromF16(hwy::BitCastScalar<hwy::float16_t>(bits));
      });
    } else {
      std::ranges::transform(halves, values.begin(),
                             [](std::uint16_t bits) { return Bf16{bits}.widen(); });
    }
  }
  require(all_finite(values), "{}: {} holds NaN or infinity; use an undamaged copy",
          file_.path().native(), name);
}

std::uint64_t SafetensorsReader::content_sum() const {
  const std::string hex = remembered_hash(file_.path(), "tensors", [&] {
    ProgressBar bar("hashing " + file_.path().filename().string(), file_.size(),
                    ProgressUnit::bytes);
    std::uint64_t sum = 0;
    for (const auto& [name, entry] : entries_) {
      sum += Checksum()
                 .add(name)
                 .add(entry.dtype)
                 .add_range(file_, entry.offset, entry.bytes, &bar)
                 .value();
    }
    return fmt::format("{:016x}", sum);
  });
  return std::stoull(hex, nullptr, 16);
}

SafetensorsWriter::SafetensorsWriter(const Path& path, const std::vector<Entry>& entries,
                                     PageCache cache)
    : file_(path, cache) {
  Json header = {{"__metadata__", {{"format", "pt"}}}};
  for (const Entry& entry : entries) {
    const SafetensorsReader::Entry* original = entry.original;
    header[entry.name] = {
        {"dtype", original != nullptr ? original->dtype : names_of(entry.type).safetensors},
        {"shape", original != nullptr ? original->shape
                                      : std::vector(entry.shape.begin(), entry.shape.end())},
        {"data_offsets", {bytes_left_, bytes_left_ + entry.bytes()}}};
    bytes_left_ += entry.bytes();
  }
  std::string text = header.dump();
  const Index length = round_up(std::ssize(text), 8);
  text.resize(length, ' ');
  write(&length, kLengthBytes);
  file_.write(text);
}

void SafetensorsWriter::write(const void* data, Index bytes) {
  file_.write({static_cast<const char*>(data), static_cast<std::size_t>(bytes)});
}

void SafetensorsWriter::append(const Entry& entry, std::span<const float> values) {
  if (!all_finite(values)) {
    throw std::runtime_error(entry.name + " is no longer finite, so it was not saved; earlier " +
                             "checkpoints are intact. Lower optimizer.lr and run again");
  }
  const Index bytes = std::ssize(values) * size_of(entry.type);
  bytes_left_ -= bytes;
  if (entry.type == StoredType::f32) return write(values.data(), bytes);
  halves_.resize(values.size());
  if (entry.type == StoredType::bf16) {
    std::ranges::transform(values, halves_.begin(),
                           [](float value) { return Bf16::round(value).bits; });
  } else {
    constexpr float kLargestF16 = 65504;
    require(std::ranges::all_of(values, [](float value) { return std::abs(value) <= kLargestF16; }),
            "{} is too large for f16; set save_dtype to bf16 or f32", entry.name);
    std::ranges::transform(values, halves_.begin(), [](float value) {
      return hwy::BitCastScalar<std::uint16_t>(hwy::F16FromF32(value));
    });
  }
  write(halves_.data(), bytes);
}

void SafetensorsWriter::append_bytes(std::string_view bytes) {
  bytes_left_ -= std::ssize(bytes);
  file_.write(bytes);
}

std::string SafetensorsWriter::finish() {
  expect(bytes_left_ == 0);
  return file_.finish();
}

}  // namespace turnout
