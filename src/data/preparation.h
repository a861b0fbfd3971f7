#pragma once

#include "data/token_file.h"
#include "hf/source.h"
#include "hf/tokenizers/tokenizer.h"
#include "io/cache.h"
#include "settings/given.h"

namespace turnout {

/// Opens a user's files as tokens for one model. Those that need tokenising go through a cache.
class Preparation {
 public:
  /// Gives the source the run's chat template, and the byte tokenizer if it needs that. Fills in
  /// `chat_date`, if the template reads it.
  Preparation(ModelSource& source, Options& options, Notify notify);

  /// Says what was left out of the files.
  std::vector<TokenFile> open(const std::vector<Path>& paths);

  const ModelSource& source() const { return source_; }
  Tokenizer& tokenizer() { return tokenizer_; }
  /// It must outlive the files.
  const std::shared_ptr<TokenCache>& cache() const { return cache_; }

 private:
  TokenFile open(const Path& path);
  void use_bytes_unless_tokenized(const Path& path);
  Path prepared(const Path& path);
  void review(const TokenFile& file);

  ModelSource& source_;
  std::vector<std::string> columns_;
  Circumstances circumstances_;
  Notify notify_;
  Tokenizer tokenizer_;
  std::string tokenizer_key_;
  std::shared_ptr<TokenCache> cache_ = std::make_shared<TokenCache>();
  std::set<std::string> said_;
};

}  // namespace turnout
