#include "train/data/holdout.h"

#include <algorithm>
#include <set>

#include "core/interruption.h"

namespace turnout {
namespace {

struct Record {
  std::uint64_t hash;
  Index tokens, documents;
};

void add_records_of(const TokenFile& file, std::vector<Record>& records) {
  std::vector<Index> tokens;
  for (Index document = 0, start = 0; document < file.documents();) {
    if (records.size() % 1024 == 0) check_interruption();
    Checksum checksum;
    const Index first_document = document, first_token = start;
    for (bool goes_on = true; goes_on && document < file.documents(); ++document) {
      const Index end = file.document_end(document);
      file.require_sound_index(end >= start);
      tokens.resize(end - start);
      file.read(std::exchange(start, end), tokens);
      checksum.add({reinterpret_cast<const char*>(tokens.data()), tokens.size() * sizeof(Index)});
      goes_on = file.record_goes_on(document);
    }
    records.push_back({checksum.value(), start - first_token, document - first_document});
  }
}

// Equal records count as one, with the tokens of them all.
std::vector<Record> distinct_by_hash(std::vector<Record> records) {
  std::ranges::sort(records, {}, &Record::hash);
  std::vector<Record> distinct;
  for (const Record& record : records) {
    if (distinct.empty() || distinct.back().hash != record.hash)
      distinct.push_back({record.hash, 0, 0});
    distinct.back().tokens += record.tokens;
  }
  return distinct;
}

}  // namespace

std::optional<RecordSplit> hold_out_records(const std::vector<TokenFile>& files, double fraction) {
  if (!std::ranges::all_of(files, &TokenFile::has_records)) return std::nullopt;
  std::vector<Record> records;
  double wanted = 0;
  for (const TokenFile& file : files) {
    add_records_of(file, records);
    wanted += fraction * static_cast<double>(file.size());
  }
  const std::vector<Record> distinct = distinct_by_hash(records);
  std::set<std::uint64_t> chosen;
  double taken = 0;
  for (const Record& record : distinct) {
    // One that would overshoot by more than a half is passed over.
    if (taken >= wanted || taken + static_cast<double>(record.tokens) > 1.5 * wanted) continue;
    chosen.insert(record.hash);
    taken += static_cast<double>(record.tokens);
  }
  const bool has_chats = std::ranges::any_of(
      files, [](const TokenFile& file) { return file.kind() == TokenKind::chats; });
  if (!has_chats && (taken < wanted / 2 || chosen.size() == distinct.size())) return std::nullopt;
  if (chosen.empty() && !distinct.empty())
    chosen.insert(std::ranges::min(distinct, {}, &Record::tokens).hash);
  if (chosen.size() == distinct.size() && !chosen.empty()) chosen.erase(chosen.begin());

  RecordSplit split;
  for (auto record = records.begin(); const TokenFile& file : files) {
    std::vector<bool> is_held_out;
    for (; std::ssize(is_held_out) < file.documents(); ++record)
      is_held_out.insert(is_held_out.end(), record->documents, chosen.contains(record->hash));
    split.held_out.push_back(file.select(is_held_out));
    is_held_out.flip();
    split.training.push_back(file.select(is_held_out));
  }
  return split;
}

}  // namespace turnout
