#include "model/model.h"
#include "core/error.h"
#include "nn/embedding.h"
#include "nn/lm_head.h"
#include "nn/mixers/mixer_branch.h"
#include "nn/moe/feed_forward.h"
#include "nn/mtp_projection.h"
#include "ops/elementwise.h"

namespace turnout {
namespace {

// Granite computes x += m · f(norm(x)). The residual stream holds x / m instead, so that branches
// add to it unscaled; RMSNorm then gives the same result with epsilon / m².
NormSpec residual_norm(const ModelSpec& spec) {
  const double multiplier = spec.multipliers.residual;
  return {static_cast<float>(spec.norm_epsilon / (multiplier * multiplier)),
          spec.has_zero_centered_norms};
}

ModuleScope scope_of(const ModuleScope& root, NodeId node, std::string prefix) {
  return {root.parameters, root.finetune, root.ropes, root.hidden, node, std::move(prefix)};
}

LmHead::Options head_options(const ModelSpec& spec, Index depth) {
  return {depth, depth < spec.mtp_depth, static_cast<float>(spec.multipliers.logits),
          static_cast<float>(spec.logit_soft_cap), spec.vocabulary * spec.hidden};
}

std::optional<TokenRows> declare_token_rows(Parameters& parameters, const ModelSpec& spec,
                                            const std::string& name, WeightId table) {
  const auto found = spec.finetune.trained_tokens.find(name);
  if (found == spec.finetune.trained_tokens.end()) return std::nullopt;
  require(std::ranges::max(found->second) < spec.vocabulary &&
              !(name == kHeadName && spec.tied_embeddings),
          "the adapter's trainable_token_indices for {} do not fit the model; merge it with PEFT",
          name);
  return TokenRows(parameters, table, found->second);
}

}  // namespace

template <class Kind, class... Args>
Kind& Model::add(Args&&... args) {
  auto module = std::make_unique<Kind>(std::forward<Args>(args)...);
  Kind& added = *module;
  modules_.push_back(std::move(module));
  return added;
}

// The order of the declarations is that of the tensors in a checkpoint, and of the terms of the
// gradient norm, so stored runs depend on it.
Model::Model(Parameters& parameters, const ModelSpec& spec)
    : hidden_(spec.hidden), layers_(spec.layer_count()), is_frozen_(spec.finetune.lora_rank > 0) {
  const ModuleScope root{parameters, spec.finetune, ropes_, spec.hidden};
  const ModuleScope at_head = root.at(kLmHeadNode);
  const WeightId table = root.at(kEmbeddingNode)
                             .declare(ParameterSpec::matrix(spec.embedding_name(), spec.vocabulary,
                                                            hidden_, Role::embedding));
  const RmsNorm final_norm(at_head, spec.names.trunk + spec.names.final_norm, hidden_,
                           residual_norm(spec));
  const WeightId head_weight = spec.tied_embeddings
                                   ? parameters.declare_tied_use(at_head.node, table)
                                   : at_head.declare(ParameterSpec::matrix(
                                         kHeadName, spec.vocabulary, hidden_, Role::lm_head));
  if (spec.tied_embeddings) parameters.add_alias(table, {kHeadName, false});

  auto& embedding = add<Embedding>(
      table, static_cast<float>(spec.multipliers.embedding / spec.multipliers.residual),
      spec.padding_token);
  for (Index layer = 0; layer < layers_; ++layer) add_block(root, spec, layer);
  auto& head = add<LmHead>(final_norm, head_weight, head_options(spec, 0));
  if (spec.mtp_depth > 0) add_mtp_layers(root, spec, table, head_weight);

  if (const auto rows = declare_token_rows(parameters, spec, kHeadName, head_weight))
    head.train_rows(*rows);
  if (const auto rows = declare_token_rows(parameters, spec, spec.embedding_name(), table)) {
    embedding.train_rows(*rows);
    if (spec.tied_embeddings) head.train_rows(rows->tied_use(parameters, head_weight));
  }
  parameters.freeze(spec.finetune);
  parameters.quantize(spec.quantization, layers_);
  index_nodes(spec);
}

void Model::add_block(const ModuleScope& root, const ModelSpec& spec, Index index) {
  const ModuleScope block = scope_of(root, {nullptr, index}, spec.block_name(index));
  const LayerSpec& layer = spec.block(index);
  const NormSpec norm = residual_norm(spec);
  if (layer.mixer) {
    add<MixerBranch>(block, *layer.mixer,
                     MixerBranch::Options{layer.mixer_name, spec.names.mixer_norm, norm,
                                          spec.feed_forward.has_sandwich_norms});
  }
  if (layer.feed_forward == LayerSpec::FeedForward::dense) {
    add<FeedForward>(block, spec.feed_forward, norm, spec.dense_width);
  } else if (layer.feed_forward == LayerSpec::FeedForward::moe) {
    const Index mtp_depth = std::max<Index>(index - layers_ + 1, 0);
    auto& branch = add<FeedForward>(block, spec.feed_forward, norm, spec.moe, mtp_depth);
    if (index == spec.blocks() - 1) branch.skip_unread_tokens();
  }
}

// They are all in the pipeline's last chunk, where every schedule takes them in the same order. So
// they can add to the head's own gradient, and share one more for the embedding.
void Model::add_mtp_layers(const ModuleScope& root, const ModelSpec& spec, WeightId embedding,
                           WeightId head) {
  Parameters& parameters = root.parameters;
  const WeightId table = parameters.declare_tied_use({&kMtpProjectionNode, 1}, embedding);
  for (Index depth = 1; depth <= spec.mtp_depth; ++depth) {
    const Index block = layers_ + depth - 1;
    const ModuleScope scope = scope_of(root, {&kMtpProjectionNode, depth}, spec.block_name(block));
    if (depth > 1) parameters.use_again(scope.node, table);
    parameters.use_again({&kLmHeadNode, depth}, head);
    parameters.add_alias(embedding, {scope.prefix + "embed_tokens.weight", true});
    parameters.add_alias(head, {scope.prefix + "shared_head.head.weight", true});
    add<MtpProjection>(scope, table, spec.padding_token, static_cast<float>(spec.norm_epsilon));
    add_block(root, spec, block);
    add<LmHead>(RmsNorm(scope.at(kLmHeadNode), "shared_head.norm", hidden_, residual_norm(spec)),
                head, head_options(spec, depth));
  }
}

void Model::index_nodes(const ModelSpec& spec) {
  Index last_block = -1;
  for (const auto& module : modules_) {
    const std::vector<NodeId> nodes = module->nodes();
    for (const NodeId node : nodes) {
      const bool starts_block =
          node.is_in_block() && std::exchange(last_block, node.layer) != node.layer;
      const Place place{module.get(), node == nodes.front(), node == nodes.back(), starts_block};
      expect(places_.emplace(node, place).second);
      (spec.mtp_depth_of(node) == 0 ? graph_.nodes : graph_.mtp_nodes).push_back(node);
    }
  }
}

std::vector<std::vector<CachedTensor>> Model::cached(const CacheSize& size) const {
  std::vector<std::vector<CachedTensor>> by_layer(layers_);
  for (const NodeId node : graph_.nodes) {
    const Place& place = places_.at(node);
    if (!node.is_in_block() || !place.is_first) continue;
    for (const CachedTensor& tensor : place.module->cached(size))
      by_layer[node.layer].push_back(tensor);
  }
  return by_layer;
}

// A module needs no temporaries of the one before it, so the transient arena is cleared whenever
// one begins. A deferred weight gradient holds that off until it has run. So does a recomputed
// block, whose activations are there until its first node's weight gradient.
void Model::release_transients(const Action& action, const Place& place, PassState& state) {
  Index& users = state.transient_users_;
  const bool begins_module = (action.phase == Phase::forward && place.is_first) ||
                             (action.phase == Phase::recompute && place.starts_block) ||
                             (action.phase == Phase::backward_input && place.is_last);
  if (begins_module && users == 0) state.pass.clear_transients();
  if (action.phase == Phase::recompute && place.starts_block) ++users;
  if (action.phase == Phase::backward_input && action.node.type->defers_weight_gradient) ++users;
  if (action.phase == Phase::backward_weights)
    users -= place.starts_block && state.pass.remat.layers ? 2 : 1;
}

void Model::run(const Action& action, PassState& state) const {
  Pass& pass = state.pass;
  if (!pass.residual)
    pass.residual =
        pass.persistent.allocate("residual stream", DType::f32, {pass.batch.size(), hidden_});
  if (action.node.type->position == NodeType::Position::stage_boundary) return;
  const Place& place = places_.at(action.node);
  release_transients(action, place, state);
  SavedState& saved = state.saved_[place.module];
  const bool is_checkpointed = action.node.is_in_block() && pass.remat.layers && pass.saves();
  if (!is_checkpointed || !action.runs_forward()) return place.module->run(action, pass, saved);

  // The block keeps only a copy of its input, and its recomputation runs on that copy.
  Tensor& input = state.block_inputs_[action.node.layer];
  if (action.phase == Phase::forward && place.starts_block) {
    input = pass.saved.allocate("block input", DType::f32, pass.residual.shape());
    copy(pass.context, pass.residual, input);
  }
  place.module->run(
      action, pass.without_saving(action.phase == Phase::forward ? pass.residual : input), saved);
}

double Model::flops(const Action& action, Index seq_len, double saved_share) const {
  const auto place = places_.find(action.node);
  if (place == places_.end() || !action.belongs_to_pass()) return 0;
  if (is_frozen_ && action.phase == Phase::backward_weights) return 0;
  return place->second.module->flops(action, {seq_len, saved_share, is_frozen_});
}

double Model::context_bytes(const Action& action, Index ranks, DType precision) const {
  const auto place = places_.find(action.node);
  if (ranks == 1 || place == places_.end() || !action.belongs_to_pass()) return 0;
  return place->second.module->context_bytes(action, ranks, precision);
}

Index Model::sent_bytes(const Action& action, const TokenLoad& load, Index ranks,
                        DType precision) const {
  return places_.at(action.node).module->sent_bytes(action, load, ranks, precision);
}

}  // namespace turnout
