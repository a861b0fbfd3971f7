#pragma once

#include <optional>

#include "model/source.h"
#include "train/corpus.h"
#include "train/options.h"

namespace turnout {

/// Some consecutive sequences of a corpus.
struct SequenceRange {
  const Corpus* corpus = nullptr;
  Index first = 0, count = 0;
};

/// Reads the files that a setting names, and refuses text that the model would misread.
Corpus open_corpus(const std::vector<std::string>& patterns, std::string_view setting,
                   const ModelSource& source, Index seq_len, bool keep_tails);

/// A run's training and validation data. A step's batch is a function of the step's number, so
/// there is no position to save.
class Dataset {
 public:
  Dataset(const Options& options, const ModelSource& source);

  const Corpus& corpus() const { return corpus_; }
  const std::optional<Corpus>& validation_corpus() const { return validation_corpus_; }
  Index training_sequences() const { return corpus_.sequences() - held_out_; }
  /// Empty if the run does not validate.
  SequenceRange validation() const;

  Index bytes_held() const;

  /// A rank's micro-batches of a step, counted from 1. No layout changes what a micro-batch holds.
  std::vector<TokenBatch> step_batches(Index step, Index microbatch, const Layout& layout = {},
                                       Index rank = 0) const;

 private:
  Corpus corpus_;
  std::optional<Corpus> validation_corpus_;
  Index held_out_ = 0;
  Index batch_, seed_, mtp_depth_;
  bool shuffle_;
};

}  // namespace turnout
