#include "nn/mixers/convolution.h"

#include "nn/mixers/split_recurrence.h"
#include "ops/elementwise.h"
#include "ops/linear.h"

namespace turnout {

Convolution::Convolution(const ModuleScope& scope, Index channels, Index taps, bool has_bias)
    : layer_(scope.node.layer),
      channels_(channels),
      taps_(taps),
      weight_(scope.declare(ParameterSpec::depthwise_kernel("weight", channels, taps))) {
  if (has_bias)
    bias_ = scope.declare(ParameterSpec::vector("bias", channels, Role::bias, Initializer::zeros));
}

CausalConvolution Convolution::over(const Pass& pass, const Tensor& input) const {
  return {input, pass.parameters.value(weight_).reshaped({channels_, taps_}),
          bias_ ? pass.parameters.value(*bias_) : Tensor(), pass.batch.positions};
}

// Positions keep a new document from reading what the cache held before it.
void Convolution::forward(const Pass& pass, const Tensor& input, const Tensor& out) const {
  if (const SequenceSplit* split = pass.batch.split)
    return convolve_forward(pass.context, *split, over(pass, input), out);
  if (pass.cache == nullptr) return convolve_forward(pass.context, over(pass, input), out);
  for (const CachedSequence& sequence : pass.cache->sequences) {
    const Tensor& history = sequence.tensor(layer_, 0);
    const Index kept = history.size(0), tokens = sequence.tokens;
    const Arena::Scope scope(pass.context.workspace());
    CausalConvolution own =
        over(pass, pass.context.workspace().allocate("convolution.input", input.dtype(),
                                                     {kept + tokens, channels_}));
    own.positions = sequence.rows_of(own.positions);
    copy_part(pass.context, history, own.input.slice(0, 0, kept));
    copy_part(pass.context, sequence.rows_of(input), own.input.slice(0, kept, tokens));
    convolve_forward(pass.context, own, sequence.rows_of(out));
    copy_part(pass.context, own.input.slice(0, tokens, kept), history);
  }
}

void Convolution::backward(const Pass& pass, const Tensor& input, const Tensor& d_out,
                           const Tensor& d_input) const {
  const auto [d_weight, write] = pass.parameters.gradient(weight_);
  const Tensor d_taps = d_weight ? d_weight.reshaped({channels_, taps_}) : d_weight;
  if (const SequenceSplit* split = pass.batch.split) {
    convolve_backward(pass.context, *split, over(pass, input), d_out, d_input, d_taps, write);
  } else {
    convolve_backward(pass.context, over(pass, input), d_out, d_input, d_taps, write);
  }
  if (bias_) sum_into_gradient(pass, d_out, *bias_);
}

}  // namespace turnout
