#pragma once

#include "data/config.h"
#include "data/token_file.h"
#include "hf/source.h"
#include "hf/tokenizers/tokenizer.h"
#include "io/cache.h"

namespace turnout {

/// Opens a user's files as tokens for one model. Those that need tokenising go through a cache.
class Preparation {
 public:
  /// The source may get the byte tokenizer, and end-of-turn tokens that prepared files name.
  Preparation(ModelSource& source, const DataConfig& config, Log log);

  /// Says what was left out of the files.
  std::vector<TokenFile> open(const std::vector<Path>& paths);

  const ModelSource& source() const { return source_; }
  Tokenizer& tokenizer() { return tokenizer_; }
  /// The cache must outlive the files that `open` returns.
  const std::shared_ptr<TokenCache>& cache() const { return cache_; }

 private:
  TokenFile open(const Path& path);
  void use_bytes_unless_tokenized(const Path& path);
  Path prepared(const Path& path);
  void review(const TokenFile& file);

  ModelSource& source_;
  DataConfig config_;
  Log log_;
  Tokenizer tokenizer_;
  std::string tokenizer_key_;
  std::shared_ptr<TokenCache> cache_ = std::make_shared<TokenCache>();
  std::set<std::string> said_;
};

}  // namespace turnout
