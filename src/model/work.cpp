#include "model/work.h"

namespace turnout {
namespace {

// The elements of the matrices that one token meets.
Index matrix_elements(Site site, const ModelConfig& config) {
  const bool routes = config.has_router(site.layer);
  switch (site.node) {
    case Node::merge:
      return 2 * config.hidden * config.hidden;
    case Node::attention:
      return 2 * config.hidden * (config.heads + config.kv_heads) * config.head_dim;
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
  if (node == Node::head) return is_backward ? 3 * products : 0;  // It keeps no logits.
  if (node == Node::experts && is_backward) return products * (1 + (1 - saved_share) * 2 / 3);
  if (node != Node::attention || action.phase == Phase::backward_weights) return products;
  // Two products over half the sequence, and five on the way back.
  const auto each = static_cast<double>(seq_len * config.heads * config.head_dim);
  return products + (is_backward ? 5 : 2) * each;
}

}  // namespace turnout
