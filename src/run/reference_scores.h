#pragma once

#include <optional>
#include <span>

#include "comm/communicator.h"
#include "io/files.h"

namespace turnout {

/// DPO's reference model, as the log-probability that it gave each reply. A reply is known by a
/// hash of its chat's tokens, so neither packing nor the layout matters. docs/dev/formats.md
/// describes the file.
class ReferenceScores {
 public:
  static constexpr const char* kFile = "reference.scores";

  struct Entry {
    std::uint64_t reply;
    double log_probability;
  };

  /// `origin` is a hash of all that the scores depend on.
  explicit ReferenceScores(std::uint64_t origin = 0) : origin_(origin) {}
  /// Refuses a file that is damaged.
  static ReferenceScores read(const Path& file);
  /// Atomic.
  void write(const Path& file) const;

  std::uint64_t origin() const { return origin_; }
  /// How many of the data's sequences have been scored.
  Index sequences() const { return sequences_; }
  std::optional<double> find(std::uint64_t reply) const;
  /// Collective. Adds what each rank has scored, which brings the count to `sequences`.
  void add(Communicator& comm, std::span<const Entry> own, Index sequences);

 private:
  std::uint64_t origin_;
  Index sequences_ = 0;
  std::vector<Entry> entries_;  // Sorted by reply.
};

}  // namespace turnout
