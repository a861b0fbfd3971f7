#include "nn/mixers/mixer.h"
#include "nn/mixers/gqa.h"
#include "nn/mixers/mla.h"

namespace turnout {
namespace {

std::unique_ptr<Mixer> build_mixer(const ModuleScope& block, const GqaSpec& spec) {
  return std::make_unique<Gqa>(block.within("self_attn"), spec);
}

std::unique_ptr<Mixer> build_mixer(const ModuleScope& block, const MlaSpec& spec) {
  return std::make_unique<Mla>(block.within("self_attn"), spec);
}

}  // namespace

std::unique_ptr<Mixer> make_mixer(const ModuleScope& scope, const MixerSpec& spec) {
  return std::visit([&](const auto& each) { return build_mixer(scope, each); }, spec);
}

}  // namespace turnout
