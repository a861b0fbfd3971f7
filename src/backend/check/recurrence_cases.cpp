#include "backend/check/cases.h"
#include "ops/convolution.h"
#include "ops/recurrence.h"
#include "ops/scan_call.h"

namespace turnout::check {
namespace {

struct PackedDocuments {
  std::vector<Index> offsets{0}, positions;

  // At the small sizes one document has a single token, and one spans three chunks.
  explicit PackedDocuments(const Sizes& sizes, bool is_continued) {
    constexpr Index kRealLength = 4096;
    std::vector<Index> lengths{1, 2 * kScanChunk + 9, 7};
    if (sizes.is_real)
      lengths.assign(ceil_div(sizes.tokens, kRealLength), std::min(sizes.tokens, kRealLength));
    if (is_continued) lengths = {3};
    for (const Index length : lengths) {
      for (Index i = 0; i < length; ++i) positions.push_back(is_continued ? i + 2 : i);
      offsets.push_back(offsets.back() + length);
    }
  }
  Index tokens() const { return offsets.back(); }
};

CausalConvolution convolution_for(Trial& trial, const Sizes& sizes, bool is_continued) {
  const PackedDocuments documents(sizes, is_continued);
  const Index channels = sizes.is_real ? 4 * sizes.hidden : 43, taps = sizes.convolution_taps;
  return {
      trial.input(sizes.precision, {documents.tokens() + (is_continued ? taps - 1 : 0), channels}),
      trial.input(DType::f32, {channels, taps}), trial.input(DType::f32, {channels}),
      trial.integers(documents.positions)};
}

void convolve_forward_case(Trial& trial, const Sizes& sizes, bool is_continued) {
  const CausalConvolution convolution = convolution_for(trial, sizes, is_continued);
  const Tensor out = trial.output("out", sizes.precision,
                                  {convolution.positions.size(0), convolution.input.size(1)},
                                  {1, sizes.convolution_taps});
  trial.run([&] { convolve_forward(trial.context(), convolution, out); });
}

void convolve_backward_case(Trial& trial, const Sizes& sizes, Write write) {
  const CausalConvolution convolution = convolution_for(trial, sizes, false);
  const Shape& shape = convolution.input.shape();
  const Tensor d_out = trial.input(sizes.precision, shape, spread_for_depth(shape[0]));
  const Tensor d_input =
      trial.output("d_input", sizes.precision, shape, {1, sizes.convolution_taps});
  const Tensor d_weight =
      trial.output("d_weight", DType::f32, convolution.weight.shape(), {0, shape[0]}, write);
  trial.run(
      [&] { convolve_backward(trial.context(), convolution, d_out, d_input, d_weight, write); });
}

struct RecurrenceCall {
  RecurrenceCall(Trial& trial, const Sizes& sizes, bool is_continued) {
    const auto& shape = sizes.recurrence;
    const PackedDocuments documents(sizes, is_continued);
    const Index tokens = documents.tokens(), heads = sizes.is_real ? shape.heads : 2;
    const Shape keys{tokens, sizes.is_real ? shape.key_heads : 1, shape.key_dim};
    const auto per_token = [&](bool is_used) {
      return is_used ? trial.input(DType::f32, {tokens, heads}) : Tensor();
    };
    // The decay is slow, so that a state matters in the chunks after it.
    recurrence = {
        .inputs = {trial.input(sizes.precision, keys, spread_for_depth(shape.key_dim)),
                   trial.input(sizes.precision, keys, spread_for_depth(2 * shape.key_dim)),
                   trial.input(sizes.precision, {tokens, heads, shape.value_dim}), per_token(true),
                   per_token(shape.has_delta_rule)},
        .a_log = trial.input(DType::f32, {heads}, {0.3F, -4}),
        .step_bias = trial.input(DType::f32, {heads}),
        .skip = shape.has_delta_rule ? Tensor() : trial.input(DType::f32, {heads}),
        .offsets = trial.integers(documents.offsets),
        .min_step = 0.1F};
    depth = 2 * (kScanChunk + shape.key_dim + shape.value_dim);
  }

  Cost cost(bool is_backward) const {
    const RecurrenceInputs& inputs = recurrence.inputs;
    return {static_cast<double>(inputs.step_logits.elements()) *
            scan_flops(inputs.keys.size(2), inputs.values.size(2),
                       static_cast<bool>(inputs.strength_logits), is_backward)};
  }

  Recurrence recurrence{};
  Index depth = 0;
};

void recurrence_forward_case(Trial& trial, const Sizes& sizes, bool is_continued) {
  RecurrenceCall call(trial, sizes, is_continued);
  const Shape& values = call.recurrence.inputs.values.shape();
  const Tensor out = trial.output("out", sizes.precision, values, {1, call.depth});
  const Tensor state = is_continued ? trial.output("state", DType::f32,
                                                   {values[1], sizes.recurrence.key_dim, values[2]},
                                                   {0, call.depth}, Write::accumulate)
                                    : Tensor();
  call.recurrence.first_state = state;
  trial.run([&] { recurrence_forward(trial.context(), call.recurrence, out, state); },
            call.cost(false));
}

void recurrence_backward_case(Trial& trial, const Sizes& sizes, bool is_split) {
  RecurrenceCall call(trial, sizes, false);
  const RecurrenceInputs& inputs = call.recurrence.inputs;
  const auto given_state = [&] {
    const Shape shape{inputs.values.size(1), inputs.keys.size(2), inputs.values.size(2)};
    return is_split ? trial.input(DType::f32, shape) : Tensor();
  };
  call.recurrence.first_state = given_state();
  const Tensor d_out = trial.input(sizes.precision, inputs.values.shape());
  const auto like = [&](std::string_view name, const Tensor& tensor) {
    const Slack slack{tensor.dtype() == DType::f32 ? 0 : 2, call.depth};
    return tensor ? trial.output(name, tensor.dtype(), tensor.shape(), slack) : Tensor();
  };
  const RecurrenceGradients gradients{
      {like("d_queries", inputs.queries), like("d_keys", inputs.keys),
       like("d_values", inputs.values), like("d_step_logits", inputs.step_logits),
       like("d_strength_logits", inputs.strength_logits)},
      like("a_log_terms", inputs.step_logits),
      call.recurrence.skip ? like("skip_terms", inputs.step_logits) : Tensor(),
      like("d_first_state", call.recurrence.first_state),
      given_state()};
  trial.run([&] { recurrence_backward(trial.context(), call.recurrence, d_out, gradients); },
            call.cost(true));
}

}  // namespace

void add_recurrence_cases(const KernelUse& use, Cases& cases) {
  if (use.convolution_taps == 0) return;
  cases.add("convolve_forward", convolve_forward_case, false);
  cases.add("convolve_forward.cached", convolve_forward_case, true);
  if (use.trains) cases.add_both_writes("convolve_backward", convolve_backward_case);
  if (use.recurrence.heads == 0) return;
  cases.add("recurrence_forward", recurrence_forward_case, false);
  cases.add("recurrence_forward.cached", recurrence_forward_case, true);
  if (!use.trains) return;
  cases.add("recurrence_backward", recurrence_backward_case, false);
  cases.add("recurrence_backward.split", recurrence_backward_case, true);
}

}  // namespace turnout::check
