#pragma once

#include <string>

namespace turnout {

/// Identifies a model or a data set. Version 1 of the formats stored only `sampled`, a hash of
/// parts of the contents, so that is kept beside the hash of them all.
struct Fingerprint {
  std::string sampled, whole;

  /// As it is stored.
  std::string text() const { return sampled + "-" + whole; }
};

/// Whether `now`, a fingerprint's text or a name, stands for what `stored` does, in any version.
inline bool matches_fingerprint(const std::string& stored, const std::string& now) {
  return now == stored || (stored.size() == 16 && now.starts_with(stored + "-"));
}

}  // namespace turnout
