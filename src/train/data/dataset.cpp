#include "train/data/dataset.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/random.h"
#include "train/defaults.h"

namespace turnout {

Corpus open_corpus(Preparation& preparation, const std::vector<std::string>& patterns,
                   std::string_view setting, Index seq_len, bool keep_tails, const Notify& notify,
                   Index held_before) {
  Corpus corpus(preparation.open(patterns, setting), seq_len, keep_tails, held_before);
  if (const Corpus::Losses& lost = corpus.losses(); lost.cut_targets > 0) {
    notify(
        fmt::format("warning: {}: seq_len={} cuts {} of {} chats short, and leaves out {} that it "
                    "cuts before any reply; {} reply tokens are lost. seq_len={} would keep all",
                    setting, seq_len, lost.cut_chats, corpus.chats(), lost.emptied_chats,
                    lost.cut_targets, lost.longest_chat));
  }
  require(!keep_tails || corpus.sequences() > 0,
          "{}: {} has too few tokens to score ({}); give more", setting, patterns.front(),
          corpus.tokens());
  return corpus;
}

Dataset::Dataset(Options& options, ModelSource& source, const Notify& notify)
    : weights_(options.data_weights),
      seq_len_(options.seq_len),
      seed_(options.seed),
      mtp_depth_(options.mtp_depth),
      shuffle_(options.shuffle) {
  require(weights_.empty() || weights_.size() == options.data.size(),
          "data_weights has {} numbers, but data has {} entries; give one for each, and put a glob "
          "in quotes",
          weights_.size(), options.data.size());
  Preparation preparation(source, options, notify);
  const auto add = [&](const std::vector<std::string>& patterns) {
    sources_.push_back(
        open_corpus(preparation, patterns, "data", seq_len_, false, notify, bytes_held_));
    bytes_held_ += sources_.back().bytes_held();
    held_out_.push_back(0);
  };
  if (weights_.empty()) add(options.data);
  for (std::size_t i = 0; i < weights_.size(); ++i) add({options.data[i]});
  if (weights_.empty()) weights_ = {1};
  for (auto weight = weights_.begin(); weight != weights_.end(); ++weight)
    parts_.push_back(*weight / std::accumulate(weight, weights_.end(), 0.0));
  if (!options.val_data.empty()) {
    validation_corpus_ =
        open_corpus(preparation, options.val_data, "val_data", seq_len_, true, notify);
    bytes_held_ += validation_corpus_->bytes_held();
  }

  default_held_out(options, training_sequences());
  for (std::size_t i = 0; i < sources_.size(); ++i) {
    const Index count = sources_[i].sequences();
    if (options.val_fraction == 0 || count == 0 || (count == 1 && sources_.size() > 1)) continue;
    held_out_[i] =
        std::max<Index>(std::llround(options.val_fraction * static_cast<double>(count)), 1);
  }
  const bool has_chats =
      std::ranges::any_of(sources_, [](const Corpus& each) { return each.chats() > 0; });
  default_batch(options, has_chats ? training_sequences() : 0);
  batch_ = options.batch;
}

void Dataset::require_enough(const Options& options) const {
  Index tokens = 0;
  for (Index i = 0; i < std::ssize(sources_); ++i) {
    tokens += sources_[i].tokens();
    require(sources_.size() == 1 || training_sequences(i) > 0,
            "data: {} gives no sequence of {} to train on; leave it out, or lower seq_len",
            options.data[i], seq_len_);
  }
  require(training_sequences() >= batch_,
          "data: {} has too little to train on: {} tokens give {} sequences of {}, and a batch is "
          "{}; give more data, or lower batch or seq_len",
          options.data.front(), tokens, training_sequences(), seq_len_, batch_);
}

Index Dataset::training_sequences() const {
  Index all = 0;
  for (Index source = 0; source < std::ssize(sources_); ++source) all += training_sequences(source);
  return all;
}

double Dataset::share(Index source) const {
  return weights_[source] / std::accumulate(weights_.begin(), weights_.end(), 0.0);
}

Sequences Dataset::validation() const {
  if (validation_corpus_) return {{{&*validation_corpus_, 0, validation_corpus_->sequences()}}};
  Sequences held_out;
  for (Index i = 0; i < std::ssize(sources_); ++i)
    held_out.parts.push_back({&sources_[i], training_sequences(i), held_out_[i]});
  return held_out;
}

std::string Dataset::fingerprint() const {
  std::string all;
  for (const Corpus& source : sources_) all += source.fingerprint();
  return sources_.size() == 1 ? all : Checksum().add(all).hex();
}

// Each source takes the draws at which its running share passes a whole number, and hands the
// others on. So every stretch of draws is blended evenly, and any draw is found without the
// earlier.
void Dataset::append_draw(Index draw, TokenBatch& batch) const {
  Index source = 0;
  for (; source + 1 < std::ssize(sources_); ++source) {
    const auto taken_of = [part = parts_[source]](Index draws) -> Index {
      return std::llround(static_cast<double>(draws) * part);
    };
    const Index taken = taken_of(draw);
    const bool takes_it = taken_of(draw + 1) > taken;
    draw = takes_it ? taken : draw - taken;
    if (takes_it) break;
  }
  const Index count = training_sequences(source);
  const RandomStream epoch_order(seed_, draw / count,
                                 source == 0 ? "shuffle" : fmt::format("shuffle {}", source));
  sources_[source].append(shuffle_ ? epoch_order.permuted(draw % count, count) : draw % count,
                          batch);
}

std::vector<TokenBatch> Dataset::step_batches(Index step, Index microbatch, const Layout& layout,
                                              Index rank) const {
  std::vector<TokenBatch> batches(layout.microbatches_in(batch_, microbatch));
  for (Index nth = 0; TokenBatch& batch : batches) {
    const Index first = (step - 1) * batch_ + layout.microbatch_of(rank, nth++) * microbatch;
    for (Index draw = first; draw < first + microbatch; ++draw) append_draw(draw, batch);
    batch.room = microbatch * seq_len_;
    batch.look_ahead(mtp_depth_);
  }
  return batches;
}

}  // namespace turnout
