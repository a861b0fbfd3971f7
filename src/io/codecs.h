#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "io/stored_type.h"

// How each kind of setting is read from text and shown as text.

namespace turnout {

struct Codec {
  /// Returns what the value should have been, or nothing if it was good.
  std::function<std::string(const std::string&)> read;
  std::function<std::string()> show;
  bool repeats = false;
  bool is_flag = false;  // Its name alone means true.

  /// Refuses a bad value as that of `name`.
  void read_or_refuse(std::string_view name, const std::string& text) const;
};

namespace codec {

Codec integer(Index& target, Index lowest, Index highest = Index{1} << 40);
/// From `lowest`, and below `limit`.
Codec real(double& target, double lowest, double limit = 1e30);
Codec positive(double& target);
Codec real_or_infinite(double& target);
Codec positive_or_infinite(double& target);
Codec flag(bool& target);
/// true, false, or auto for neither.
Codec flag_or_auto(std::optional<bool>& target);
/// A path with this extension, true for `usual`, or false for none.
Codec flag_or_path(std::string& target, const std::string& extension, const std::string& usual);
/// As 3,3,2, or one at a time; auto is none.
Codec integers(std::vector<Index>& target);
/// As a,b or one at a time.
Codec strings(std::vector<std::string>& target);
Codec positives(std::vector<double>& target);
/// As 2025-01-31.
Codec date(std::string& target);
Codec path(std::string& target);
Codec paths(std::vector<std::string>& target);
Codec choice(std::string& target, const std::vector<std::string>& choices);
Codec float_type(DType& target);
Codec stored_type(std::optional<StoredType>& target);
/// Seconds, as 90, 90s, 3m, 2h, 1d or 1:30:00.
Codec duration(double& target);
/// Bytes, as 1000, 500MB or 8GiB.
Codec size(Index& target);
/// Bytes a second, as 100Gbit or 12GB.
Codec speed(double& target);

}  // namespace codec
}  // namespace turnout
