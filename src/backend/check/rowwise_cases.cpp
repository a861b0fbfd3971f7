#include "backend/check/cases.h"
#include "ops/adamw.h"
#include "ops/elementwise.h"
#include "ops/linear.h"
#include "ops/norm.h"
#include "ops/pointwise.h"
#include "ops/rotary.h"

namespace turnout::check {
namespace {

constexpr float kNormEpsilon = 0.01F;  // It is large enough to affect the result.
constexpr Spread kGains{0.25F, 1};

void copy_case(Trial& trial, const Sizes& sizes, Write write) {
  const bool rounds = write == Write::overwrite;
  const Shape shape{sizes.tokens, sizes.hidden};
  const Tensor input = trial.input(rounds ? DType::f32 : sizes.precision, shape);
  const Tensor out = trial.output("out", rounds ? sizes.precision : DType::f32, shape, {}, write);
  trial.run([&] { copy(trial.context(), input, out, write); });
}

// Copies the second half of each head, as MLA does with its RoPE part.
void copy_part_case(Trial& trial, const Sizes& sizes, bool sums_heads) {
  const Index first = sizes.head_dim / 2, width = sizes.head_dim - first;
  const Shape heads{sizes.tokens, sizes.heads, sizes.head_dim}, one = heads.with(1, 1);
  const Tensor input =
      trial.input(sizes.precision, sums_heads ? heads : one).slice(2, first, width);
  const Tensor out =
      trial.output("out", sizes.precision, sums_heads ? one : heads, {1}).slice(2, first, width);
  trial.run([&] { copy_part(trial.context(), input, out); },
            {.bytes = static_cast<double>(input.bytes() + out.bytes())});
}

// A strided copy, like those that pack and unpack messages between ranks.
void stream_copy_case(Trial& trial, const Sizes& sizes, Index margin) {
  const Shape shape{2, sizes.tokens, sizes.hidden + margin};
  const Tensor from = trial.input(sizes.precision, shape).slice(2, margin, sizes.hidden);
  const Tensor to = trial.output("out", sizes.precision, shape).slice(2, 0, sizes.hidden);
  trial.run([&] {
    if (!trial.context().is_dry_run()) trial.context().backend().stream().copy(from, to);
  });
}

void fill_case(Trial& trial, const Sizes& sizes, DType dtype) {
  const Index size = sizes.tokens * sizes.hidden;
  const Tensor out = trial.output("out", dtype, {size + 2}).slice(0, 1, size);
  trial.run([&] { fill(trial.context(), out, 3); });
}

void scale_case(Trial& trial, const Sizes& sizes) {
  const Tensor tensor =
      trial.output("tensor", DType::f32, {sizes.tokens, sizes.hidden}, {}, Write::accumulate);
  trial.run([&] { scale_in_place(trial.context(), tensor, -0.75F); });
}

// The start and size of each slice. They are misaligned, because sharding cuts parameters anywhere.
std::vector<std::pair<Index, Index>> parameter_slices(const Sizes& sizes) {
  return {{0, sizes.is_real ? sizes.tokens * sizes.hidden : 17000}, {3, 4103}, {1, 5}};
}

void sum_of_squares_case(Trial& trial, const Sizes& sizes) {
  std::vector<Tensor> tensors;
  for (const auto& [first, size] : parameter_slices(sizes)) {
    tensors.push_back(trial.input(DType::f32, {first + size}).slice(0, first, size));
  }
  const Tensor sum = trial.output("sum", DType::f64, {1});
  trial.run([&] { sum_of_squares(trial.context(), tensors, sum); });
}

void adamw_case(Trial& trial, const Sizes& sizes) {
  std::vector<AdamWTensors> parameters;
  for (const auto& slice : parameter_slices(sizes)) {
    const Shape whole{slice.first + slice.second};
    const auto part = [&](const Tensor& all) { return all.slice(0, slice.first, slice.second); };
    const auto state = [&](std::string_view name, Spread spread) {
      return part(trial.output(name, DType::f32, whole, {}, Write::accumulate, spread));
    };
    parameters.push_back({state("weight", {}), part(trial.input(DType::f32, whole)),
                          state("mean", {}), state("square_mean", {0.1F, 1}),
                          sizes.precision == DType::bf16
                              ? part(trial.output("rounded", DType::bf16, whole, {1}))
                              : Tensor(),
                          slice.first == 0});
  }
  const AdamWStep step{3, 0.25, 0.9, 0.95, 1e-3, 0.1, 0.5};
  trial.run([&] { adamw_update(trial.context(), parameters, step); });
}

void quantized_adamw_case(Trial& trial, const Sizes& sizes) {
  const Shape shape{sizes.tokens * sizes.hidden + 1};
  std::vector<std::uint16_t> states;
  for (const Index draw : draw_integers(shape[0], 1 << 13)) states.push_back(0xffff - draw);
  const Tensor before = trial.input({states.data(), DType::u16, shape});
  const AdamWTensors tensors{
      .weight = trial.output("weight", DType::f32, shape, {}, Write::accumulate),
      .gradient = trial.input(DType::f32, shape),
      .mean = {},
      .square_mean = {},
      .rounded = sizes.precision == DType::bf16 ? trial.output("rounded", DType::bf16, shape, {1})
                                                : Tensor(),
      .decays = true,
      .moments = trial.output("moments", DType::u16, shape)};
  if (!trial.context().is_dry_run())
    trial.context().backend().stream().copy(before, tensors.moments);
  const AdamWStep step{3, 0.25, 0.9, 0.95, 1e-3, 0.1, 0.5};
  trial.run([&] { adamw_update(trial.context(), {&tensors, 1}, step); });
}

// Besides the residual stream, a model may normalise MLA's latents or all of a token's queries, in
// the run's precision. Rows of more than 1,024 have their own kernel, so the second case takes the
// kernel that the first does not.
Shape norm_shape(const Sizes& sizes, bool is_residual) {
  return {sizes.tokens, is_residual ? sizes.hidden : sizes.hidden > 1024 ? 512 : 1536};
}

void norm_forward_case(Trial& trial, const Sizes& sizes, bool is_residual) {
  const Shape shape = norm_shape(sizes, is_residual);
  const Tensor input = trial.input(is_residual ? DType::f32 : sizes.precision, shape);
  const Tensor weight = trial.input(DType::f32, {shape[1]}, kGains);
  const NormSaved saved{trial.output("normalized", sizes.precision, shape, {1, shape[1]}),
                        trial.output("inverse_rms", DType::f32, {shape[0]}, {0, shape[1]})};
  const Tensor out = trial.output("out", sizes.precision, shape, {1, shape[1]});
  trial.run([&] { rms_norm_forward(trial.context(), input, weight, kNormEpsilon, saved, out); });
}

void norm_backward_case(Trial& trial, const Sizes& sizes, bool is_residual, Write write) {
  const Shape shape = norm_shape(sizes, is_residual);
  const NormSaved saved{trial.input(sizes.precision, shape),
                        trial.input(DType::f32, {shape[0]}, kGains)};
  const Tensor weight = trial.input(DType::f32, {shape[1]}, kGains);
  const Tensor d_out = trial.input(sizes.precision, shape);
  const Tensor d_input = trial.output("d_input", is_residual ? DType::f32 : sizes.precision, shape,
                                      {is_residual ? 0 : 1, shape[1]}, Write::accumulate);
  const Tensor d_weight = trial.output("d_weight", DType::f32, {shape[1]}, {0, shape[0]}, write);
  trial.run(
      [&] { rms_norm_backward(trial.context(), saved, weight, d_out, d_input, d_weight, write); });
}

// There are enough rows to need both stages of the reduction.
void sum_columns_case(Trial& trial, const Sizes& sizes, Write write) {
  const Index rows = std::max<Index>(sizes.tokens, 300);
  const Tensor d_out =
      trial.input(sizes.precision, {rows, sizes.short_hidden}, spread_for_depth(rows));
  const Tensor d_bias = trial.output("d_bias", DType::f32, {sizes.short_hidden}, {0, rows}, write);
  trial.run([&] { sum_columns(trial.context(), d_out, d_bias, write); });
}

// The table is random, since the kernels take any numbers for cosines and sines.
HeadRotation rotation_for(Trial& trial, const Sizes& sizes, bool has_norm) {
  constexpr Index kPositions = 50;
  return {has_norm ? trial.input(DType::f32, {sizes.rope_dim}, kGains) : Tensor(),
          trial.input(DType::f32, {kPositions, sizes.rope_dim}),
          trial.integers(draw_integers(sizes.tokens, kPositions)), kNormEpsilon};
}

void rotate_forward_case(Trial& trial, const Sizes& sizes, bool has_norm) {
  const HeadRotation rotation = rotation_for(trial, sizes, has_norm);
  const Shape shape{sizes.tokens, sizes.heads, sizes.rope_dim};
  const Tensor input = trial.input(sizes.precision, shape);
  const Tensor out = trial.output("out", sizes.precision, shape, {1, sizes.rope_dim});
  trial.run([&] { rotate_heads_forward(trial.context(), rotation, input, out); });
}

void rotate_backward_case(Trial& trial, const Sizes& sizes, bool has_norm, Write write) {
  const HeadRotation rotation = rotation_for(trial, sizes, has_norm);
  const Shape shape{sizes.tokens, sizes.heads, sizes.rope_dim};
  const Tensor gradient =
      trial.output("d_input", sizes.precision, shape, {1, sizes.rope_dim}, Write::accumulate);
  const Tensor input = has_norm ? trial.input(sizes.precision, shape) : gradient;
  const Tensor d_weight = has_norm ? trial.output("d_weight", DType::f32, {sizes.rope_dim},
                                                  {0, sizes.tokens * sizes.heads}, write)
                                   : Tensor();
  trial.run([&] {
    rotate_heads_backward(trial.context(), rotation, input, gradient, gradient, d_weight, write);
  });
}

void rotate_ends_case(Trial& trial, const Sizes& sizes, Pairing pairing, RopeDirection direction) {
  const HeadRotation rotation = rotation_for(trial, sizes, false);
  const Tensor ends =
      trial
          .output("heads", sizes.precision, {sizes.tokens, sizes.heads, sizes.head_dim}, {1},
                  Write::accumulate)
          .slice(2, sizes.head_dim - sizes.rope_dim, sizes.rope_dim);
  trial.run([&] { rotate_in_place(trial.context(), rotation, pairing, direction, ends); },
            {.bytes = 2 * static_cast<double>(ends.bytes())});
}

// Each head is the second half of a wider one, as an output gate is.
void pointwise_case(Trial& trial, const Sizes& sizes, Pointwise::Function kind, bool is_backward) {
  const Index width = sizes.hidden / 2;
  const Shape shape{sizes.tokens, 2, width};
  const Pointwise function{kind, 0.75F};
  const PointwiseInputs inputs{
      trial.input(sizes.precision, shape.with(2, 2 * width)).slice(2, width, width),
      trial.input(sizes.precision, shape)};
  const auto result = [&](std::string_view name) {
    return trial.output(name, sizes.precision, shape, {1});
  };
  if (!is_backward) {
    const Tensor out = result("out");
    return trial.run([&] { pointwise_forward(trial.context(), function, inputs, out); });
  }
  const Tensor d_out = trial.input(sizes.precision, shape);
  const PointwiseInputs gradients{result("d_input"), result("d_factor")};
  trial.run([&] { pointwise_backward(trial.context(), function, inputs, d_out, gradients); });
}

void add_pointwise_cases(const KernelUse& use, Cases& cases) {
  using enum Pointwise::Function;
  for (const auto& [name, kind] :
       {std::pair<std::string, Pointwise::Function>("identity", identity),
        {"sigmoid", sigmoid},
        {"silu", silu},
        {"clamp", clamp},
        {"soft_cap", soft_cap}}) {
    cases.add("pointwise_forward." + name, pointwise_case, kind, false);
    if (use.trains) cases.add("pointwise_backward." + name, pointwise_case, kind, true);
  }
}

void add_head_cases(const KernelUse& use, Cases& cases) {
  cases.add("copy_part.spread", copy_part_case, false);
  cases.add("copy_part.sum", copy_part_case, true);
  if (use.rope_dim == 0) return;
  cases.add("rotate_heads_forward", rotate_forward_case, false);
  cases.add("rotate_heads_forward.norm", rotate_forward_case, true);
  cases.add("rotate_in_place.halves", rotate_ends_case, Pairing::halves, RopeDirection::inverse);
  cases.add("rotate_in_place.neighbours", rotate_ends_case, Pairing::neighbours,
            RopeDirection::forward);
  if (!use.trains) return;
  cases.add("rotate_heads_backward", rotate_backward_case, false, Write::overwrite);
  cases.add_both_writes("rotate_heads_backward.norm", rotate_backward_case, true);
}

}  // namespace

void add_rowwise_cases(const KernelUse& use, Cases& cases) {
  cases.add_both_writes("copy", copy_case);
  cases.add("stream_copy", stream_copy_case, 8);
  cases.add("stream_copy.misaligned", stream_copy_case, 1);
  cases.add("fill", fill_case, use.precision);
  cases.add("fill.i64", fill_case, DType::i64);
  cases.add("scale_in_place", scale_case);
  cases.add("rms_norm_forward", norm_forward_case, true);
  cases.add("rms_norm_forward.latent", norm_forward_case, false);
  if (use.trains) {
    cases.add_both_writes("sum_columns", sum_columns_case);
    cases.add_both_writes("rms_norm_backward", norm_backward_case, true);
    cases.add("rms_norm_backward.latent", norm_backward_case, false, Write::overwrite);
    cases.add("sum_of_squares", sum_of_squares_case);
    cases.add("adamw_update", adamw_case);
    if (use.has_quantized_moments) cases.add("adamw_update.8bit", quantized_adamw_case);
  }
  if (use.heads > 0) add_head_cases(use, cases);
  if (use.has_pointwise) add_pointwise_cases(use, cases);
}

}  // namespace turnout::check
