#include "nn/mixers/recurrent_core.h"

#include "nn/mixers/split_recurrence.h"
#include "ops/elementwise.h"
#include "ops/pointwise.h"
#include "ops/scan_call.h"

namespace turnout {
namespace {

constexpr Pointwise kSilu{Pointwise::Function::silu};

// length · x / sqrt(Σx² + 1e-6), as an RMSNorm.
RmsNorm l2_norm(Index width, double length) {
  const auto size = static_cast<double>(width);
  return {width, static_cast<float>(1e-6 / size), static_cast<float>(length / std::sqrt(size))};
}

}  // namespace

RecurrentCore::RecurrentCore(const ModuleScope& scope, const Options& options)
    : layer_(scope.node.layer),
      options_(options),
      convolution_(scope.within("conv1d"), options.shape.channels(), options.shape.taps,
                   options.convolution_bias),
      step_bias_(scope.declare(ParameterSpec::vector("dt_bias", options.shape.heads, Role::bias,
                                                     Initializer::step_bias))),
      a_log_(scope.declare(ParameterSpec::vector("A_log", options.shape.heads, Role::scale,
                                                 Initializer::log_decay_rate))),
      query_norm_(l2_norm(options.shape.key_dim, 1 / std::sqrt(options.shape.key_dim))),
      key_norm_(l2_norm(options.shape.key_dim, 1)) {
  if (options.shape.has_delta_rule) return;
  skip_ = scope.declare(
      ParameterSpec::vector("D", options.shape.heads, Role::scale, Initializer::ones));
}

RecurrenceInputs RecurrentCore::split(const Tensor& channels) const {
  const RecurrenceShape& shape = options_.shape;
  const Index keys = shape.key_width(), values = shape.value_width();
  const auto key_heads = [&](Index first) {
    return channels.slice(1, first, keys).by_head(shape.key_heads);
  };
  const bool values_come_last = shape.has_delta_rule;
  return {key_heads(values_come_last ? 0 : values + keys),
          key_heads(values_come_last ? keys : values),
          channels.slice(1, values_come_last ? 2 * keys : 0, values).by_head(shape.heads),
          {},
          {}};
}

Tensor RecurrentCore::per_head(const Pass& pass) const {
  return pass.context.workspace().allocate("recurrence.per_head", DType::f32,
                                           {pass.batch.size(), options_.shape.heads});
}

RecurrentCore::Prepared RecurrentCore::prepare(const Pass& pass, const Inputs& inputs) const {
  Arena& workspace = pass.context.workspace();
  const Index channels = options_.shape.channels();
  Prepared prepared{};
  prepared.convolved = pass.rows(workspace, "recurrence.convolved", channels);
  const Tensor activated = pass.purpose == Purpose::train
                               ? pass.rows(workspace, "recurrence.activated", channels)
                               : prepared.convolved;
  convolution_.forward(pass, inputs.channels, prepared.convolved);
  pointwise_forward(pass.context, kSilu, {prepared.convolved}, activated);

  RecurrenceInputs heads = split(activated);
  heads.step_logits = per_head(pass);
  copy_part(pass.context, inputs.step_logits, heads.step_logits);
  if (options_.shape.has_delta_rule) {
    heads.strength_logits = per_head(pass);
    copy_part(pass.context, inputs.strength_logits, heads.strength_logits);
    prepared.queries = query_norm_.forward_heads(pass.saving_in(workspace), heads.queries);
    prepared.keys = key_norm_.forward_heads(pass.saving_in(workspace), heads.keys);
    heads.queries = prepared.queries.out;
    heads.keys = prepared.keys.out;
  }
  prepared.recurrence = {.inputs = heads,
                         .a_log = pass.parameters.value(a_log_),
                         .step_bias = pass.parameters.value(step_bias_),
                         .skip = skip_ ? pass.parameters.value(*skip_) : Tensor(),
                         .offsets = pass.batch.documents.offsets,
                         .min_step = options_.min_step,
                         .max_step = options_.max_step};
  return prepared;
}

void RecurrentCore::forward(const Pass& pass, State& state, const Inputs& inputs,
                            const Tensor& out) const {
  const Arena::Scope scope(pass.context.workspace());
  Recurrence all = prepare(pass, inputs).recurrence;
  const Tensor heads = out.by_head(options_.shape.heads);
  if (const SequenceSplit* split = pass.batch.split) {
    all.first_state = state.first_state =
        pass.saved.allocate("recurrence.first_state", DType::f32, cached().back().shape);
    return recurrence_forward(pass.context, *split, all, heads);
  }
  if (pass.cache == nullptr) return recurrence_forward(pass.context, all, heads);
  for (const CachedSequence& sequence : pass.cache->sequences) {
    const Tensor& kept = sequence.tensor(layer_, 1);
    Recurrence own = all;
    own.inputs = all.inputs.rows(sequence.first, sequence.tokens);
    own.offsets = sequence.alone.offsets;
    if (sequence.cached > 0) own.first_state = kept;
    recurrence_forward(pass.context, own, sequence.rows_of(heads), kept);
  }
}

void RecurrentCore::backward(const Pass& pass, const State& state, const Inputs& inputs,
                             const Tensor& d_out, const Inputs& gradients) const {
  Arena& workspace = pass.context.workspace();
  const Arena::Scope scope(workspace);
  Prepared prepared = prepare(pass, inputs);
  const Tensor d_channels = pass.rows(workspace, "recurrence.d_channels", inputs.channels.size(1));
  RecurrenceGradients d{split(d_channels), per_head(pass), skip_ ? per_head(pass) : Tensor()};
  d.inputs.step_logits = per_head(pass);
  if (options_.shape.has_delta_rule) d.inputs.strength_logits = per_head(pass);
  const Tensor d_heads = d_out.by_head(options_.shape.heads);
  if (const SequenceSplit* split = pass.batch.split) {
    prepared.recurrence.first_state = state.first_state;
    recurrence_backward(pass.context, *split, prepared.recurrence, d_heads, d);
  } else {
    recurrence_backward(pass.context, prepared.recurrence, d_heads, d);
  }

  sum_into_gradient(pass, d.inputs.step_logits, step_bias_);
  sum_into_gradient(pass, d.a_log_terms, a_log_);
  if (skip_) sum_into_gradient(pass, d.skip_terms, *skip_);
  copy_part(pass.context, d.inputs.step_logits, gradients.step_logits);
  if (options_.shape.has_delta_rule) {
    copy_part(pass.context, d.inputs.strength_logits, gradients.strength_logits);
    query_norm_.backward_heads(pass, prepared.queries, d.inputs.queries, d.inputs.queries);
    key_norm_.backward_heads(pass, prepared.keys, d.inputs.keys, d.inputs.keys);
  }
  pointwise_backward(pass.context, kSilu, {prepared.convolved}, d_channels, {d_channels});
  convolution_.backward(pass, inputs.channels, d_channels, gradients.channels);
}

std::vector<CachedTensor> RecurrentCore::cached() const {
  const RecurrenceShape& shape = options_.shape;
  return {convolution_.cached(), {{shape.heads, shape.key_dim, shape.value_dim}, true}};
}

double RecurrentCore::flops(Phase phase) const {
  if (phase == Phase::backward_weights) return 0;
  const RecurrenceShape& shape = options_.shape;
  return static_cast<double>(shape.heads) * scan_flops(shape.key_dim, shape.value_dim,
                                                       shape.has_delta_rule,
                                                       phase == Phase::backward_input);
}

}  // namespace turnout
