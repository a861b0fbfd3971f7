#include "data/dataset.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/plural.h"

namespace turnout {
namespace {

void log_truncation(const Corpus& corpus, std::string_view setting, Index max_len, const Log& log) {
  const Corpus::Truncation& lost = corpus.truncation();
  if (lost.cut_targets == 0) return;
  log.warning(
      "{}: max_len={} cuts {} of {} short, and leaves out {} that it cuts before any reply; {} "
      "lost. max_len={} would keep all",
      setting, max_len, lost.cut_chats, plural(corpus.chats(), "chat"), lost.emptied_chats,
      plural(lost.cut_targets, "reply token is", "reply tokens are"),
      Corpus::longest_chat(corpus.files()).first);
}

}  // namespace

Dataset::Dataset(const Files& files, const PackingConfig& packing)
    : cache_(files.cache), packing_(packing), validation_setting_(files.validation_setting) {
  const Corpus::Lengths lengths{packing.seq_len, packing.max_len};
  for (const auto& source : files.sources)
    bytes_held_ += sources_.emplace_back(source, lengths, false, bytes_held_).bytes_held();
  if (!files.validation.empty()) {
    const Corpus& corpus = validation_corpus_.emplace(files.validation, lengths, true);
    validation_ = Sequences::of(corpus);
    bytes_held_ += corpus.bytes_held();
    require(validation_.has_target(), "{}: {} has too few tokens to score ({}); give more",
            validation_setting_, corpus.name(), corpus.tokens());
  }
  hold_out(files.rules, files.shuffles && files.rules > 2);
}

void Dataset::log_omissions(const Log& log) const {
  for (const Corpus& source : sources_) log_truncation(source, "data", packing_.max_len, log);
  if (validation_corpus_)
    log_truncation(*validation_corpus_, validation_setting_, packing_.max_len, log);
  for (const auto& [source, records] : also_validated_) {
    log.info("data: {} of {} {} in the validation data too, so not trained",
             plural(records, "record"), sources_[source].name(), records == 1 ? "is" : "are");
  }
}

// The records of the validation files, except those of a file that is named as data too.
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
void Dataset::hold_out(int rules, bool shuffles) {
  const bool goes_by_records = rules > 1;
  RecordSet held_out = goes_by_records ? validated_records() : RecordSet();
  std::vector<bool> gives_its_end;
  for (const Corpus& source : sources_) {
    const bool gives =
        packing_.val_fraction > 0 && source.sequences() > (sources_.size() > 1 ? 1 : 0);
    auto chosen = gives && goes_by_records ? choose_records(source.files(), packing_.val_fraction)
                                           : std::nullopt;
    if (chosen) held_out.merge(*chosen);
    gives_its_end.push_back(gives && !chosen);
  }
  // The files that are held in memory are shared with the source, and no others are added.
  const auto corpus_of = [&](const std::vector<TokenFile>& files) {
    return Corpus(files, {packing_.seq_len, packing_.max_len}, true, Corpus::kMostHeld);
  };
  for (std::size_t i = 0; const Corpus& source : sources_) {
    if (gives_its_end[i++]) {
      const Index count = source.sequences();
      const Index share = std::llround(packing_.val_fraction * static_cast<double>(count));
      const Index kept = count - std::max<Index>(share, 1);
      training_.push_back(Sequences::of(source, 0, kept));
      validation_ = validation_.followed_by(Sequences::of(source, kept, count));
      continue;
    }
    const RecordSplit split =
        held_out.empty() ? RecordSplit() : split_records(source.files(), held_out);
    Corpus trained = split.held_out.empty() ? source : corpus_of(split.training);
    if (shuffles) {
      trained.shuffle_chats();
      bytes_held_ += trained.chats() * Index{sizeof(Index)};
    }
    training_.push_back(Sequences::of(trained));
    if (split.held_out.empty()) continue;
    if (validation_corpus_) {
      also_validated_[std::ssize(training_) - 1] = split.held_out_records;
    } else {
      validation_ = validation_.followed_by(Sequences::of(corpus_of(split.held_out)));
    }
  }
}

void Dataset::require_enough(Index batch, const std::vector<std::string>& names) const {
  Index tokens = 0;
  for (Index i = 0; i < std::ssize(sources_); ++i) {
    tokens += sources_[i].tokens();
    require(sources_[i].sequences() > 0 || sources_[i].truncation().emptied_chats == 0,
            "data: max_len={} cuts every chat of {} before any reply; raise max_len, which "
            "defaults to seq_len if that is set",
            packing_.max_len, names[i]);
    require(sources_.size() == 1 || training_[i].count > 0,
            "data: {} gives no sequence of {} to train on; leave it out, or lower seq_len",
            names[i], packing_.seq_len);
    require(training_[i].count == 0 || training_[i].has_target(),
            "data: {} has no token to predict: each document is one token long, or none is marked "
            "for training",
            sources_[i].name());
  }
  require(training_sequences() >= batch,
          "data: {} has too little to train on: {} {} of {}, and a batch is {}; give more data, or "
          "lower batch or seq_len",
          names.front(), plural(tokens, "token gives", "tokens give"),
          plural(training_sequences(), "sequence"), packing_.seq_len, batch);
  require(validation_.count == 0 || validation_.has_target(),
          "val_fraction: what it holds out has no token to predict; raise it, or set it to 0");
}

Index Dataset::training_sequences() const {
  Index all = 0;
  for (const Sequences& source : training_) all += source.count;
  return all;
}

Sequences Dataset::all_sequences() const {
  Sequences all;
  for (const Sequences& source : training_) all = all.followed_by(source);
  return all.followed_by(validation_);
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

}  // namespace turnout
