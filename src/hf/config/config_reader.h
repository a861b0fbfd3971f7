#pragma once

#include <optional>
#include <vector>

#include <algorithm>
#include <set>
#include "io/json.h"

namespace turnout {

/// Reads typed keys of a config, and remembers which, so that what is left over can be refused. It
/// also mends what transformers' strict types would reject: a null for a default, and 0 for 0.0.
class ConfigReader {
 public:
  /// `defaults` has the value of each key that may be left out.
  ConfigReader(Json& object, Json defaults, std::string origin)
      : object_(object), defaults_(std::move(defaults)), origin_(std::move(origin)) {}

  bool has_default(const char* key) const { return defaults_.contains(key); }
  bool was_read(const char* key) const { return taken_.contains(key); }
  void set_default(const char* key, Json value) { defaults_[key] = std::move(value); }
  /// Writes a value into the config, so that a saved one no longer derives it from other keys.
  void set(const char* key, Json value) { object_[key] = std::move(value); }

  /// The value, or for a missing key or a null the default, or else null.
  Json take(const char* key);
  /// Whether it is null, as given or by default, where that means "none".
  bool is_none(const char* key);

  Index count(const char* key, Index lowest = 1, Index highest = Index{1} << 24);
  double number(const char* key, bool may_be_zero = false);
  bool flag(const char* key);
  std::vector<Index> counts(const char* key, Index limit);
  /// Refuses the key unless it is absent or has this value.
  void require_value(const char* key, const Json& supported);
  /// Accepts keys that do not change the model, whatever they hold.
  void ignore(std::initializer_list<const char*> keys) { taken_.insert(keys.begin(), keys.end()); }
  /// As `require_value`, unless the family has read the key itself.
  void require_unless_read(const char* key, const Json& supported) {
    if (!was_read(key)) require_value(key, supported);
  }
  std::optional<ConfigReader> nested(const char* key, Json defaults);

  void check(bool holds, std::string_view key, std::string_view rule) const;
  /// Refuses any key that was not read, except labels, loader hints and generation defaults.
  void refuse_leftovers() const;

 private:
  Json& object_;
  Json defaults_;
  std::string origin_, prefix_;
  std::set<std::string, std::less<>> taken_;
};

/// transformers notes in a config where it read it, and such a path often holds a user's name.
/// Returns whether there was any.
bool remove_local_paths(Json& config);

}  // namespace turnout
