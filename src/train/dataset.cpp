#include "train/dataset.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/random.h"
#include "io/find_files.h"

namespace turnout {

Corpus open_corpus(const std::vector<std::string>& patterns, std::string_view setting,
                   const ModelSource& source, Index seq_len, bool keep_tails) {
  Corpus corpus(find_files(patterns, setting), source.config.vocabulary, seq_len, keep_tails);
  if (const TokenFile* text = corpus.first_text_file()) {
    require(source.tokenizer.kind() != TokenizerFiles::Kind::other,
            "{}: text is read as bytes, but this model has a tokenizer of its own; tokenise the "
            "text into llm.c shards",
            text->path().string());
    require(source.config.vocabulary >= 256,
            "{}: text is read as bytes, which needs a vocab_size of 256 or more, not {}",
            text->path().string(), source.config.vocabulary);
  }
  require(!keep_tails || corpus.sequences() > 0,
          "{}: {} has too few tokens to score ({}); give more", setting, patterns.front(),
          corpus.tokens());
  return corpus;
}

Dataset::Dataset(const Options& options, const ModelSource& source)
    : corpus_(open_corpus(options.data, "data", source, options.seq_len, false)),
      batch_(options.batch),
      seed_(options.seed),
      mtp_depth_(options.mtp_depth),
      shuffle_(options.shuffle) {
  if (!options.val_data.empty()) {
    validation_corpus_ = open_corpus(options.val_data, "val_data", source, options.seq_len, true);
  }
  if (options.val_fraction > 0 && corpus_.sequences() > 0) {
    const double part = options.val_fraction * static_cast<double>(corpus_.sequences());
    held_out_ = std::max<Index>(std::llround(part), 1);
  }
  require(training_sequences() >= batch_,
          "data: {} has too little to train on: {} tokens give {} sequences of {}, and a batch is "
          "{}; give more data, or lower batch or seq_len",
          options.data.front(), corpus_.tokens(), training_sequences(), options.seq_len, batch_);
}

SequenceRange Dataset::validation() const {
  if (validation_corpus_) return {&*validation_corpus_, 0, validation_corpus_->sequences()};
  return {&corpus_, training_sequences(), held_out_};
}

Index Dataset::bytes_held() const {
  return corpus_.bytes_held() + (validation_corpus_ ? validation_corpus_->bytes_held() : 0);
}

std::vector<TokenBatch> Dataset::step_batches(Index step, Index microbatch, const Layout& layout,
                                              Index rank) const {
  const Index count = training_sequences();
  std::vector<TokenBatch> batches(batch_ / microbatch / layout.batch_shares());
  for (Index nth = 0; TokenBatch& batch : batches) {
    const Index first = (step - 1) * batch_ + layout.microbatch_of(rank, nth++) * microbatch;
    for (Index drawn = first; drawn < first + microbatch; ++drawn) {
      const RandomStream epoch_order(seed_, drawn / count, "shuffle");
      corpus_.append(shuffle_ ? epoch_order.permuted(drawn % count, count) : drawn % count, batch);
    }
    batch.look_ahead(mtp_depth_);
  }
  return batches;
}

}  // namespace turnout
