#include "hf/weights/quantized_tensor.h"

#include <fmt/ranges.h>

#include <cmath>

#include "core/error.h"

namespace turnout {
namespace {

struct Suffixes {
  std::string_view codes, scales;
};

Suffixes suffixes_of(CodeType code) {
  if (code == CodeType::e2m1) return {"_blocks", "_scales"};
  return code == CodeType::int4 ? Suffixes{"_packed", "_scale"} : Suffixes{"", "_scale_inv"};
}

Index element_bytes_of(std::string_view type) {
  if (type == "I64") return 8;
  return type.ends_with("32") ? 4 : type.ends_with("16") ? 2 : 1;
}

}  // namespace

std::map<std::string, QuantizedTensor> QuantizedTensor::take_from(FileOfTensor& names,
                                                                  const QuantFormat& format) {
  const auto [codes_suffix, scales_suffix] = suffixes_of(format.code);
  std::vector<std::string> stems;
  for (const auto& [name, file] : names) {
    const bool is_codes = format.code == CodeType::e4m3
                              ? file->entries().at(name).dtype == "F8_E4M3"
                              : name.ends_with(codes_suffix);
    if (is_codes) stems.push_back(name.substr(0, name.size() - codes_suffix.size()));
  }
  std::map<std::string, QuantizedTensor> found;
  for (const std::string& stem : stems) found.emplace(stem, QuantizedTensor(format, stem, names));
  for (const auto& [stem, tensor] : found) {
    require(names.emplace(stem, &tensor.file()).second,
            "{}: {} is there both quantised and not; download the model again",
            tensor.file().file().path().native(), stem);
  }
  return found;
}

QuantizedTensor::QuantizedTensor(const QuantFormat& format, const std::string& name,
                                 FileOfTensor& names)
    : format_(format) {
  const auto [codes_suffix, scales_suffix] = suffixes_of(format.code);
  codes_ = take(names, name + std::string(codes_suffix), "codes");
  scales_ = take(names, name + std::string(scales_suffix), "scales");
  std::vector<Index> sizes = codes_.entry->shape;
  if (format.code == CodeType::e4m3) {
    set_shape(codes_, sizes);
    check_part(codes_, sizes, {"F8_E4M3"});
    check_part(scales_, matrices_of({blocks_down(), blocks_across()}),
               {"F32", "BF16", "F16", "F8_E8M0", "U8"});
  } else if (format.code == CodeType::e2m1) {
    if (sizes.size() > 1) {
      sizes.pop_back();
      sizes.back() = kQuantRun * std::min(sizes.back(), Index{1} << 40);
    }
    set_shape(codes_, sizes);
    check_part(codes_, matrices_of({rows(), blocks_across(), kQuantRun / 2}), {"U8"});
    check_part(scales_, matrices_of({rows(), blocks_across()}), {"U8", "F8_E8M0"});
  } else {
    read_shape(take(names, name + "_shape", "shape"));
    check_part(codes_, matrices_of({rows(), row_bytes() / 4}), {"I32"});
    check_part(scales_, matrices_of({rows(), blocks_across()}), {"BF16", "F16", "F32"});
  }
}

QuantizedTensor::Part QuantizedTensor::take(FileOfTensor& names, const std::string& name,
                                            std::string_view purpose) const {
  const auto taken = names.extract(name);
  if (taken.empty()) {  // The codes are never missing, since a tensor is found by them.
    refuse("{}: the tensor {}, with the {} of {}, is missing; download the model again",
           codes_.file->file().path().parent_path().string(), name, purpose, *codes_.name);
  }
  const auto entry = taken.mapped()->entries().find(name);
  return {taken.mapped(), &entry->second, &entry->first};
}

void QuantizedTensor::set_shape(const Part& source, const std::vector<Index>& sizes) {
  constexpr Index kLargestSide = Index{1} << 24;
  const auto is_size = [](Index size) { return size > 0 && size <= kLargestSide; };
  if (sizes.size() < 2 || sizes.size() > 3 || !std::ranges::all_of(sizes, is_size)) {
    refuse("{}: {} gives the shape [{}], which is no matrix or stack of them; download it again",
           source.file->file().path().string(), *source.name, fmt::join(sizes, ", "));
  }
  shape_ = sizes.size() == 2 ? Shape{sizes[0], sizes[1]} : Shape{sizes[0], sizes[1], sizes[2]};
}

void QuantizedTensor::read_shape(const Part& part) {
  const Index axes = std::clamp<Index>(std::ssize(codes_.entry->shape), 2, 3);
  check_part(part, {axes}, {"I64", "I32"});
  const Index each = element_bytes_of(part.entry->dtype);
  std::vector<Index> sizes(axes);
  for (Index axis = 0; axis < axes; ++axis)
    part.file->file().read(part.entry->offset + axis * each, each, &sizes[axis]);
  set_shape(part, sizes);
}

// The shape of a tensor that has these sizes for each matrix.
std::vector<Index> QuantizedTensor::matrices_of(std::initializer_list<Index> sizes) const {
  std::vector<Index> all(shape_.begin(), shape_.end() - 2);
  all.insert(all.end(), sizes);
  return all;
}

void QuantizedTensor::check_part(const Part& part, const std::vector<Index>& shape,
                                 std::initializer_list<std::string_view> types) {
  const SafetensorsReader::Entry& entry = *part.entry;
  const std::string& path = part.file->file().path().native();
  require(entry.shape == shape,
          "{}: {} has shape [{}], but quantization_config calls for [{}]; use the config it was "
          "saved with",
          path, *part.name, fmt::join(entry.shape, ", "), fmt::join(shape, ", "));
  require(std::ranges::count(types, entry.dtype) > 0,
          "{}: {} is stored as {:.40}, but quantization_config calls for {}", path, *part.name,
          entry.dtype, fmt::join(types, " or "));
  auto bytes = static_cast<double>(element_bytes_of(entry.dtype));
  for (const Index size : shape) bytes *= static_cast<double>(size);
  require(bytes == static_cast<double>(entry.bytes),
          "{}: the size of {} does not match its shape; save the file again", path, *part.name);
}

DType QuantizedTensor::scale_type() const {
  if (format_.code != CodeType::int4) return format_.scale;
  return scales_.entry->dtype == "BF16" ? DType::bf16 : DType::f32;
}

void QuantizedTensor::check_codes(std::span<const std::uint8_t> codes) const {
  if (format_.code != CodeType::e4m3) return;
  std::uint8_t largest = 0;
  for (const std::uint8_t code : codes) largest = std::max<std::uint8_t>(largest, code & 0x7f);
  require(largest < 0x7f, "{}: {} holds NaN; use an undamaged copy", file().file().path().native(),
          *codes_.name);
}

void QuantizedTensor::read_codes(Index first_row, const Tensor& codes) const {
  file().file().read(offset_of(first_row), codes.bytes(), codes.data());
  check_codes({codes.data<std::uint8_t>(), static_cast<std::size_t>(codes.bytes())});
}

void QuantizedTensor::read_scales(Index first_row, const Tensor& scales) const {
  const Index first = scale_row_of(first_row) * blocks_across(), count = scales.elements();
  std::vector<float> values(count);
  if (element_bytes_of(scales_.entry->dtype) == 1) {
    std::vector<std::uint8_t> exponents(count);
    scales_.file->file().read(scales_.entry->offset + first, count, exponents.data());
    std::ranges::transform(exponents, values.begin(), value_of_e8m0);
    if (scales.dtype() == DType::u8) std::ranges::copy(exponents, scales.data<std::uint8_t>());
  } else {
    scales_.file->read(*scales_.name, first, values);
  }
  // No code is above 448, so with a scale below this every value is finite, in bf16 too.
  constexpr float kLargestScale = 0x1p118F;
  int too_large = 0;
  for (const float value : values) too_large |= static_cast<int>(std::abs(value) > kLargestScale);
  require(too_large == 0, "{}: {} holds NaN, or a scale that overflows; use an undamaged copy",
          scales_.file->file().path().native(), *scales_.name);
  if (scales.dtype() == DType::f32) std::ranges::copy(values, scales.data<float>());
  if (scales.dtype() == DType::bf16)
    std::ranges::transform(values, scales.data<Bf16>(), Bf16::round);
}

void QuantizedTensor::read(Index first, std::span<float> values) const {
  const bool has_nibbles = format_.has_nibbles();
  std::array<float, 256> value_of{};
  for (int code = 0; code < (has_nibbles ? 16 : 256); ++code)
    value_of[code] = value_of_code(format_.code, static_cast<std::uint8_t>(code));
  const Index width = columns(), end = first + std::ssize(values);
  const Index top = first / width, height = ceil_div(end, width) - top;
  const Index scale_top = scale_row_of(top), across = blocks_across();
  const Index scale_height = scale_row_of(top + height - 1) + 1 - scale_top;
  std::vector<std::uint8_t> codes(height * row_bytes());
  std::vector<float> scales(scale_height * across);
  read_codes(top, {codes.data(), DType::u8, {height, row_bytes()}});
  read_scales(top, {scales.data(), DType::f32, {scale_height, across}});
  float* out = values.data();
  for (Index at = first; at < end;) {
    const Index row = at / width, column = at % width, block = column / format_.block_columns;
    const Index stop = std::min({(block + 1) * format_.block_columns, width, column + end - at});
    const float scale = scales[(scale_row_of(row) - scale_top) * across + block];
    const std::uint8_t* own = &codes[(row - top) * row_bytes()];
    for (Index c = column; c < stop; ++c)
      *out++ = value_of[has_nibbles ? own[c >> 1] >> (c & 1) * 4 & 15 : own[c]] * scale;
    at += stop - column;
  }
}

}  // namespace turnout
