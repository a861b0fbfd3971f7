#pragma once

#include <optional>

#include "data/corpus.h"
#include "data/holdout.h"
#include "data/preparation.h"

namespace turnout {

/// All of some files, to score. Fills in `max_len`.
Corpus open_for_scoring(Preparation& preparation, const std::vector<Path>& files, Options& options,
                        std::string_view setting, const Notify& notify);

/// A run's training and validation data. A step's batch is a function of the step's number, so
/// there is no position to save.
class Dataset {
 public:
  /// Fills in the defaults that depend on the data: `max_len`, `val_fraction` and `batch`.
  Dataset(Options& options, Preparation& preparation, const Notify& notify);

  /// One, unless they are blended by weight. They include what `val_fraction` holds out.
  const std::vector<Corpus>& sources() const { return sources_; }
  /// Of `val_data`, or of the validation splits of `data`.
  const std::optional<Corpus>& validation_corpus() const { return validation_corpus_; }
  Index training_sequences() const;
  Index training_sequences(Index source) const { return training_[source].count; }
  /// Of the draws.
  double share(Index source) const;
  /// Empty if the run does not validate.
  const Sequences& validation() const { return validation_; }
  /// Refuses data that does not fill a batch, or that has nothing to predict.
  void require_enough(const Options& options) const;

  std::string fingerprint() const;
  Index bytes_held() const { return bytes_held_; }

  /// A rank's micro-batches of a step, counted from 1. No layout changes what a micro-batch holds.
  std::vector<TokenBatch> step_batches(Index step, Index microbatch, const Layout& layout = {},
                                       Index rank = 0) const;
  /// All of a step's. They borrow this.
  Sequences step_sequences(Index step) const;

 private:
  RecordSet validated_records() const;
  void hold_out(const Options& options, const Notify& notify);
  void append_draw(Index draw, TokenBatch& batch) const;

  std::shared_ptr<TokenCache> cache_;
  std::vector<Corpus> sources_;
  std::vector<double> weights_;
  std::vector<double> parts_;  // Each source's, of the draws that the earlier ones leave.
  std::optional<Corpus> validation_corpus_;
  std::vector<Sequences> training_;  // By source.
  Sequences validation_;
  Index bytes_held_ = 0, batch_ = 0, max_len_ = 0, seed_, mtp_depth_;
  bool shuffle_;
};

}  // namespace turnout
