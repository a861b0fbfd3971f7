#include "model/model.h"

#include "kernels/elementwise.h"
#include "kernels/gemm.h"
#include "kernels/vocabulary.h"

namespace turnout {
namespace {

// Whether the action starts a residual branch, so that no earlier transient is needed by it.
bool starts_branch(const Action& action) {
  if (action.phase == Phase::backward_weights) return false;
  if (action.phase == Phase::recompute) return action.node == Node::attention;
  const Node first_of_four = action.phase == Phase::forward ? Node::route : Node::combine;
  return action.node == Node::attention || action.node == Node::head ||
         action.node == first_of_four;
}

// How the action changes PassState::transient_users.
Index new_transient_users(const Action& action, const Remat& remat) {
  const bool attends = action.node == Node::attention;
  if (action.phase == Phase::forward) return 0;
  if (action.phase == Phase::recompute) return attends ? 1 : 0;
  if (action.phase == Phase::backward_weights) {
    const bool ends_recomputed_block = attends && remat.layers;
    return -1 - (ends_recomputed_block ? 1 : 0);
  }
  return defers_weight_gradient(action.node) ? 1 : 0;
}

}  // namespace

Model::Model(Parameters& parameters, const ModelConfig& config)
    : padding_token_(config.padding_token),
      experts_(config.experts),
      embedding_(
          parameters.declare("model.embed_tokens.weight", {config.vocabulary, config.hidden})),
      final_norm_(parameters, "model.norm.weight", config),
      head_(config.tied_embeddings
                ? parameters.declare_second_use(embedding_)
                : parameters.declare("lm_head.weight", {config.vocabulary, config.hidden})) {
  for (Index layer = 0; layer < config.layers; ++layer) {
    const std::string name = "model.layers." + std::to_string(layer) + ".";
    blocks_.push_back({SelfAttention(parameters, name, config, layer),
                       FeedForward(parameters, name, config, layer)});
  }
}

void Model::run(const Action& action, PassState& state) const {
  if (starts_branch(action) && state.transient_users == 0) state.pass.transient.clear();
  state.transient_users += new_transient_users(action, state.pass.remat);
  if (action.node == Node::embed) {
    run_embedding(action.phase, state);
  } else if (action.node == Node::head) {
    run_head(action.phase, state);
  } else {
    run_block(action, state);
  }
}

void Model::update_router_biases(Context& context, const Parameters& parameters,
                                 const Tensor& counts, float rate) const {
  for (Index layer = 0; layer < std::ssize(blocks_); ++layer) {
    const auto& router = blocks_[layer].feed_forward.router();
    if (router) router->update_bias(context, parameters, counts[layer], rate);
  }
}

void Model::run_embedding(Phase phase, PassState& state) const {
  Pass& pass = state.pass;
  if (phase == Phase::forward) {
    const Tensor& table = pass.parameters.value(embedding_);
    const Index tokens = pass.batch.size();
    state.blocks.assign(blocks_.size(), {});
    state.token_losses = state.lasting.allocate("token losses", DType::f32, {tokens});
    for (std::size_t layer = 0; layer < blocks_.size(); ++layer) {
      if (!blocks_[layer].feed_forward.router()) continue;
      state.blocks[layer].feed_forward.routing.report = {
          state.lasting.allocate("router losses", DType::f32, {kRouterLosses}),
          state.lasting.allocate("router counts", DType::i64, {experts_}),
          state.lasting.allocate("dropped routes", DType::i64, {1})};
    }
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
  const SelfAttention& attention = blocks_[action.layer].attention;
  const FeedForward& feed_forward = blocks_[action.layer].feed_forward;
  PassState::Block& block = state.blocks[action.layer];
  const bool attends = action.node == Node::attention;
  const auto forward = [&](const Pass& on) {
    attends ? attention.forward(on, block.attention)
            : feed_forward.forward(action.node, on, block.feed_forward);
  };
  switch (action.phase) {
    case Phase::forward:
      if (!pass.remat.layers || !pass.saves()) return forward(pass);
      if (attends) {
        block.input = pass.saved.allocate("block input", DType::f32, pass.stream.shape());
        copy(pass.context, pass.stream, block.input);
      }
      return forward(pass.without_saving(pass.stream));
    case Phase::recompute:  // It overwrites the gate's report with the same values.
      return forward(pass.without_saving(block.input));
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
