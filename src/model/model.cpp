#include "model/model.h"

#include "core/error.h"
#include "ops/elementwise.h"
#include "ops/gemm.h"
#include "ops/vocabulary.h"

namespace turnout {
namespace {

// Whether the action starts a residual branch, so that no earlier transient is needed by it.
bool starts_branch(const Action& action) {
  const Node node = action.site.node;
  if (action.phase == Phase::backward_weights) return false;
  if (action.phase == Phase::recompute) return node == Node::attention;
  const Node first_of_four = action.phase == Phase::forward ? Node::route : Node::combine;
  return node == Node::attention || node == Node::head || node == Node::merge ||
         node == first_of_four;
}

// How the action changes PassState::transient_users.
Index new_transient_users(const Action& action, const Remat& remat) {
  const bool attends = action.site.node == Node::attention;
  if (action.phase == Phase::forward) return 0;
  if (action.phase == Phase::recompute) return attends ? 1 : 0;
  if (action.phase == Phase::backward_weights) {
    const bool ends_recomputed_block = attends && remat.layers;
    return -1 - (ends_recomputed_block ? 1 : 0);
  }
  return defers_weight_gradient(action.site.node) ? 1 : 0;
}

}  // namespace

Model::Model(Parameters& parameters, const ModelConfig& config)
    : hidden_(config.hidden),
      padding_token_(config.padding_token),
      experts_(config.experts),
      embedding_scale_(
          static_cast<float>(config.multipliers.embedding / config.multipliers.residual)),
      logit_scale_(static_cast<float>(config.multipliers.logits)),
      embedding_(
          parameters.declare({Node::embed}, kEmbeddingName, {config.vocabulary, config.hidden})),
      final_norms_{RmsNorm(parameters, {Node::head}, "model.norm.weight", config)},
      head_(config.tied_embeddings
                ? parameters.declare_tied_use({Node::head}, embedding_)
                : parameters.declare({Node::head}, kHeadName, {config.vocabulary, config.hidden})) {
  if (config.tied_embeddings) parameters.add_alias(embedding_, {kHeadName, false});
  for (Index layer = 0; layer < config.layers; ++layer) add_block(parameters, config);
  if (config.mtp_depth > 0) add_prediction_layers(parameters, config);
  add_token_rows(parameters, config);
  parameters.freeze(config.finetune);
}

void Model::add_block(Parameters& parameters, const ModelConfig& config) {
  const Index layer = std::ssize(blocks_);
  blocks_.push_back({SelfAttention(parameters, block_name(layer), config, layer),
                     FeedForward(parameters, block_name(layer), config, layer)});
}

void Model::add_token_rows(Parameters& parameters, const ModelConfig& config) {
  for (const auto& [name, ids] : config.finetune.trained_tokens) {
    const bool is_head = name == kHeadName;
    require(std::ranges::max(ids) < config.vocabulary && !(is_head && config.tied_embeddings),
            "the adapter's trainable_token_indices for {} do not fit the model; merge it with PEFT",
            name);
    (is_head ? head_rows_ : embedding_rows_).emplace(parameters, is_head ? head_ : embedding_, ids);
  }
  if (embedding_rows_ && config.tied_embeddings)
    head_rows_ = embedding_rows_->tied_use(parameters, head_);
}

// They are all in the last chunk, where every schedule takes them in the same order. So they can
// share the head's gradient, and one more for the embedding.
void Model::add_prediction_layers(Parameters& parameters, const ModelConfig& config) {
  const WeightId embedding = parameters.declare_tied_use({Node::merge, 1}, embedding_);
  for (Index depth = 1; depth <= config.mtp_depth; ++depth) {
    const std::string name = block_name(std::ssize(blocks_));
    if (depth > 1) parameters.use_again({Node::merge, depth}, embedding);
    parameters.use_again({Node::head, depth}, head_);
    parameters.add_alias(embedding_, {name + "embed_tokens.weight", true});
    parameters.add_alias(head_, {name + "shared_head.head.weight", true});
    merges_.emplace_back(parameters, name, config, depth, embedding);
    add_block(parameters, config);
    final_norms_.emplace_back(parameters, NodeId{Node::head, depth},
                              name + "shared_head.norm.weight", config);
  }
}

void Model::run(const Action& action, PassState& state) const {
  Pass& pass = state.pass;
  if (starts_branch(action) && state.transient_users == 0) pass.transient.clear();
  state.transient_users += new_transient_users(action, pass.remat);
  if (!pass.residual) {
    pass.residual =
        state.lasting.allocate("residual stream", DType::f32, {pass.batch.size(), hidden_});
  }
  switch (action.site.node) {
    case Node::enter:
    case Node::leave:
      return;
    case Node::embed:
      return run_embedding(action.phase, pass);
    case Node::merge:
      return run_merge(action, state);
    case Node::head:
      return run_head(action, state);
    default:
      return run_block(action, state);
  }
}

void Model::update_router_biases(Context& context, const Parameters& parameters,
                                 const Tensor& counts, float rate) const {
  for (Index layer = 0; layer < std::ssize(blocks_); ++layer) {
    const auto& router = blocks_[layer].feed_forward.router();
    if (router) router->update_bias(context, parameters, counts[layer], rate);
  }
}

void Model::run_embedding(Phase phase, const Pass& pass) const {
  if (phase == Phase::forward) {
    if (embedding_rows_) embedding_rows_->write_into_table(pass);
    embed_forward(pass.context, pass.parameters.value(embedding_), pass.batch.tokens,
                  pass.residual);
    scale_in_place(pass.context, pass.residual, embedding_scale_);
  } else if (phase == Phase::backward_weights) {
    const auto [d_table, write] = pass.parameters.gradient(embedding_);
    if (!d_table && !embedding_rows_) return;
    scale_in_place(pass.context, pass.residual, embedding_scale_);
    if (embedding_rows_) return embedding_rows_->backward_embedding(pass, pass.residual);
    embed_backward(pass.context, pass.residual, pass.batch.tokens, padding_token_, d_table, write);
  }
}

void Model::run_block(const Action& action, PassState& state) const {
  const Pass& pass = state.pass;
  const Node node = action.site.node;
  const SelfAttention& attention = blocks_[action.site.layer].attention;
  const FeedForward& feed_forward = blocks_[action.site.layer].feed_forward;
  PassState::Block& block = state.blocks[action.site.layer];
  if (action.is(Phase::forward, Node::route) && feed_forward.router()) {
    block.feed_forward.routing.packed_report = allocate_report(state.lasting, experts_);
  }
  const bool attends = node == Node::attention;
  const auto forward = [&](const Pass& on) {
    attends ? attention.forward(on, block.attention)
            : feed_forward.forward(node, on, block.feed_forward);
  };
  switch (action.phase) {
    case Phase::forward:
      if (!pass.remat.layers || !pass.saves()) return forward(pass);
      if (attends) {
        block.input = pass.saved.allocate("block input", DType::f32, pass.residual.shape());
        copy(pass.context, pass.residual, block.input);
      }
      return forward(pass.without_saving(pass.residual));
    case Phase::recompute:  // It overwrites the gate's report with the same values.
      return forward(pass.without_saving(block.input));
    case Phase::backward_input:
      return attends ? attention.backward_input(pass, block.attention)
                     : feed_forward.backward_input(node, pass, block.feed_forward);
    default:
      return attends ? attention.backward_weights(pass, block.attention)
                     : feed_forward.backward_weights(node, pass, block.feed_forward);
  }
}

void Model::run_merge(const Action& action, PassState& state) const {
  const Index depth = action.site.layer;
  const MtpProjection& merge = merges_[depth - 1];
  MtpProjection::State& saved = state.heads[depth].merge;
  if (action.phase == Phase::forward) {
    merge.forward(state.pass, state.heads[depth - 1].input.out, saved);
  } else if (action.phase == Phase::backward_input) {
    merge.backward_input(state.pass, saved);
  } else {
    merge.backward_weights(state.pass, saved);
  }
}

void Model::run_head(const Action& action, PassState& state) const {
  const Pass& pass = state.pass;
  const Index depth = action.site.layer;
  PassState::Head& head = state.heads[depth];
  const Tensor& weight = pass.parameters.value(head_);
  const Tensor& input = head.input.out;
  const Targets& targets = depth == 0 ? pass.batch.targets : pass.batch.mtp[depth - 1].targets;
  const bool multiplies = action.phase == Phase::backward_input || pass.purpose != Purpose::train;
  if (head_rows_ && multiplies) head_rows_->write_into_table(pass);
  if (action.phase == Phase::backward_input) {
    const Tensor d_input = pass.rows(pass.transient, "head.d_input", hidden_);
    const auto [d_weight, write] =
        pass.parameters.gradient(head_rows_ ? head_rows_->weight() : head_);
    HeadGradients gradients{pass.loss_weights.token[depth], d_input, d_weight, write};
    if (head_rows_) gradients.runs = head_rows_->runs();
    head_cross_entropy(pass.context, input, {weight, logit_scale_}, targets, head.token_losses,
                       gradients);
    if (depth < std::ssize(merges_)) copy(pass.context, pass.residual, d_input, Write::accumulate);
    fill(pass.context, pass.residual, 0);
    final_norms_[depth].backward(pass, head.input, d_input, pass.residual);
    return;
  }
  head.token_losses = state.lasting.allocate("token losses", DType::f32, {pass.batch.size()});
  head.input = final_norms_[depth].forward(pass, pass.residual);
  if (pass.purpose == Purpose::score) {
    head_cross_entropy(pass.context, input, {weight, logit_scale_}, targets, head.token_losses);
  } else if (pass.purpose == Purpose::generate) {
    state.last_logits = state.lasting.allocate("last logits", DType::f32, {1, weight.size(0)});
    matmul(pass.context, input.slice(0, input.size(0) - 1, 1), weight.transposed(),
           state.last_logits);
    scale_in_place(pass.context, state.last_logits, logit_scale_);
  }
}

}  // namespace turnout
