#pragma once

#include "io/json.h"
#include "model/files/tensor_files.h"
#include "model/parameters.h"

// LoRA adapters in PEFT's format.

namespace turnout {

/// The model that an adapter is for.
struct BaseModel {
  std::string name;  // A hub id or an absolute path.
  // Empty for an adapter that turnout did not write.
  Path folder{};
  std::string fingerprint{};
};

class StoredAdapter {
 public:
  static bool exists(const Path& folder);
  /// Refuses any but plain LoRA.
  explicit StoredAdapter(const Path& folder);

  const Path& folder() const { return folder_; }
  const BaseModel& base() const { return base_; }
  const Tuning& tuning() const { return tuning_; }

  /// Refuses a tensor that is missing or misshapen, or that the model has no place for.
  void check(const Parameters& parameters) const;
  /// Checks likewise, and fills the factors' masters.
  void load(const Parameters& parameters) const;
  /// A whole factor, as it is in memory.
  std::vector<float> values(const Parameter& factor) const;
  std::string fingerprint() const;

 private:
  void find_adapted(const Json& config);

  Path folder_;
  TensorFiles files_;
  BaseModel base_;
  Tuning tuning_;
};

/// Collective. The leading rank writes the files that the result does not list.
Writers write_adapter(Communicator& comm, const Path& folder, const Parameters& parameters,
                      const Tuning& tuning, const BaseModel& base, DType dtype);

}  // namespace turnout
