#include "train/untrained_parts.h"

#include "core/interruption.h"
#include "hf/untrained.h"

namespace turnout {
namespace {

// The candidates that occur in the data as inputs, or with `as_targets` as targets.
std::set<Index> tokens_in(const Dataset& data, const std::vector<Index>& candidates,
                          bool as_targets) {
  constexpr Index kPiece = 1 << 16;
  std::set<Index> found;
  if (candidates.empty()) return found;
  const std::set<Index> wanted(candidates.begin(), candidates.end());
  std::vector<Index> tokens;
  for (const Corpus& source : data.sources()) {
    for (const TokenFile& file : source.files()) {
      for (Index at = 0; at < file.size(); at += kPiece) {
        check_interruption();
        tokens.resize(std::min(kPiece, file.size() - at));
        file.read(at, tokens);
        for (const Index token : tokens) {
          const Index id = token < 0 && !as_targets ? ~token : token;
          if (wanted.contains(id)) found.insert(id);
        }
      }
    }
  }
  return found;
}

}  // namespace

void adapt_untrained_parts(ModelSource& source, const Dataset& data) {
  FinetuneSpec& finetune = source.config.spec.finetune;
  if (!source.has_lora() || source.adapter) return;
  finetune.adapts_router = finetune.lora_targets.empty() && has_untrained_router(source);
  for (const std::string& matrix : {source.config.spec.embedding_name(), std::string(kHeadName)}) {
    const bool is_head = matrix == kHeadName;
    if (!finetune.trains_new_tokens || (is_head && source.config.spec.tied_embeddings) ||
        finetune.is_named_frozen(
            {ParameterSpec::matrix(matrix, 1, 1, is_head ? Role::lm_head : Role::embedding)})) {
      continue;
    }
    const std::set<Index> ids = tokens_in(data, untrained_tokens(source, matrix), is_head);
    if (!ids.empty()) finetune.trained_tokens[matrix] = {ids.begin(), ids.end()};
  }
}

}  // namespace turnout
