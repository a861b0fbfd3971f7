#include "model/spec.h"
#include <fmt/format.h>
#include <algorithm>
#include "core/error.h"

namespace turnout {

Index ModelSpec::moe_layer_count() const {
  return std::ranges::count(layers, LayerSpec::FeedForward::moe, &LayerSpec::feed_forward);
}

const MixerSpec& ModelSpec::first_mixer() const {
  for (const LayerSpec& layer : layers) {
    if (layer.mixer) return *layer.mixer;
  }
  refuse("the model has no layer with a token mixer");
}

Index ModelSpec::mtp_depth_of(NodeId node) const {
  return node.is_in_block() ? std::max<Index>(node.layer - layer_count() + 1, 0) : node.layer;
}

std::string block_name(Index block) { return fmt::format("model.layers.{}.", block); }

}  // namespace turnout
