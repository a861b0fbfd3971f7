#include "data/token_sources.h"
#include "core/error.h"
#include "core/plural.h"
#include "data/selection.h"

namespace turnout {
namespace {

// A file that is named on both sides is meant, as to test overfitting. A copy of one is a leak.
void require_no_copies(const std::vector<TokenFile>& training,
                       const std::vector<TokenFile>& validation) {
  for (const TokenFile& held_out : validation) {
    for (const TokenFile& file : training) {
      require(file.size() == 0 || file.size() != held_out.size() ||
                  std::filesystem::equivalent(file.name, held_out.name) ||
                  file.fingerprint().whole != held_out.fingerprint().whole,
              "{} has the same tokens as {}, so validation would score what is trained; leave one "
              "out, or name the same file as both data and val_data",
              held_out.name.string(), file.name.string());
    }
  }
}

// One objective trains and validates a whole run. Returns 0 if there are no pairs.
Index longest_pair_of(const Dataset::Files& files) {
  std::vector<TokenFile> all = files.validation;
  for (const auto& source : files.sources) all.insert(all.end(), source.begin(), source.end());
  const auto pairs = std::ranges::find(all, TokenKind::pairs, &TokenFile::kind);
  if (pairs == all.end()) return 0;
  for (const TokenFile& file : all) {
    require(file.kind() == TokenKind::pairs || file.size() == 0,
            "{} has preference pairs, and {} has none; DPO takes only pairs, so leave one out",
            pairs->name.string(), file.name.string());
  }
  return Corpus::longest_pair(all);
}

}  // namespace

TokenSources TokenSources::for_training(const DataConfig& config, Preparation& preparation,
                                        const Log& log) {
  const DataPaths& given = config.paths;
  require(given.weights.empty() || given.weights.size() == given.training.size(),
          "data_weights has {}, but data has {}; give one for each, and put a glob in quotes",
          plural(std::ssize(given.weights), "number"),
          plural(std::ssize(given.training), "entry", "entries"));
  const DataFiles paths = select_for_training(config, log);
  TokenSources sources;
  Dataset::Files& files = sources.files_;
  files.cache = preparation.cache();
  files.rules = config.rules;
  files.shuffles = config.shuffles;
  for (const auto& source : paths.sources) files.sources.push_back(preparation.open(source));
  files.validation = preparation.open(paths.validation);
  for (const auto& source : files.sources) {
    if (!config.is_resumed) require_no_copies(source, files.validation);
  }
  return sources;
}

TokenSources TokenSources::for_scoring(const DataConfig& config, Preparation& preparation,
                                       const Log& log) {
  const DataPaths& given = config.paths;
  const bool has_validation = !given.validation.empty();
  if (has_validation && !given.training.empty()) log.info("scoring val_data, and not data");
  TokenSources sources;
  Dataset::Files& files = sources.files_;
  files.cache = preparation.cache();
  files.validation_setting = has_validation ? "val_data" : "data";
  files.validation = preparation.open(select_for_scoring(
      has_validation ? given.validation : given.training, files.validation_setting, log));
  return sources;
}

DataFacts TokenSources::facts() const {
  DataFacts facts{.longest_pair = longest_pair_of(files_),
                  .has_validation_files = !files_.validation.empty()};
  std::tie(facts.longest_chat, facts.longest_chat_file) = Corpus::longest_chat(files_.validation);
  for (const auto& source : files_.sources) {
    const auto [longest, file] = Corpus::longest_chat(source);
    facts.trains_on_chats |= longest > 0;
    if (longest > facts.longest_chat)
      std::tie(facts.longest_chat, facts.longest_chat_file) = std::tie(longest, file);
  }
  facts.count = [this](const PackingConfig& packing) {
    const auto data = packed(packing);
    return DataFacts::Counts{data->training_sequences(), data->validation().count};
  };
  return facts;
}

std::shared_ptr<const Dataset> TokenSources::packed(const PackingConfig& packing) const {
  if (latest_ && latest_->packing() == packing) return latest_;
  latest_.reset();
  return latest_ = std::make_shared<const Dataset>(files_, packing);
}

}  // namespace turnout
