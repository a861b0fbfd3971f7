#include "train/corpus.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "kernels/vocabulary.h"

namespace turnout {
namespace {

// The last entry that starts at or before `value`, so empty ones are passed over.
Index entry_holding(const std::vector<Index>& starts, Index value) {
  return std::ranges::upper_bound(starts, value) - starts.begin() - 1;
}

// Whether a file is kept in memory after those that already are.
bool hold(Index bytes, Index& held) {
  constexpr Index kMostHeld = Index{64} << 20;
  const bool fits = held + bytes <= kMostHeld;
  if (fits) held += bytes;
  return fits;
}

}  // namespace

Index Corpus::bytes_held_of(const std::vector<Path>& files) {
  Index held = 0;
  for (const Path& path : files) hold(static_cast<Index>(std::filesystem::file_size(path)), held);
  return held;
}

Corpus::Corpus(const std::vector<Path>& files, Index vocabulary, Index seq_len, bool keep_tails)
    : seq_len_(seq_len) {
  for (const Path& path : files) {
    TokenFile& file = files_.emplace_back(path, vocabulary);
    first_token_.push_back(tokens() + file.size());
    if (hold(file.file_bytes(), bytes_held_)) file.keep_in_memory();
  }
  for (Index i = 0; i < std::ssize(files_); ++i) {
    if (i + 1 < std::ssize(files_) && files_[i].is_text() && files_[i + 1].is_text()) continue;
    const Index targets = std::max<Index>(first_token_[i + 1] - stream_start_.back() - 1, 0);
    first_sequence_.push_back(sequences() +
                              (keep_tails ? ceil_div(targets, seq_len) : targets / seq_len));
    stream_start_.push_back(first_token_[i + 1]);
  }
}

const TokenFile* Corpus::first_text_file() const {
  const auto found = std::ranges::find_if(files_, &TokenFile::is_text);
  return found == files_.end() ? nullptr : &*found;
}

const TokenFile* Corpus::first_file_shared_with(const Corpus& other) const {
  std::set<std::string> theirs;
  for (const TokenFile& file : other.files_) theirs.insert(file.fingerprint());
  const auto found = std::ranges::find_if(files_, [&](const TokenFile& file) {
    return file.size() > 0 && theirs.contains(file.fingerprint());
  });
  return found == files_.end() ? nullptr : &*found;
}

std::string Corpus::fingerprint() const {
  Checksum checksum;
  for (const TokenFile& file : files_) checksum.add(file.fingerprint());
  return checksum.hex();
}

void Corpus::append(Index sequence, TokenBatch& batch) const {
  expect(sequence >= 0 && sequence < sequences());
  const Index stream = entry_holding(first_sequence_, sequence);
  Index at = stream_start_[stream] + (sequence - first_sequence_[stream]) * seq_len_;
  const Index end = std::min(at + seq_len_, stream_start_[stream + 1] - 1);
  std::vector<Index> ids;
  while (at < end) {
    const Index file = entry_holding(first_token_, at);
    const Index length = std::min(end, first_token_[file + 1]) - at;
    const bool continues = at + length < first_token_[file + 1];
    ids.assign(length + 1, kNoTarget);
    files_[file].read(at - first_token_[file], continues ? length + 1 : length, ids.data());
    batch.add_document(std::span(ids).first(length), ids.back());
    at += length;
  }
}

}  // namespace turnout
