#include "io/safetensors.h"

#include <fmt/ranges.h>
#include <hwy/base.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/error.h"
#include "io/json.h"
#include "io/text.h"

namespace turnout {
namespace {

static_assert(std::endian::native == std::endian::little, "the file formats are little-endian");

constexpr Index kLengthBytes = 8;
constexpr Index kLargestHeader = 100'000'000;  // The format's own limit.
constexpr Index kPieceElements = Index{1} << 16;

bool is_list_of_counts(const Json& value) {
  return value.is_array() && std::ranges::all_of(value, [](const Json& item) {
           return item.is_number_unsigned() && item.get<std::uint64_t>() < std::uint64_t{1} << 60;
         });
}

SafetensorsReader::Entry parse_entry(const Path& path, const std::string& name, const Json& entry) {
  const auto field = [&](const char* key) { return entry.contains(key) ? entry[key] : Json(); };
  const Json range = field("data_offsets");
  if (!field("dtype").is_string() || !is_list_of_counts(field("shape")) ||
      !is_list_of_counts(range) || range.size() != 2 || range[0] > range[1]) {
    refuse("{}: the header's entry for {} is malformed; save or download the file again",
           path.string(), name);
  }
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
  require(length > 0 && length <= kLargestHeader && length <= file_.size() - kLengthBytes,
          "{}: it is truncated, or not a safetensors file; copy or download it again",
          path.string());
  const Json header = parse_json_object(file_.read_up_to(kLengthBytes, length), path);

  std::vector<std::pair<Index, Index>> ranges;
  for (const auto& [name, value] : header.items()) {
    if (name == "__metadata__") continue;
    Entry& entry = entries_[name] = parse_entry(path, name, value);
    entry.offset += kLengthBytes + length;
    ranges.emplace_back(entry.offset, entry.bytes);
  }
  check_coverage(file_, std::move(ranges), kLengthBytes + length);
}

void SafetensorsReader::read(const std::string& name, const Tensor& target) const {
  const std::string path = file_.path().string();
  require(entries_.contains(name), "{}: the tensor {} is missing; copy the file again", path, name);
  const Entry& entry = entries_.at(name);
  require(std::ranges::equal(entry.shape, target.shape()),
          "{}: {} has shape [{}], but config.json calls for {}; use the config it was saved with",
          path, name, fmt::join(entry.shape, ", "), target.shape().to_string());
  const bool is_f32 = entry.dtype == "F32";
  const bool is_f16 = entry.dtype == "F16";
  require(is_f32 || is_f16 || entry.dtype == "BF16",
          "{}: {} is stored as {}; use weights in F32, BF16 or F16", path, name, entry.dtype);
  require(entry.bytes == target.elements() * (is_f32 ? 4 : 2),
          "{}: the size of {} does not match its shape; save the file again", path, name);
  expect(target.is_contiguous());

  std::vector<float> values;
  std::vector<std::uint16_t> halves;
  for (Index first = 0; first < target.elements(); first += kPieceElements) {
    const Index count = std::min(kPieceElements, target.elements() - first);
    values.resize(count);
    if (is_f32) {
      file_.read(entry.offset + 4 * first, 4 * count, values.data());
    } else {
      halves.resize(count);
      file_.read(entry.offset + 2 * first, 2 * count, halves.data());
      std::ranges::transform(halves, values.begin(), [&](std::uint16_t bits) {
        return is_f16 ? hwy::F32FromF16(hwy::BitCastScalar<hwy::float16_t>(bits))
                      : Bf16{bits}.widen();
      });
    }
    require(all_finite(values), "{}: {} holds NaN or infinity; use an undamaged copy", path, name);
    if (target.dtype() == DType::f32) {
      std::ranges::copy(values, target.data<float>() + first);
    } else {
      std::ranges::transform(values, target.data<Bf16>() + first, Bf16::round);
    }
  }
}

void write_safetensors(const Path& path, std::span<const NamedTensor> tensors, DType dtype) {
  Json header = {{"__metadata__", {{"format", "pt"}}}};
  Index offset = 0;
  for (const auto& [name, tensor, stays_f32] : tensors) {
    expect(tensor.dtype() == DType::f32 && tensor.is_contiguous());
    const DType stored = stays_f32 ? DType::f32 : dtype;
    const Index end = offset + tensor.elements() * size_of(stored);
    header[name] = {{"dtype", stored == DType::f32 ? "F32" : "BF16"},
                    {"shape", std::vector(tensor.shape().begin(), tensor.shape().end())},
                    {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string text = header.dump();
  const Index length = round_up(std::ssize(text), 8);
  text.resize(length, ' ');

  OutputFile file(path);
  const auto write = [&](const void* data, Index bytes) {
    file.write({static_cast<const char*>(data), static_cast<std::size_t>(bytes)});
  };
  write(&length, kLengthBytes);
  file.write(text);
  std::vector<Bf16> halves(kPieceElements);
  for (const auto& [name, tensor, stays_f32] : tensors) {
    for (Index first = 0; first < tensor.elements(); first += kPieceElements) {
      const Index count = std::min(kPieceElements, tensor.elements() - first);
      const std::span<const float> values(tensor.data<float>() + first, count);
      if (!all_finite(values)) {
        throw std::runtime_error(name + " is no longer finite, so it was not saved; earlier " +
                                 "checkpoints are intact. Lower optimizer.lr and run again");
      }
      if (stays_f32 || dtype == DType::f32) {
        write(values.data(), 4 * count);
      } else {
        std::ranges::transform(values, halves.begin(), Bf16::round);
        write(halves.data(), 2 * count);
      }
    }
  }
  file.sync();
}

}  // namespace turnout
