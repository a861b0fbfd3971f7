#include "run/reference_scores.h"

#include <algorithm>

#include "comm/collectives.h"
#include "data/data_file.h"
#include "io/atomic.h"
#include "io/checksum.h"
#include "io/format_version.h"

namespace turnout {
namespace {

using ReplyScore = ReferenceScores::Entry;

constexpr std::string_view kScoresMagic = "dposcore";
constexpr int kScoresVersion = 1;
enum ScoresField : std::uint8_t { kVersionField = 1, kOriginField, kSequencesField, kHeaderFields };

template <class Value>
std::string_view bytes_of(std::span<const Value> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

void append_scores(std::string_view bytes, std::vector<ReplyScore>& entries) {
  for (Index i = 0; i < std::ssize(bytes) / 16; ++i)
    entries.push_back(
        {integer_at<std::uint64_t>(bytes, 2 * i), integer_at<double>(bytes, 2 * i + 1)});
}

}  // namespace

ReferenceScores ReferenceScores::read(const Path& file) {
  const InputFile input(file);
  const std::string all = input.read_up_to(0, input.size());
  const auto check = [&](bool holds) {
    require(holds, "{}: it is truncated or damaged; restore it from a copy", file.string());
  };
  check(all.starts_with(kScoresMagic) && std::ssize(all) >= 8 * (kHeaderFields + 1));
  const auto field = [&](Index number) { return integer_at<std::uint64_t>(all, number); };
  check_format_version({{kFormatVersionKey, field(kVersionField)}}, kScoresVersion, file);
  const std::string_view body = std::string_view(all).substr(0, all.size() - 8);
  check(body.size() % 16 == 0 && Checksum().add(body).value() == field(std::ssize(body) / 8));
  ReferenceScores scores(field(kOriginField));
  scores.sequences_ = static_cast<Index>(field(kSequencesField));
  append_scores(body.substr(sizeof(std::uint64_t) * kHeaderFields), scores.entries_);
  check(scores.sequences_ >= 0 && std::ranges::is_sorted(scores.entries_, {}, &Entry::reply));
  return scores;
}

void ReferenceScores::write(const Path& file) const {
  const std::array<std::uint64_t, 3> header{kScoresVersion, origin_,
                                            static_cast<std::uint64_t>(sequences_)};
  std::string all(kScoresMagic);
  all.append(bytes_of<std::uint64_t>(header)).append(bytes_of<Entry>(entries_));
  const std::array checksum{Checksum().add(all).value()};
  replace_file(file, all.append(bytes_of<std::uint64_t>(checksum)));
}

std::optional<double> ReferenceScores::find(std::uint64_t reply) const {
  const auto found = std::ranges::lower_bound(entries_, reply, {}, &Entry::reply);
  if (found == entries_.end() || found->reply != reply) return std::nullopt;
  return found->log_probability;
}

// Copies of a reply may differ by rounding. The lowest score is kept, whichever came first.
void ReferenceScores::add(Communicator& comm, std::span<const Entry> own, Index sequences) {
  for (const std::string& part :
       all_gather_values(comm, std::string(bytes_of(own)), "sharing the reference's scores"))
    append_scores(part, entries_);
  std::ranges::sort(entries_, {},
                    [](const Entry& each) { return std::pair(each.reply, each.log_probability); });
  entries_.erase(std::ranges::unique(entries_, {}, &Entry::reply).begin(), entries_.end());
  sequences_ = sequences;
}

}  // namespace turnout
