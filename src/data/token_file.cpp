#include "data/token_file.h"

#include <algorithm>
#include <vector>

#include "core/error.h"
#include "core/interruption.h"
#include "io/cache.h"
#include "io/plain_text.h"

namespace turnout {
namespace {

constexpr Index kPartBytes = Index{1} << 20;
constexpr Index kMostParts = 256;

// Number `i` of `count` that are spread evenly over `all`, ends included.
Index spread(Index i, Index count, Index all) {
  return i * (all - 1) / std::max<Index>(count - 1, 1);
}

template <class Unsigned>
Index widened(std::string_view bytes, Index i, bool is_signed) {
  return is_signed ? Index{integer_at<std::make_signed_t<Unsigned>>(bytes, i)}
                   : Index{integer_at<Unsigned>(bytes, i)};
}

}  // namespace

TokenFile::TokenFile(const Path& path, Index vocabulary)
    : name(path),
      file_(path),
      layout_(TokenLayout::read(file_).value_or(TokenLayout{.tokens = file_.size()})),
      vocabulary_(vocabulary) {
  check_sample();
  if (layout_.document_end) check_documents();
}

void TokenFile::check_sample() {
  const Index width = layout_.token_bytes, bytes = size() * width;
  const Index all = ceil_div(bytes, kPartBytes), parts = std::min(all, kMostParts);
  checksum_.add(width).add(size());
  std::vector<Index> tokens;
  for (Index i = 0; i < parts; ++i) {
    check_interruption();
    const Index offset = spread(i, parts, all) * kPartBytes;
    const std::string part =
        file_.read(layout_.first_byte + offset, std::min(kPartBytes, bytes - offset));
    checksum_.add(part);
    if (kind() == TokenKind::bytes) {
      require_plain_text(part, name, offset);
      if (i == 0)
        is_windows_text_ =
            part.starts_with(kByteOrderMark) || part.find("\r\n") != std::string::npos;
    } else {
      tokens.resize(part.size() / width);
      decode(part, offset / width, tokens.data());
    }
  }
}

void TokenFile::check_documents() {
  const Index count = std::min(documents(), kMostParts);
  checksum_.add(static_cast<Index>(kind())).add(documents());
  Index end = 0;
  for (Index i = 0; i < count; ++i) {
    const Index next = document_end(count == 1 ? 0 : spread(i, count, documents()));
    require_sound_index(next >= end);
    checksum_.add(end = next);
  }
  require_sound_index(end == size());
}

void TokenFile::require_sound_index(bool is_sound) const {
  if (is_sound) return;
  refuse("{}: its list of documents is damaged; copy or make it again",
         (layout_.index ? *layout_.index : file_).path().string());
}

Fingerprint TokenFile::fingerprint() const {
  // A prepared file's note is left out, because it can change while the tokens stay the same.
  Checksum whole;
  whole.add(remembered_hash(path(), "tokens", [&] {
    const Index bytes = file_.size() - layout_.first_byte - std::ssize(note());
    return Checksum().add_range(InputFile(path()), layout_.first_byte, bytes).hex();
  }));
  if (layout_.index) whole.add(content_hash(layout_.index->path()));
  return {checksum_.hex(), whole.hex()};
}

TokenFile::Run TokenFile::run_holding(Index Run::* counted, Index number) const {
  return runs_.empty() ? Run{} : *std::prev(std::ranges::upper_bound(runs_, number, {}, counted));
}

Index TokenFile::document_end(Index document) const {
  if (!layout_.document_end) return size();
  const Run run = run_holding(&Run::document, document);
  const Index end = layout_.document_end(layout_.index ? *layout_.index : file_,
                                         document + run.documents_skipped);
  require_sound_index(end >= run.tokens_skipped && end - run.tokens_skipped <= size());
  return end - run.tokens_skipped;
}

bool TokenFile::record_goes_on(Index document) const {
  return has_records() &&
         layout_.record_goes_on(file_,
                                document + run_holding(&Run::document, document).documents_skipped);
}

TokenFile TokenFile::select(const std::vector<bool>& is_kept) const {
  expect(runs_.empty() && std::ssize(is_kept) == documents());
  TokenFile selection = *this;
  Index kept = 0, tokens = 0;
  for (Index first = 0, end = 0; first < documents(); first = end) {
    while (end < documents() && is_kept[end] == is_kept[first]) ++end;
    if (!is_kept[first]) continue;
    const Index start = document_start(first), length = document_end(end - 1) - start;
    require_sound_index(length >= 0);
    selection.runs_.push_back({kept, tokens, first - kept, start - tokens});
    kept += end - first;
    tokens += length;
  }
  selection.runs_.push_back({kept, tokens, 0, 0});
  return selection;
}

Index TokenFile::document_holding(Index token) const {
  Index low = 0;
  for (Index high = documents() - 1; low < high;) {
    const Index middle = (low + high) / 2;
    document_end(middle) <= token ? low = middle + 1 : high = middle;
  }
  return low;
}

void TokenFile::keep_in_memory() {
  file_.keep_in_memory();
  if (layout_.index) layout_.index->keep_in_memory();
}

void TokenFile::read(Index first, std::span<Index> tokens) const {
  expect(first >= 0 && first + std::ssize(tokens) <= size());
  first += run_holding(&Run::token, first).tokens_skipped;
  decode(file_.read(layout_.first_byte + first * layout_.token_bytes,
                    std::ssize(tokens) * layout_.token_bytes),
         first, tokens.data());
}

void TokenFile::decode(std::string_view bytes, Index first, Index* target) const {
  const Index width = layout_.token_bytes, mask = layout_.has_mask ? Index{1} << 31 : 0;
  for (Index i = 0, count = std::ssize(bytes) / width; i < count; ++i) {
    const Index stored = width == 1   ? widened<std::uint8_t>(bytes, i, layout_.is_signed)
                         : width == 2 ? widened<std::uint16_t>(bytes, i, layout_.is_signed)
                         : width == 4 ? widened<std::uint32_t>(bytes, i, layout_.is_signed)
                                      : integer_at<Index>(bytes, i);
    const Index id = stored & ~mask;
    if (id < 0 || id >= vocabulary_) {
      refuse("{}: token {} is {}, but the model's vocab_size is {}; use a model that fits the data",
             name.string(), first + i, id, vocabulary_);
    }
    target[i] = (stored & mask) != 0 ? ~id : id;
  }
}

}  // namespace turnout
