#pragma once

#include "data/dataset.h"
#include "data/preparation.h"

namespace turnout {

/// A command's data once it is tokenised, and before the settings decide how it is packed.
class TokenSources {
 public:
  static TokenSources for_training(const DataConfig& config, Preparation& preparation,
                                   const Log& log);
  /// All of `val_data`, or if that is not given all of `data`, as the validation set.
  static TokenSources for_scoring(const DataConfig& config, Preparation& preparation,
                                  const Log& log);

  /// The result borrows this.
  DataFacts facts() const;
  std::shared_ptr<const Dataset> packed(const PackingConfig& packing) const;

 private:
  Dataset::Files files_;
  // The latest result is kept, because holding out records hashes all of them.
  mutable std::shared_ptr<const Dataset> latest_;
};

}  // namespace turnout
