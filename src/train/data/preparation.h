#pragma once

#include "io/token_file.h"
#include "model/files/source.h"
#include "train/data/tokenizer.h"
#include "train/options.h"

namespace turnout {

/// Read as bytes, such a file would train the model on its punctuation.
bool needs_parsing(const Path& path);

/// Opens a user's files as tokens for one model. Those that need tokenising go through a cache.
class Preparation {
 public:
  /// Gives the source the run's chat template, and the byte tokenizer if it needs that. Fills in
  /// `chat_date`, if the template reads it.
  Preparation(ModelSource& source, Options& options, Notify notify);

  /// Says what was left out of the files. `setting` is for messages.
  std::vector<TokenFile> open(const std::vector<std::string>& patterns, std::string_view setting);

 private:
  TokenFile open(const Path& path);
  void use_bytes_unless_tokenized(const Path& path);
  Path prepared(const Path& path);
  void review(const TokenFile& file);

  ModelSource& source_;
  std::vector<std::string> columns_;
  Notify notify_;
  Tokenizer tokenizer_;
  std::string tokenizer_key_;
  std::set<std::string> said_;
};

}  // namespace turnout
