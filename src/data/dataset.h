#pragma once

#include <optional>
#include "core/log.h"
#include "data/config.h"
#include "data/corpus.h"
#include "data/holdout.h"
#include "io/cache.h"

namespace turnout {

/// A run's training and validation sequences.
class Dataset {
 public:
  struct Files {
    std::shared_ptr<TokenCache> cache{};            // It keeps the tokenised files on the disk.
    std::vector<std::vector<TokenFile>> sources{};  // One, unless they are blended by weight.
    std::vector<TokenFile> validation{};
    const char* validation_setting = "val_data";  // For messages.
    int rules = kLatestDataVersion;
    bool shuffles = false;
  };

  Dataset(const Files& files, const PackingConfig& packing);

  const PackingConfig& packing() const { return packing_; }
  /// They include what `val_fraction` holds out.
  const std::vector<Corpus>& sources() const { return sources_; }
  /// The files of `val_data`, or the validation splits of the folders in `data`.
  const std::optional<Corpus>& validation_corpus() const { return validation_corpus_; }
  const Sequences& training(Index source) const { return training_[source]; }
  Index training_sequences() const;
  /// Empty if the run does not validate.
  const Sequences& validation() const { return validation_; }
  /// Those of every source, and then the validation sequences.
  Sequences all_sequences() const;
  std::string fingerprint() const;
  Index bytes_held() const { return bytes_held_; }

  /// Says what was truncated, and what is not trained because it is validated on.
  void log_omissions(const Log& log) const;
  /// Refuses data that does not fill a batch, or that has nothing to predict. `names` are the
  /// entries of the `data` setting.
  void require_enough(Index batch, const std::vector<std::string>& names) const;

 private:
  RecordSet validated_records() const;
  void hold_out(int rules, bool shuffles);

  std::shared_ptr<TokenCache> cache_;
  PackingConfig packing_;
  const char* validation_setting_;
  std::vector<Corpus> sources_;
  std::optional<Corpus> validation_corpus_;
  std::vector<Sequences> training_;  // By source.
  Sequences validation_;
  std::map<Index, Index> also_validated_;  // By source, its records that `val_data` has too.
  Index bytes_held_ = 0;
};

}  // namespace turnout
