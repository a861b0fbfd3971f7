#include "data/holdout.h"

#include <algorithm>

#include "core/function_ref.h"
#include "core/interruption.h"

namespace turnout {
namespace {

struct Record {
  std::uint64_t hash;
  Index tokens, documents;
};

// Only the records whose length is wanted are read and hashed.
std::vector<Record> records_of(const TokenFile& file, FunctionRef<bool(Index)> is_length_wanted) {
  std::vector<Record> records;
  std::vector<Index> tokens;
  for (Index first = 0, end = 0; file.has_records() && first < file.documents(); first = end) {
    if (records.size() % 1024 == 0) check_interruption();
    for (end = first + 1; end < file.documents() && file.record_goes_on(end - 1);) ++end;
    const Index length = file.document_end(end - 1) - file.document_start(first);
    Checksum checksum;
    for (Index document = first; document < end && is_length_wanted(length); ++document) {
      const Index start = file.document_start(document);
      file.require_sound_index(file.document_end(document) >= start);
      tokens.resize(file.document_end(document) - start);
      file.read(start, tokens);
      checksum.add({reinterpret_cast<const char*>(tokens.data()), tokens.size() * sizeof(Index)});
    }
    records.push_back({checksum.value(), length, end - first});
  }
  return records;
}

std::vector<Record> records_of(const TokenFile& file) {
  return records_of(file, [](Index) { return true; });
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

RecordSet records_in(const TokenFile& file) {
  RecordSet set;
  for (const Record& record : records_of(file)) set.emplace(record.tokens, record.hash);
  return set;
}

std::optional<RecordSet> choose_records(const std::vector<TokenFile>& files, double fraction) {
  if (!std::ranges::all_of(files, &TokenFile::has_records)) return std::nullopt;
  std::vector<Record> records;
  double wanted = 0;
  for (const TokenFile& file : files) {
    std::ranges::copy(records_of(file), std::back_inserter(records));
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
  const bool has_chats =
      std::ranges::any_of(files, [](const TokenFile& file) { return holds_chats(file.kind()); });
  if (!has_chats && (taken < wanted / 2 || chosen.size() == distinct.size())) return std::nullopt;
  if (chosen.empty() && !distinct.empty())
    chosen.insert(std::ranges::min(distinct, {}, &Record::tokens).hash);
  if (chosen.size() == distinct.size() && !chosen.empty()) chosen.erase(chosen.begin());

  RecordSet set;
  for (const Record& record : records) {
    if (chosen.contains(record.hash)) set.emplace(record.tokens, record.hash);
  }
  return set;
}

RecordSplit split_records(const std::vector<TokenFile>& files, const RecordSet& held_out) {
  const auto is_length_wanted = [&](Index tokens) {
    const auto next = held_out.lower_bound({tokens, 0});
    return next != held_out.end() && next->first == tokens;
  };
  RecordSplit split;
  for (const TokenFile& file : files) {
    std::vector<bool> is_held_out;
    const Index before = split.held_out_records;
    for (const Record& record : records_of(file, is_length_wanted)) {
      const bool is_in = held_out.contains({record.tokens, record.hash});
      is_held_out.insert(is_held_out.end(), record.documents, is_in);
      split.held_out_records += is_in ? 1 : 0;
    }
    if (split.held_out_records == before) {
      split.training.push_back(file);
      continue;
    }
    split.held_out.push_back(file.select(is_held_out));
    is_held_out.flip();
    split.training.push_back(file.select(is_held_out));
  }
  return split;
}

}  // namespace turnout
