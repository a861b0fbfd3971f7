#pragma once

#include <map>
#include <optional>
#include <string>

#include "ops/quant_format.h"

namespace turnout {

/// How one parameter is held in a low-bit format.
struct QuantLayout {
  QuantFormat format;
  Index parts = 1;             // Equal runs of each matrix's rows, quantised apart: gate and up.
  bool is_transposed = false;  // Each matrix is quantised as [inputs, outputs].
  bool is_published = false;   // Its files hold these codes, so it is not quantised while loading.

  bool operator==(const QuantLayout&) const = default;
};

/// Reads and writes a value that is one field of a 16-bit code.
struct FieldCodec {
  float (*get)(std::uint16_t code);
  std::uint16_t (*with)(std::uint16_t code, float value);
};

/// Which of a model's weights a run holds in low-bit formats. None that it trains is.
struct QuantizationSpec {
  std::map<std::string, QuantLayout>
      published{};                       // By parameter, those that stay as in their files.
  std::optional<QuantFormat> experts{};  // For the other routed experts.
  bool is_inference = false;             // Nothing is trained, whatever is frozen.
};

}  // namespace turnout
