#include "data/dataset.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/random.h"
#include "data/selection.h"
#include "settings/resolve.h"

namespace turnout {
namespace {

// A trained model has never seen positions past its own, so going there takes a decision.
void make_room_for_chats(const std::vector<TokenFile>& files, const ModelSource& model,
                         Options& options) {
  const auto [longest, file] = Corpus::longest_chat(files);
  const Index positions = model.config.max_positions;
  require(options.max_len != kUnset || !model.is_trained || longest <= positions,
          "{0}: a chat has {1} tokens, but the model's max_position_embeddings is {2}; shorten it, "
          "or set max_len={2} to cut such chats, or max_len={1} to take them whole",
          file.string(), longest, positions);
  default_max_len(options, longest);
}

Corpus packed(const std::vector<TokenFile>& files, const Options& options, std::string_view setting,
              bool is_scored, const Notify& notify, Index held_before = 0) {
  Corpus corpus(files, {options.seq_len, options.max_len}, is_scored, held_before);
  if (const Corpus::Losses& lost = corpus.losses(); lost.cut_targets > 0) {
    notify(
        fmt::format("warning: {}: max_len={} cuts {} of {} chats short, and leaves out {} that it "
                    "cuts before any reply; {} reply tokens are lost. max_len={} would keep all",
                    setting, options.max_len, lost.cut_chats, corpus.chats(), lost.emptied_chats,
                    lost.cut_targets, Corpus::longest_chat(files).first));
  }
  require(!is_scored || Sequences::of(corpus).has_target(),
          "{}: {} has too few tokens to score ({}); give more", setting, corpus.name(),
          corpus.tokens());
  return corpus;
}

// A file that is named on both sides is meant, as to test overfitting. A copy of one is a leak.
void require_no_copies(const std::vector<TokenFile>& training,
                       const std::vector<TokenFile>& validation) {
  for (const TokenFile& held_out : validation) {
    for (const TokenFile& file : training) {
      require(file.size() == 0 || file.size() != held_out.size() ||
                  std::filesystem::equivalent(file.name, held_out.name) ||
                  file.fingerprint().whole != held_out.fingerprint().whole,
              "{} has the same tokens as {}, so validation would score what is trained; leave one "
              "out, or name the same file as both data and val_data",
              held_out.name.string(), file.name.string());
    }
  }
}

}  // namespace

Corpus open_for_scoring(Preparation& preparation, const std::vector<Path>& files, Options& options,
                        std::string_view setting, const Notify& notify) {
  const std::vector<TokenFile> opened = preparation.open(files);
  make_room_for_chats(opened, preparation.source(), options);
  return packed(opened, options, setting, true, notify);
}

Dataset::Dataset(Options& options, Preparation& preparation, const Notify& notify)
    : cache_(preparation.cache()),
      weights_(options.data_weights),
      seed_(options.seed),
      mtp_depth_(options.mtp_depth),
      shuffle_(options.shuffle) {
  require(weights_.empty() || weights_.size() == options.data.size(),
          "data_weights has {} numbers, but data has {} entries; give one for each, and put a glob "
          "in quotes",
          weights_.size(), options.data.size());
  if (weights_.empty()) weights_ = {1};
  for (auto weight = weights_.begin(); weight != weights_.end(); ++weight)
    parts_.push_back(*weight / std::accumulate(weight, weights_.end(), 0.0));

  const DataFiles paths = select_for_training(options, notify);
  std::vector<std::vector<TokenFile>> sources;
  sources.reserve(paths.sources.size());
  for (const auto& source : paths.sources) sources.push_back(preparation.open(source));
  const std::vector<TokenFile> validation = preparation.open(paths.validation);
  std::vector<TokenFile> all = validation;
  for (const auto& files : sources) all.insert(all.end(), files.begin(), files.end());
  for (const auto& files : sources) {
    if (!options.circumstances.is_resumed) require_no_copies(files, validation);
  }
  make_room_for_chats(all, preparation.source(), options);
  max_len_ = options.longest_sequence();

  Index sequences = 0;
  for (const auto& files : sources) {
    sources_.push_back(packed(files, options, "data", false, notify, bytes_held_));
    bytes_held_ += sources_.back().bytes_held();
    sequences += sources_.back().sequences();
  }
  if (!validation.empty()) {
    validation_corpus_ = packed(validation, options, "val_data", true, notify);
    validation_ = Sequences::of(*validation_corpus_);
    bytes_held_ += validation_corpus_->bytes_held();
  }
  default_held_out(options, validation_corpus_ ? 0 : sequences);
  hold_out(options, notify);
  const bool has_chats =
      std::ranges::any_of(sources_, [](const Corpus& each) { return each.chats() > 0; });
  default_batch(options, has_chats ? training_sequences() : 0);
  batch_ = options.batch;
}

// Those of val_data, but for any file that is named as data too.
RecordSet Dataset::validated_records() const {
  RecordSet records;
  if (!validation_corpus_) return records;
  for (const TokenFile& file : validation_corpus_->files()) {
    const auto is_same = [&](const TokenFile& other) {
      return std::filesystem::equivalent(file.name, other.name);
    };
    const auto has_it = [&](const Corpus& each) {
      return std::ranges::any_of(each.files(), is_same);
    };
    if (file.has_records() && std::ranges::none_of(sources_, has_it))
      records.merge(records_in(file));
  }
  return records;
}

// A record that is held out anywhere is trained in no source. Where there are no records to choose
// from, the end of the source is held out, as in Megatron.
void Dataset::hold_out(const Options& options, const Notify& notify) {
  const bool goes_by_records = options.circumstances.rules > 1;
  RecordSet held_out = goes_by_records ? validated_records() : RecordSet();
  std::vector<bool> gives_its_end;
  for (const Corpus& source : sources_) {
    const bool gives =
        options.val_fraction > 0 && source.sequences() > (sources_.size() > 1 ? 1 : 0);
    auto chosen = gives && goes_by_records ? choose_records(source.files(), options.val_fraction)
                                           : std::nullopt;
    if (chosen) held_out.merge(*chosen);
    gives_its_end.push_back(gives && !chosen);
  }
  // The files that are held in memory are shared with the source, and no others are added.
  const auto sequences_of = [&](const std::vector<TokenFile>& files) {
    return Sequences::of({files, {options.seq_len, options.max_len}, true, Corpus::kMostHeld});
  };
  for (std::size_t i = 0; const Corpus& source : sources_) {
    if (gives_its_end[i++]) {
      const Index count = source.sequences();
      const Index share = std::llround(options.val_fraction * static_cast<double>(count));
      const Index kept = count - std::max<Index>(share, 1);
      training_.push_back(Sequences::of(source, 0, kept));
      validation_ = validation_.followed_by(Sequences::of(source, kept, count));
      continue;
    }
    const RecordSplit split =
        held_out.empty() ? RecordSplit() : split_records(source.files(), held_out);
    training_.push_back(split.held_out.empty() ? Sequences::of(source)
                                               : sequences_of(split.training));
    if (split.held_out.empty()) continue;
    if (validation_corpus_) {
      notify(
          fmt::format("data: {} records of {} are in the validation data too, so are not trained",
                      split.held_out_records, source.name()));
    } else {
      validation_ = validation_.followed_by(sequences_of(split.held_out));
    }
  }
}

void Dataset::require_enough(const Options& options) const {
  Index tokens = 0;
  for (Index i = 0; i < std::ssize(sources_); ++i) {
    tokens += sources_[i].tokens();
    require(sources_.size() == 1 || training_sequences(i) > 0,
            "data: {} gives no sequence of {} to train on; leave it out, or lower seq_len",
            options.data[i], options.seq_len);
    require(training_sequences(i) == 0 || training_[i].has_target(),
            "data: {} has no token to predict: each document is one token long, or none is marked "
            "for training",
            sources_[i].name());
  }
  require(training_sequences() >= batch_,
          "data: {} has too little to train on: {} tokens give {} sequences of {}, and a batch is "
          "{}; give more data, or lower batch or seq_len",
          options.data.front(), tokens, training_sequences(), options.seq_len, batch_);
  require(validation_.count == 0 || validation_.has_target(),
          "val_fraction: what it holds out has no token to predict; raise it, or set it to 0");
}

Index Dataset::training_sequences() const {
  Index all = 0;
  for (Index source = 0; source < std::ssize(sources_); ++source) all += training_sequences(source);
  return all;
}

double Dataset::share(Index source) const {
  return weights_[source] / std::accumulate(weights_.begin(), weights_.end(), 0.0);
}

std::string Dataset::fingerprint() const {
  Fingerprint all;
  for (const Corpus& source : sources_) {
    const Fingerprint own = source.fingerprint();
    all = {all.sampled + own.sampled, all.whole + own.whole};
  }
  if (sources_.size() == 1) return all.text();
  return Fingerprint{Checksum().add(all.sampled).hex(), Checksum().add(all.whole).hex()}.text();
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
  const CounterRng epoch_order(seed_, draw / count,
                               source == 0 ? "shuffle" : fmt::format("shuffle {}", source));
  training_[source].append(shuffle_ ? epoch_order.permuted(draw % count, count) : draw % count,
                           batch);
}

std::vector<TokenBatch> Dataset::step_batches(Index step, Index microbatch, const Layout& layout,
                                              Index rank) const {
  std::vector<TokenBatch> batches(layout.microbatches_in(batch_, microbatch));
  for (Index nth = 0; TokenBatch& batch : batches) {
    const Index first = (step - 1) * batch_ + layout.microbatch_of(rank, nth++) * microbatch;
    for (Index draw = first; draw < first + microbatch; ++draw) append_draw(draw, batch);
    batch.room = microbatch * max_len_;
    batch.add_mtp_inputs(mtp_depth_);
  }
  return batches;
}

Sequences Dataset::step_sequences(Index step) const {
  return {batch_, [this, step](Index sequence, TokenBatch& batch) {
            append_draw((step - 1) * batch_ + sequence, batch);
          }};
}

}  // namespace turnout
