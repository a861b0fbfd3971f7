#include "model/model.h"

#include "kernels/elementwise.h"
#include "kernels/gemm.h"
#include "kernels/vocabulary.h"

namespace turnout {
namespace {

// Whether the action starts a residual branch, so that no earlier transient is needed by it.
bool starts_branch(const Action& action) {
  if (action.phase == Phase::backward_weights) return false;
  const Node first_of_four = action.phase == Phase::forward ? Node::route : Node::combine;
  return action.node == Node::attention || action.node == Node::head ||
         action.node == first_of_four;
}

}  // namespace

Model::Model(Parameters& parameters, const ModelConfig& config)
    : padding_token_(config.padding_token),
      embedding_(
          parameters.declare("model.embed_tokens.weight", {config.vocabulary, config.hidden})),
      final_norm_(parameters, "model.norm.weight", config),
      head_(config.tied_embeddings
                ? parameters.declare_second_use(embedding_)
                : parameters.declare("lm_head.weight", {config.vocabulary, config.hidden})) {
  for (Index layer = 0; layer < config.layers; ++layer) {
    const std::string name = "model.layers." + std::to_string(layer) + ".";
    blocks_.push_back({SelfAttention(parameters, name, config, layer),
                       FeedForward(parameters, name, config, config.is_sparse[layer])});
  }
}

void Model::run(const Action& action, PassState& state) const {
  if (starts_branch(action) && state.deferred_gradients == 0) state.pass.transient.clear();
  if (action.phase != Phase::forward && defers_weight_gradient(action.node)) {
    state.deferred_gradients += action.phase == Phase::backward_input ? 1 : -1;
  }
  if (action.node == Node::embed) {
    run_embedding(action.phase, state);
  } else if (action.node == Node::head) {
    run_head(action.phase, state);
  } else {
    run_block(action, state);
  }
}

void Model::run_embedding(Phase phase, PassState& state) const {
  Pass& pass = state.pass;
  if (phase == Phase::forward) {
    const Tensor& table = pass.parameters.value(embedding_);
    const Index tokens = pass.batch.size();
    state.blocks.assign(blocks_.size(), {});
    state.token_losses = state.lasting.allocate("token losses", DType::f32, {tokens});
    state.router_losses =
        state.lasting.allocate("router losses", DType::f32, {std::ssize(blocks_), kRouterLosses});
    fill(pass.context, state.router_losses, 0);
    pass.stream = state.lasting.allocate("residual stream", DType::f32, {tokens, table.size(1)});
    embed_forward(pass.context, table, pass.batch.tokens, pass.stream);
  } else if (phase == Phase::backward_weights) {
    const auto [d_table, write] = pass.parameters.gradient(embedding_);
    if (!d_table) return;
    embed_backward(pass.context, pass.stream, pass.batch.tokens, padding_token_, d_table, write);
  }
}

void Model::run_block(const Action& action, PassState& state) const {
  const Pass& pass = state.pass;
  const auto& [attention, feed_forward] = blocks_[action.layer];
  PassState::Block& block = state.blocks[action.layer];
  block.feed_forward.router_losses = state.router_losses[action.layer];
  const bool attends = action.node == Node::attention;
  switch (action.phase) {
    case Phase::forward:
      return attends ? attention.forward(pass, block.attention)
                     : feed_forward.forward(action.node, pass, block.feed_forward);
    case Phase::backward_input:
      return attends ? attention.backward_input(pass, block.attention)
                     : feed_forward.backward_input(action.node, pass, block.feed_forward);
    case Phase::backward_weights:
      return attends ? attention.backward_weights(pass, block.attention)
                     : feed_forward.backward_weights(action.node, pass, block.feed_forward);
  }
}

void Model::run_head(Phase phase, PassState& state) const {
  const Pass& pass = state.pass;
  const Tensor& weight = pass.parameters.value(head_);
  const Tensor& input = state.head_input.out;
  if (phase == Phase::backward_input) {
    const Tensor d_input = pass.rows(pass.transient, "head.d_input", weight.size(1));
    const auto [d_weight, write] = pass.parameters.gradient(head_);
    head_cross_entropy(pass.context, input, weight, pass.batch.targets, state.token_losses,
                       {pass.loss_weights.token, d_input, d_weight, write});
    fill(pass.context, pass.stream, 0);
    final_norm_.backward(pass, state.head_input, d_input);
    return;
  }
  state.head_input = final_norm_.forward(pass);
  if (state.purpose == Purpose::score) {
    head_cross_entropy(pass.context, input, weight, pass.batch.targets, state.token_losses);
  } else if (state.purpose == Purpose::generate) {
    state.last_logits = state.lasting.allocate("last logits", DType::f32, {1, weight.size(0)});
    matmul(pass.context, input.slice(0, input.size(0) - 1, 1), weight.transposed(),
           state.last_logits);
  }
}

}  // namespace turnout
