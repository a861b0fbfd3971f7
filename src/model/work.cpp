#include "model/work.h"

namespace turnout {
namespace {

Index attention_elements(const AttentionConfig& attention, Index hidden) {
  const Index queries = attention.heads * attention.head_dim;
  const Index keys_and_values = attention.kv_heads * (attention.head_dim + attention.value_dim);
  const Index output = hidden * attention.heads * attention.value_dim;
  if (!attention.latent) return hidden * (queries + keys_and_values) + output;
  const auto [query_rank, key_rank, interleaved] = *attention.latent;
  const Index turning = attention.rope.width();
  return (query_rank > 0 ? query_rank * (hidden + queries) : hidden * queries) +
         hidden * (key_rank + turning) + key_rank * (keys_and_values - attention.heads * turning) +
         output;
}

// The elements of the matrices that one token meets.
Index matrix_elements(NodeId site, const ModelConfig& config) {
  const bool routes = config.has_router(site.layer);
  switch (site.node) {
    case Node::merge:
      return 2 * config.hidden * config.hidden;
    case Node::attention:
      return attention_elements(config.attention, config.hidden);
    case Node::route:
      return routes ? config.hidden * config.experts : 0;
    case Node::experts:
      return 3 * config.hidden *
             (routes ? config.top_k * config.expert_width + config.router.options.shared_width
                     : config.dense_width);
    case Node::head:
      return config.hidden * config.vocabulary;
    default:
      return 0;
  }
}

}  // namespace

double operations_of(const Action& action, const ModelConfig& config, Index seq_len,
                     double saved_share) {
  if (!action.belongs_to_pass()) return 0;
  const Node node = action.site.node;
  const double products = 2 * static_cast<double>(matrix_elements(action.site, config));
  const bool is_backward = action.phase == Phase::backward_input;
  const bool is_frozen = config.finetune.lora_rank > 0;
  if (is_frozen && action.phase == Phase::backward_weights) return 0;
  if (node == Node::head)
    return is_backward ? (is_frozen ? 2 : 3) * products : 0;  // It keeps no logits.
  if (node == Node::experts && is_backward) return products * (1 + (1 - saved_share) * 2 / 3);
  if (node != Node::attention || action.phase == Phase::backward_weights) return products;
  // Two products over half the sequence, and five on the way back.
  const AttentionConfig& attention = config.attention;
  const Index window = config.window_of(action.site.layer);
  const Index seen =
      window > 0 && window < seq_len ? window * (2 * seq_len - window) / seq_len : seq_len;
  const double each =
      static_cast<double>(seen * attention.heads * (attention.head_dim + attention.value_dim)) / 2;
  return products + (is_backward ? 5 : 2) * each;
}

}  // namespace turnout
