#include "data/corpus.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/plural.h"
#include "core/random.h"
#include "ops/vocabulary.h"

namespace turnout {
namespace {

// The last entry that starts at or before `value`, so empty ones are passed over.
Index entry_holding(const std::vector<Index>& starts, Index value) {
  return std::ranges::upper_bound(starts, value) - starts.begin() - 1;
}

// Whether a file is kept in memory after those that already are.
bool hold(Index bytes, Index& held) {
  const bool fits = held + bytes <= Corpus::kMostHeld;
  if (fits) held += bytes;
  return fits;
}

bool is_target(Index token) { return token >= 0; }

// A chat's last token is only predicted.
Index inputs_of(const TokenFile& file, Index chat) {
  return file.document_end(chat) - file.document_start(chat) - 1;
}

// Adds all of `tokens` but the last, which is only predicted, or is kNoTarget. A token that is
// stored as ~id is masked from the loss.
void add_tokens(std::vector<Index> tokens, TokenBatch& batch) {
  const std::vector<Index> marked = tokens;
  for (Index& token : tokens) token = is_target(token) ? token : ~token;
  const Index first = std::ssize(batch.tokens), length = std::ssize(tokens) - 1;
  batch.add_document(std::span(tokens).first(length), tokens.back());
  for (Index i = 0; i < length; ++i) {
    if (!is_target(marked[i + 1])) batch.mask(first + i);
  }
}

}  // namespace

Index Corpus::bytes_held_of(const std::vector<Path>& files) {
  Index held = 0;
  for (const Path& path : files) hold(static_cast<Index>(std::filesystem::file_size(path)), held);
  return held;
}

std::pair<Index, Path> Corpus::longest_chat(const std::vector<TokenFile>& files) {
  std::pair<Index, Path> longest;
  for (const TokenFile& file : files) {
    for (Index chat = 0; holds_chats(file.kind()) && chat < file.documents(); ++chat) {
      const Index inputs = inputs_of(file, chat);
      if (inputs > longest.first) longest = {inputs, file.name};
    }
  }
  return longest;
}

Index Corpus::longest_pair(const std::vector<TokenFile>& files) {
  Index longest = 0;
  for (const TokenFile& file : files) {
    for (Index chat = 0; file.kind() == TokenKind::pairs && chat < file.documents(); chat += 2)
      longest = std::max(longest, inputs_of(file, chat) + inputs_of(file, chat + 1));
  }
  return longest;
}

Corpus::Corpus(std::vector<TokenFile> files, Lengths lengths, bool keep_tails, Index held_before)
    : seq_len_(lengths.seq_len), max_len_(lengths.max_len), files_(std::move(files)) {
  Index held = held_before;
  for (Index i = 0; TokenFile& file : files_) {
    first_token_.push_back(tokens() + file.size());
    if (hold(file.file_bytes(), held)) file.keep_in_memory();
    const bool can_join = file.kind() == TokenKind::bytes || file.kind() == TokenKind::documents;
    if (i == 0 || !can_join || files_[i - 1].kind() != file.kind()) segments_.push_back({i, i});
    segments_.back().end_file = ++i;
  }
  bytes_held_ = held - held_before;
  for (Segment& segment : segments_) {
    const TokenKind kind = files_[segment.first_file].kind();
    const Index inputs =
        std::max<Index>(first_token_[segment.end_file] - first_token_[segment.first_file] - 1, 0);
    const bool drops_tail = !keep_tails && (kind == TokenKind::bytes || kind == TokenKind::shard);
    if (drops_tail) truncation_.tail_tokens += inputs % seq_len_;
    first_sequence_.push_back(sequences() + (holds_chats(kind) ? pack_chats(segment)
                                             : drops_tail      ? inputs / seq_len_
                                                               : ceil_div(inputs, seq_len_)));
  }
}

std::vector<Index> Corpus::kept_of_chat(const TokenFile& file, Index chat) const {
  const Index start = file.document_start(chat), length = file.document_end(chat) - start;
  file.require_sound_index(length > 1);
  std::vector<Index> tokens(std::min(length, max_len_ + 1));
  file.read(start, tokens);
  if (std::none_of(tokens.begin() + 1, tokens.end(), is_target)) tokens.clear();
  return tokens;
}

std::vector<Index> Corpus::kept_in_place_of(Index file, Index chat) const {
  if (shuffled_.empty()) return kept_of_chat(files_[file], chat);
  const Index other = shuffled_[first_document_[file] + chat];
  const Index its_file = entry_holding(first_document_, other);
  return kept_of_chat(files_[its_file], other - first_document_[its_file]);
}

Index Corpus::truncate_chat(const TokenFile& file, Index chat) {
  const Index inputs = inputs_of(file, chat);
  file.require_sound_index(inputs > 0);
  if (inputs <= max_len_) return inputs;
  std::vector<Index> rest(inputs - max_len_);
  file.read(file.document_end(chat) - std::ssize(rest), rest);
  const Index lost = std::ranges::count_if(rest, is_target);
  const bool is_emptied = kept_of_chat(file, chat).empty();
  if (is_emptied && file.kind() == TokenKind::pairs) {
    refuse(
        "{}: max_len={} cuts pair {} before its reply; remove such pairs, or raise max_len, which "
        "defaults to seq_len if that is set. max_len={} would keep all",
        file.name.string(), max_len_, chat / 2 + 1, longest_chat(files_).first);
  }
  truncation_.cut_targets += lost;
  if (lost > 0) ++(is_emptied ? truncation_.emptied_chats : truncation_.cut_chats);
  return is_emptied ? 0 : max_len_;
}

Index Corpus::pack_chats(Segment& segment) {
  const TokenFile& file = files_[segment.first_file];
  const bool has_pairs = file.kind() == TokenKind::pairs;
  for (Index chat = 0, room = 0; chat < file.documents(); chat += has_pairs ? 2 : 1) {
    Index inputs = truncate_chat(file, chat);
    if (has_pairs) inputs += truncate_chat(file, chat + 1);
    if (inputs > room) {
      segment.first_chats.push_back(chat);
      room = seq_len_;
    }
    room = std::max<Index>(room - inputs, 0);
  }
  segment.first_chats.push_back(file.documents());
  return std::ssize(segment.first_chats) - 1;
}

void Corpus::shuffle_chats() {
  if (chats() == 0) return;
  struct Place {
    Index inputs, document;
    auto operator<=>(const Place&) const = default;
  };
  std::vector<Place> places;
  first_document_ = {0};
  Index sides = 1;
  for (const TokenFile& file : files_) {
    const Index count = holds_chats(file.kind()) ? file.documents() : 0;
    if (file.kind() == TokenKind::pairs) sides = 2;
    for (Index chat = 0; chat < count; chat += sides) {
      const Index inputs = inputs_of(file, chat) + (sides == 2 ? inputs_of(file, chat + 1) : 0);
      // What may be truncated keeps its place, since its length there is another.
      if (inputs <= max_len_) places.push_back({inputs, first_document_.back() + chat});
    }
    first_document_.push_back(first_document_.back() + count);
  }
  std::ranges::sort(places);
  shuffled_.resize(first_document_.back());
  std::iota(shuffled_.begin(), shuffled_.end(), 0);
  for (auto first = places.begin(); first != places.end();) {
    const std::span alike(first,
                          std::ranges::upper_bound(places, first->inputs, {}, &Place::inputs));
    const CounterRng order(0, first->inputs, "packing");
    for (Index i = 0; i < std::ssize(alike); ++i) {
      const Index other = alike[order.permuted(i, std::ssize(alike))].document;
      for (Index side = 0; side < sides; ++side) shuffled_[alike[i].document + side] = other + side;
    }
    first += std::ssize(alike);
  }
}

Index Corpus::chats() const {
  Index count = 0;
  for (const TokenFile& file : files_) count += holds_chats(file.kind()) ? file.documents() : 0;
  return count;
}

std::string Corpus::name() const {
  return files_.front().name.string() +
         (files_.size() > 1 ? fmt::format(" and {} more", files_.size() - 1) : "");
}

std::string Corpus::summary() const {
  const bool has_pairs = std::ranges::count(files_, TokenKind::pairs, &TokenFile::kind) > 0;
  const std::string records = has_pairs ? plural(chats() / 2, "pair") : plural(chats(), "chat");
  return fmt::format(
      "{}{}{}", chats() > 0 ? records + ", " : "", plural(tokens(), "token"),
      truncation_.tail_tokens > 0
          ? fmt::format(" ({} after the last whole sequence)", truncation_.tail_tokens)
          : "");
}

Fingerprint Corpus::fingerprint() const {
  Checksum sampled, whole;
  for (const TokenFile& file : files_) {
    const Fingerprint own = file.fingerprint();
    sampled.add(own.sampled);
    whole.add(own.whole);
  }
  return {sampled.hex(), whole.hex()};
}

void Corpus::append(Index sequence, TokenBatch& batch) const {
  expect(sequence >= 0 && sequence < sequences());
  const Index number = entry_holding(first_sequence_, sequence),
              nth = sequence - first_sequence_[number];
  const Segment& segment = segments_[number];
  if (segment.first_chats.empty()) {
    const Index at = first_token_[segment.first_file] + nth * seq_len_;
    return append_stretch(at, std::min(at + seq_len_, first_token_[segment.end_file] - 1), batch);
  }
  const TokenFile& file = files_[segment.first_file];
  const Index before = std::ssize(batch.tokens);
  for (Index chat = segment.first_chats[nth]; chat < segment.first_chats[nth + 1]; ++chat) {
    std::vector<Index> tokens = kept_in_place_of(segment.first_file, chat);
    file.require_sound_index(!tokens.empty() || file.kind() != TokenKind::pairs);
    if (!tokens.empty()) add_tokens(std::move(tokens), batch);
  }
  file.require_sound_index(std::ssize(batch.tokens) > before);
}

void Corpus::append_stretch(Index at, Index end, TokenBatch& batch) const {
  while (at < end) {
    const Index number = entry_holding(first_token_, at), origin = first_token_[number];
    const TokenFile& file = files_[number];
    for (Index document = file.document_holding(at - origin);
         at < std::min(end, origin + file.size()); ++document) {
      const Index document_end = origin + file.document_end(document);
      const Index length = std::min(end, document_end) - at;
      file.require_sound_index(length >= 0);
      if (length == 0) continue;
      std::vector<Index> tokens(length + 1, kNoTarget);
      file.read(at - origin,
                std::span(tokens).first(at + length < document_end ? length + 1 : length));
      add_tokens(std::move(tokens), batch);
      at += length;
    }
  }
}

Sequences Sequences::of(Corpus corpus, Index first, Index end) {
  return {end - first,
          [first, shared = std::make_shared<const Corpus>(std::move(corpus))](
              Index sequence, TokenBatch& batch) { shared->append(first + sequence, batch); }};
}

Sequences Sequences::followed_by(const Sequences& more) const {
  return {count + more.count, [first = *this, more](Index sequence, TokenBatch& batch) {
            sequence < first.count ? first.append(sequence, batch)
                                   : more.append(sequence - first.count, batch);
          }};
}

bool Sequences::has_target() const {
  for (Index sequence = 0; sequence < count; ++sequence) {
    TokenBatch batch;
    append(sequence, batch);
    if (batch.target_count > 0) return true;
  }
  return false;
}

}  // namespace turnout
