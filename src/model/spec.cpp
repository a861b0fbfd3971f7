#include "model/spec.h"
#include <fmt/format.h>
#include <algorithm>
#include "core/error.h"

namespace turnout {

Index ModelSpec::moe_layer_count() const {
  return std::ranges::count(layers, LayerSpec::FeedForward::moe, &LayerSpec::feed_forward);
}

Index ModelSpec::mtp_depth_of(NodeId node) const {
  return node.is_in_block() ? std::max<Index>(node.layer - layer_count() + 1, 0) : node.layer;
}

std::string ModelSpec::block_name(Index block) const {
  return fmt::format("{}layers.{}.", names.trunk, block);
}

}  // namespace turnout
