#include "hf/weights/quantized_loading.h"

#include "backend/factory.h"
#include "core/interruption.h"
#include "core/progress.h"
#include "core/system.h"

namespace turnout {
namespace {

constexpr Index kBandElements = Index{1} << 19;

Range overlap_of(Range first, Range second) {
  const Index start = std::max(first.first, second.first);
  return {start, std::max<Index>(std::min(first.end(), second.end()) - start, 0)};
}

// What a rank stores of one part's codes, or of its scales.
class StoredShard {
 public:
  StoredShard(const Parameters& parameters, WeightId id)
      : own_(*parameters.weight(id).parts.front()),
        box_(own_.placement.stored(parameters.rank())),
        last_(own_.shape.ndim() - 1) {}

  Range experts() const { return last_ == 2 ? box_.range(0) : Range{0, 1}; }
  Index height() const { return own_.shape[last_ - 1]; }
  bool wants(Range rows) const {
    return overlap_of(rows, box_.range(last_ - 1)).count > 0 && box_.elements() > 0;
  }
  Tensor matrix(Index expert) const {
    return last_ == 2 ? own_.value[expert - experts().first] : own_.value;
  }

  /// Room on the host for so many whole rows.
  Tensor band(Index rows) {
    const Shape shape{rows, own_.shape[last_]};
    band_.resize(shape.elements() * size_of(own_.value.dtype()));
    return {band_.data(), own_.value.dtype(), shape};
  }

  /// Keeps its share of a band, whose first row is `top` of that expert's matrix.
  void keep(Index expert, Index top, const Tensor& band) {
    if (!wants({top, band.size(0)})) return;
    const Range stored = box_.range(last_ - 1), columns = box_.range(last_);
    const Range rows = overlap_of({top, band.size(0)}, stored);
    const Tensor share =
        band.slice(0, rows.first - top, rows.count).slice(1, columns.first, columns.count);
    staged_.resize(share.bytes());
    const Tensor contiguous(staged_.data(), share.dtype(), share.shape());
    copy_on_host(share, contiguous);
    own_.backend->upload(contiguous,
                         matrix(expert).slice(0, rows.first - stored.first, rows.count));
  }

 private:
  const Parameter& own_;
  Box box_;
  int last_;
  std::vector<std::byte> band_, staged_;
};

class QuantizedLoader {
 public:
  QuantizedLoader(const StoredWeights& weights, Parameters& parameters, const Context& host)
      : weights_(weights), parameters_(parameters), host_(host) {}

  void load(const Parameter& matrix) {
    matrix.quantized.value().is_published ? load_published(matrix) : quantize(matrix);
  }

 private:
  void load_published(const Parameter& matrix) {
    const QuantLayout& layout = matrix.quantized.value();
    const auto tensors = weights_.quantized_tensors(matrix);
    for (Index number = 0; const QuantizedPart& part : matrix.quantized_parts) {
      StoredShard codes(parameters_, part.codes), scales(parameters_, part.scales);
      const Range experts = codes.experts();
      for (Index expert = experts.first; expert < experts.end(); ++expert) {
        const bool is_whole = tensors.size() == 1;
        const QuantizedTensor& tensor = *tensors[is_whole ? 0 : expert * layout.parts + number];
        const Index first_row = is_whole ? expert * codes.height() : 0;
        const std::byte* mapped =
            part.addresses ? map(tensor, first_row, codes.matrix(expert).bytes()) : nullptr;
        if (part.addresses) {
          part.addresses.data<Index>()[expert - experts.first] =
              std::bit_cast<Index>(mapped != nullptr ? mapped : codes.matrix(expert).data());
        }
        copy(layout.format, tensor, first_row, expert, mapped != nullptr, codes, scales);
      }
      ++number;
    }
  }

  // Visits each band of whole blocks that either shard has a share of, with room for it.
  static void for_each_band(const QuantFormat& format, Index columns, StoredShard& codes,
                            StoredShard& scales,
                            FunctionRef<void(Index, const Tensor&, const Tensor&)> visit) {
    const Index most = round_up(ceil_div(kBandElements, columns), format.block_rows);
    for (Index top = 0; top < codes.height(); top += most) {
      check_interruption();
      const Index rows = std::min(most, codes.height() - top);
      const Range blocks{top / format.block_rows, ceil_div(rows, format.block_rows)};
      if (codes.wants({top, rows}) || scales.wants(blocks))
        visit(top, codes.band(rows), scales.band(blocks.count));
    }
  }

  // What is quantised here is all one part.
  void quantize(const Parameter& matrix) {
    const QuantFormat& format = matrix.quantized.value().format;
    const Index columns = matrix.size_of(LogicalAxis::input);
    const ValueReader read = weights_.reader(matrix);
    const QuantizedPart& part = matrix.quantized_parts.front();
    StoredShard codes(parameters_, part.codes), scales(parameters_, part.scales);
    for (Index expert = codes.experts().first; expert < codes.experts().end(); ++expert) {
      for_each_band(format, columns, codes, scales,
                    [&](Index top, const Tensor& band_codes, const Tensor& band_scales) {
                      const Shape shape{band_codes.size(0), columns};
                      values_.resize(shape.elements());
                      read((expert * codes.height() + top) * columns, values_);
                      quantize_rows(host_, format, {values_.data(), DType::f32, shape}, band_codes,
                                    band_scales);
                      codes.keep(expert, top, band_codes);
                      scales.keep(expert, top, band_scales);
                    });
    }
  }

  static void copy(const QuantFormat& format, const QuantizedTensor& tensor, Index first_row,
                   Index expert, bool is_mapped, StoredShard& codes, StoredShard& scales) {
    for_each_band(format, tensor.shape()[tensor.shape().ndim() - 1], codes, scales,
                  [&](Index top, const Tensor& band_codes, const Tensor& band_scales) {
                    tensor.read_scales(first_row + top, band_scales);
                    scales.keep(expert, top / format.block_rows, band_scales);
                    if (is_mapped) return;
                    tensor.read_codes(first_row + top, band_codes);
                    codes.keep(expert, top, band_codes);
                  });
  }

  // Returns null if the file cannot be mapped.
  const std::byte* map(const QuantizedTensor& tensor, Index first_row, Index bytes) {
    std::shared_ptr<FileMapping>& mapping = mappings_[&tensor.file()];
    if (!mapping) {
      const InputFile& file = tensor.file().file();
      mapping = std::make_shared<FileMapping>(file.descriptor().number(), file.size());
      parameters_.keep(mapping);
    }
    const std::byte* codes = mapping->populate(tensor.offset_of(first_row), bytes);
    if (codes != nullptr) {
      tensor.check_codes(
          {reinterpret_cast<const std::uint8_t*>(codes), static_cast<std::size_t>(bytes)});
    }
    return codes;
  }

  const StoredWeights& weights_;
  Parameters& parameters_;
  const Context& host_;
  std::map<const SafetensorsReader*, std::shared_ptr<FileMapping>> mappings_;
  std::vector<float> values_;
};

}  // namespace

void load_quantized(const StoredWeights& weights, Parameters& parameters, const Context& host) {
  const auto is_wanted = [&](const Parameter& matrix) {
    return matrix.quantized && matrix.placement.is_on(parameters.rank());
  };
  const Index count = std::ranges::count_if(parameters.all(), is_wanted);
  if (count == 0) return;
  QuantizedLoader loader(weights, parameters, host);
  ProgressBar bar("loading low-bit weights", count);
  for (const Parameter& matrix : parameters.all()) {
    if (!is_wanted(matrix)) continue;
    loader.load(matrix);
    bar.advance();
  }
}

}  // namespace turnout
