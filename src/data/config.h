#pragma once

#include <algorithm>
#include <filesystem>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <vector>
#include "hf/tokenizers/tokenizer.h"

namespace turnout {

/// The files that the user named: paths, folders and globs.
struct DataPaths {
  std::vector<std::string> training{}, validation{};
  std::vector<double> weights{};       // One for each entry of `training`, or none.
  std::vector<std::string> columns{};  // Which fields of a record to read.
};

/// How those files become tokens.
struct DataConfig {
  DataPaths paths{};
  std::string chat_date{};
  bool holds_out_fraction = false;  // If so, a folder's validation split is not used.
  int rules = kLatestDataVersion;
  bool is_resumed = false;  // The tokens are then checked by their fingerprint.
  double deadline = std::numeric_limits<double>::infinity();  // When `time_limit` ends, by `now()`.
  bool shuffles = false;
};

/// How tokens become training and validation sequences.
struct PackingConfig {
  Index seq_len = 0, max_len = seq_len;
  double val_fraction = 0;
  Index longest_pair = 0;  // Each of its two chats may have `max_len` tokens.

  Index longest_chat() const { return std::max(seq_len, max_len); }
  Index longest_sequence() const { return std::max(longest_chat(), longest_pair); }
  bool operator==(const PackingConfig&) const = default;
};

/// How training sequences become batches.
struct SamplerConfig {
  Index batch = 0, seed = 0;
  bool shuffle = true;
  Index mtp_depth = 0;
};

/// What the defaults of settings depend on in the data. As constructed, it stands for data that has
/// not been read.
struct DataFacts {
  struct Counts {
    Index training = 0, validation = 0;
  };

  Index longest_chat = 0;
  std::filesystem::path longest_chat_file{};
  std::optional<Index> longest_pair{};  // 0 if the data is not preference pairs.
  bool trains_on_chats = false, has_validation_files = false;
  /// The sequences that a packing would give. It follows from the tokens and its argument alone.
  std::function<Counts(const PackingConfig&)> count = [](const PackingConfig&) { return Counts(); };
};

}  // namespace turnout
