#include "nn/mixers/mixer.h"

#include "nn/mixers/delta_net.h"
#include "nn/mixers/gqa.h"
#include "nn/mixers/mamba2.h"
#include "nn/mixers/mla.h"
#include "nn/mixers/short_conv.h"

namespace turnout {

std::unique_ptr<Mixer> make_mixer(const ModuleScope& scope, const MixerSpec& spec) {
  return std::visit(
      [&]<class Spec>(const Spec& each) -> std::unique_ptr<Mixer> {
        return std::make_unique<typename Spec::Mixer>(scope, each);
      },
      spec);
}

}  // namespace turnout
