#pragma once

#include "generate/batcher.h"
#include "generate/options.h"
#include "hf/source.h"
#include "hf/tokenizers/tokenizer.h"

namespace turnout {

/// A model that is opened to generate. Its weights are loaded last, because the prompts decide the
/// cache's size, and a bad prompt should be refused at once.
class Generator {
 public:
  explicit Generator(const GenerateOptions& options);
  /// Greedy, for scoring.
  Generator(ModelSource source, GivenSettings settings, const Path& folder, Log log);
  Generator(const Generator&) = delete;
  Generator& operator=(const Generator&) = delete;

  const Log& log() const { return log_; }
  const ModelSpec& spec() const { return source_.config.spec; }
  Index tokens() const { return config_.tokens; }
  bool reads_bytes() const { return source_.tokenizer.kind() == TokenizerFiles::Kind::bytes; }
  /// Refuses a model that has none.
  Tokenizer& tokenizer();

  /// Refuses a prompt that the model cannot take. The request's limit is at most `tokens`, which is
  /// 1 or more. `is_text` says that the tokenizer made the prompt.
  Request request_for(EncodedPrompt prompt, bool is_text, Index tokens);
  /// Loads the weights, with a cache for so many sequences of so many positions.
  Batcher& load(Index positions, Index sequences);
  Batcher& load(std::span<const Request> requests);

 private:
  Generator(const GenerateOptions& options, GivenSettings settings, const Path& folder);

  Log log_;
  std::string name_;
  ModelSource source_;
  GivenSettings settings_;
  DecodingConfig config_{};
  Tokenizer tokenizer_;
  std::map<bool, std::vector<Index>> text_ends_;  // By whether the prompt is a chat.
  std::map<std::string, Index> repeats_;          // By the prompts' hashes.
  std::unique_ptr<Engine> engine_;
  std::optional<Batcher> batcher_;
};

}  // namespace turnout
