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
  /// Returns nothing for a value that is not set.
  std::function<std::string()> show;
  bool repeats = false;  // It takes several values.
  bool is_flag = false;  // Its name alone means true.

  /// Refuses a bad value as that of `name`.
  void read_or_refuse(std::string_view name, const std::string& text) const;
};

namespace codec {

/// The variable that a codec is bound to. It is optional if its default depends on something.
template <class Value>
class Field {
 public:
  Field(Value& target) : plain_(&target) {}                    // NOLINT(*-explicit-constructor)
  Field(std::optional<Value>& target) : optional_(&target) {}  // NOLINT(*-explicit-constructor)

  std::optional<Value> get() const { return plain_ != nullptr ? *plain_ : *optional_; }
  void set(const Value& value) const {
    if (plain_ != nullptr) *plain_ = value;
    if (optional_ != nullptr) *optional_ = value;
  }

 private:
  Value* plain_ = nullptr;
  std::optional<Value>* optional_ = nullptr;
};

Codec integer(Field<Index> target, Index lowest, Index highest = Index{1} << 40);
/// A number in [lowest, limit).
Codec real(Field<double> target, double lowest, double limit = 1e30);
Codec positive(Field<double> target, double limit = 1e30);
Codec real_or_infinite(Field<double> target);
Codec positive_or_infinite(Field<double> target);
Codec flag(Field<bool> target);
/// true, false, or auto for neither.
Codec flag_or_auto(std::optional<bool>& target);
/// A path with this extension, true for `if_true`, or false for none.
Codec flag_or_path(std::string& target, const std::string& extension, const std::string& if_true);
/// Lists are given as 3,3,2, or one value at a time. For this one, auto is the empty list.
Codec integers(std::vector<Index>& target);
Codec strings(std::vector<std::string>& target);
Codec positives(std::vector<double>& target);
/// A date such as 2025-01-31.
Codec date(Field<std::string> target);
Codec path(Field<std::string> target);
Codec paths(std::vector<std::string>& target);
Codec choice(Field<std::string> target, const std::vector<std::string>& choices);
Codec float_type(Field<DType> target);
Codec stored_type(Field<StoredType> target);
/// Seconds, as 90, 90s, 3m, 2h, 1d or 1:30:00.
Codec duration(Field<double> target);
/// Bytes, as 1000, 500MB or 8GiB.
Codec size(Field<Index> target);
/// Bytes a second, as 100Gbit or 12GB.
Codec speed(Field<double> target);

/// One of some named values, such as an enumeration's.
template <class Value>
Codec one_of(std::type_identity_t<Field<Value>> target,
             const std::vector<std::pair<std::string, Value>>& choices, std::string expected = "") {
  if (expected.empty()) {
    for (const auto& [name, value] : choices)
      expected += (expected.empty() ? "one of " : ", ") + name;
  }
  return {[=](const std::string& text) {
            for (const auto& [name, value] : choices) {
              if (name != text) continue;
              target.set(value);
              return std::string();
            }
            return expected;
          },
          [=] {
            for (const auto& [name, value] : choices) {
              if (target.get() == value) return name;
            }
            return std::string();
          }};
}

}  // namespace codec

}  // namespace turnout
