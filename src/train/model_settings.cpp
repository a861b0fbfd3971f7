#include "train/model_settings.h"

#include "core/error.h"
#include "core/interruption.h"
#include "hf/untrained.h"

namespace turnout {
namespace {

void apply_lora(ModelSource& source, Options& options) {
  FinetuneSpec& finetune = source.config.finetune;
  if (source.adapter) {
    if (options.lora_rank == 0) options.lora_rank = finetune.lora_rank;
    if (options.lora_alpha == kUnset) options.lora_alpha = finetune.lora_alpha;
    require(options.lora_rank == finetune.lora_rank && options.lora_alpha == finetune.lora_alpha,
            "{}: its lora.rank is {} and its lora.alpha {}; keep those, or merge it with 'turnout "
            "export' and start from that",
            source.adapter->folder().string(), finetune.lora_rank, finetune.lora_alpha);
  }
  if (options.lora_rank == 0) {
    require(options.lora_alpha == kUnset && options.lora_targets.empty(),
            "lora.{} is set, but lora.rank is not; set that too, as in --lora.rank=16",
            options.lora_targets.empty() ? "alpha" : "targets");
    return;
  }
  if (options.lora_alpha == kUnset) options.lora_alpha = 2 * static_cast<double>(options.lora_rank);
  finetune.lora_rank = options.lora_rank;
  finetune.lora_alpha = options.lora_alpha;
  finetune.lora_targets = options.lora_targets;
  require(options.mtp_depth == 0,
          "an adapter cannot hold prediction layers; leave out mtp.depth or lora.rank");
  require(options.bias_rate == 0,
          "an adapter cannot hold the balancing bias; leave out router.bias_rate or lora.rank");
}

// All of the router that outlasts training.
auto lasting_part(const RouterConfig& router) {
  const RoutingOptions& gate = router.options.evaluation;
  return std::tuple(router.foreign_settings(), gate.normalize, gate.score, gate.scale, gate.groups,
                    gate.top_groups, gate.group_best, gate.capacity_factor);
}

// Of `candidates`, those that the data feeds to the model, or else those that it has it predict.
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

void apply_model_settings(ModelSource& source, Options& options) {
  apply_lora(source, options);
  const auto before = lasting_part(source.config.router);
  source.set_router(options.router, options.bias_rate > 0);
  require(!source.has_lora() || lasting_part(source.config.router) == before,
          "an adapter cannot hold a change of router; leave out the router settings that act "
          "outside training, or lora.rank");
  options.router = source.config.router.settings;
  source.config.mtp_depth = options.mtp_depth;
  source.config.finetune.freeze = options.freeze;
}

void adapt_untrained_parts(ModelSource& source, const Options& options, const Dataset& data) {
  FinetuneSpec& finetune = source.config.finetune;
  if (!source.has_lora() || source.adapter) return;
  finetune.adapts_router = options.lora_targets.empty() && has_untrained_router(source);
  for (const std::string matrix : {kEmbeddingName, kHeadName}) {
    const bool is_head = matrix == kHeadName;
    if (!options.lora_new_tokens || (is_head && source.config.tied_embeddings) ||
        finetune.is_named_frozen({matrix, {}})) {
      continue;
    }
    const std::set<Index> ids = tokens_in(data, untrained_tokens(source, matrix), is_head);
    if (!ids.empty()) finetune.trained_tokens[matrix] = {ids.begin(), ids.end()};
  }
}

}  // namespace turnout
