#pragma once

#include <optional>

#include "train/data/corpus.h"
#include "train/data/preparation.h"

namespace turnout {

/// Opens the files that a setting names, and says what is lost of them.
Corpus open_corpus(Preparation& preparation, const std::vector<std::string>& patterns,
                   std::string_view setting, Index seq_len, bool keep_tails, const Notify& notify,
                   Index held_before = 0);

/// A run's training and validation data. A step's batch is a function of the step's number, so
/// there is no position to save.
class Dataset {
 public:
  /// Fills in the defaults that depend on the data: `val_fraction`, `batch` and `chat_date`.
  Dataset(Options& options, ModelSource& source, const Notify& notify);

  /// One, unless they are blended by weight.
  const std::vector<Corpus>& sources() const { return sources_; }
  const std::optional<Corpus>& validation_corpus() const { return validation_corpus_; }
  Index training_sequences() const;
  Index training_sequences(Index source) const {
    return sources_[source].sequences() - held_out_[source];
  }
  /// Of the draws.
  double share(Index source) const;
  /// Empty if the run does not validate.
  Sequences validation() const;
  /// Refuses data that does not fill a batch.
  void require_enough(const Options& options) const;

  std::string fingerprint() const;
  Index bytes_held() const { return bytes_held_; }

  /// A rank's micro-batches of a step, counted from 1. No layout changes what a micro-batch holds.
  std::vector<TokenBatch> step_batches(Index step, Index microbatch, const Layout& layout = {},
                                       Index rank = 0) const;

 private:
  void append_draw(Index draw, TokenBatch& batch) const;

  std::vector<Corpus> sources_;
  std::vector<double> weights_;
  std::vector<double> parts_;  // Each source's, of the draws that the earlier ones leave.
  std::vector<Index> held_out_;
  std::optional<Corpus> validation_corpus_;
  Index bytes_held_ = 0, batch_ = 0, seq_len_, seed_, mtp_depth_;
  bool shuffle_;
};

}  // namespace turnout
