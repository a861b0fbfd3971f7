#include "cli/bench.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <numeric>
#include <ranges>

#include "backend/factory.h"
#include "cli/bench_shapes.h"
#include "core/clock.h"
#include "core/error.h"
#include "core/plural.h"
#include "core/system.h"
#include "io/codecs.h"
#include "io/text.h"
#include "ops/elementwise.h"
#include "ops/experts.h"

namespace turnout::cli {
namespace {

LayerShape shape_from(const std::string& text) {
  for (const LayerShape& shape : kShapes) {
    if (shape.name == text) return shape;
  }
  std::vector<Index> sizes;
  bool is_valid = true;
  for (const auto part : std::views::split(text, ',')) {
    is_valid &= codec::integer(sizes.emplace_back(), 1, 1 << 20)
                    .read(std::string(part.begin(), part.end()))
                    .empty();
  }
  require(is_valid && sizes.size() == 5,
          "shape is '{:.80}'; it must be one of {}, or tokens,hidden,width,experts,top_k with each "
          "from 1 to {}",
          text, shape_names(), 1 << 20);
  require(sizes[4] <= sizes[3], "shape '{}' chooses {} of only {}", text, sizes[4],
          plural(sizes[3], "expert"));
  constexpr Index kMostScores = Index{1} << 28;
  require(sizes[0] * sizes[3] <= kMostScores,
          "shape '{}' would take long to route; keep tokens times experts within {}", text,
          kMostScores);
  return {text, sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]};
}

// A token's scores are noise, plus each expert's popularity.
void choose_experts(const Tensor& chosen, Index experts, std::string_view load) {
  const CounterRng noise(0, 0, "scores"), popularity(0, 0, "popularity");
  std::vector<float> scores(experts), offsets(experts);
  for (Index expert = 0; load == "skewed" && expert < experts; ++expert)
    offsets[expert] = popularity.normal_pair(expert).first / 2;
  if (load == "hot") offsets[0] = 100;
  std::vector<Index> order(experts);
  for (Index token = 0; token < chosen.size(0); ++token) {
    for (Index expert = 0; expert < experts; ++expert)
      scores[expert] = noise.normal_pair(token * experts + expert).first + offsets[expert];
    std::iota(order.begin(), order.end(), 0);
    std::ranges::partial_sort(order, order.begin() + chosen.size(1), std::greater{},
                              [&](Index expert) { return scores[expert]; });
    std::copy_n(order.begin(), chosen.size(1), chosen.row<Index>(token));
  }
}

// Seconds for the forward pass, the input gradient and the weight gradient.
using PassTimes = std::array<double, 3>;

double total_of(const PassTimes& times) { return times[0] + times[1] + times[2]; }

// A layer with random values. Its gradients have the type of its weights, as under PyTorch.
class TimedLayer {
 public:
  TimedLayer(Context& context, const LayerShape& shape, const BenchRequest& request)
      : context_(context), arena_(context.new_arena()) {
    const auto empty = [&](const Shape& sizes, DType dtype) {
      return arena_.allocate("benchmark", dtype, sizes);
    };
    // Each slice is a copy of the first, because drawing a billion numbers would take long.
    const auto random = [&](const Shape& sizes, DType dtype, float deviation) {
      const Tensor tensor = empty(sizes, dtype);
      fill_normal(context, tensor[0], CounterRng(0, 0, "values"), deviation);
      for (Index i = 1; i < tensor.size(0); ++i) copy(context, tensor[0], tensor[i]);
      return tensor;
    };
    const DType dtype = request.precision;
    const Shape rows{shape.tokens, shape.hidden}, routes{shape.tokens, shape.top_k};
    const Index rank = request.lora_rank;
    const auto set_up = [&](Projection& own, Projection& gradients, Index out, Index in) {
      const Shape stack{shape.experts, out, in};
      own.weight = request.quantize ? quantized(random(stack.with(0, 1), DType::f32, 0.02F)[0],
                                                shape.experts, *request.quantize, dtype)
                                    : random(stack, dtype, 0.02F);
      if (rank == 0) {
        gradients = {empty(stack, dtype)};
        return Tensor();
      }
      own.lora_a = random(stack.with(1, rank), dtype, 0.02F);
      own.lora_b = random(stack.with(2, rank), dtype, 0.02F);
      gradients = {{}, empty(own.lora_a.shape(), dtype), empty(own.lora_b.shape(), dtype)};
      return empty({routes.elements(), rank}, dtype);
    };
    const AdapterRows low_rank{
        set_up(weights_.gate_up, gradients_.gate_up, 2 * shape.width, shape.hidden),
        set_up(weights_.down, gradients_.down, shape.hidden, shape.width)};
    batch_ = {.input = random(rows, dtype, 1),
              .route_weights = random(routes, DType::f32, 1),
              .plan = RoutePlan::allocate(arena_, shape.tokens, shape.top_k, shape.experts),
              .activation = {},
              .preactivations = empty({routes.elements(), 2 * shape.width}, dtype),
              .low_rank = low_rank};
    deltas_ = ExpertDeltas::allocate(arena_, batch_, random(rows, dtype, 1), {});
    out_ = empty(rows, dtype);
    d_route_weights_ = empty(routes, DType::f32);
    chosen_ = empty(routes, DType::i64);
    if (!context.is_dry_run()) choose_experts(chosen_, shape.experts, request.load);
  }

  PassTimes run() {
    const double start = now();
    plan_routes(context_, chosen_, batch_.plan);
    experts_forward(context_, weights_, batch_, out_);
    const double forward_done = now();
    experts_backward_input(context_, weights_, batch_, deltas_, out_, d_route_weights_);
    const double input_done = now();
    experts_backward_weights(context_, batch_, deltas_, gradients_, Write::overwrite);
    return {forward_done - start, input_done - forward_done, now() - input_done};
  }

  Index bytes() { return arena_.peak_bytes() + context_.workspace().peak_bytes(); }

 private:
  // A stack whose matrices are all this one.
  WeightView quantized(const Tensor& matrix, Index experts, const QuantFormat& format,
                       DType dtype) {
    const Index rows = matrix.size(0), columns = matrix.size(1);
    const QuantizedRows stack{
        arena_.allocate("benchmark", DType::u8, {experts, rows, format.row_bytes(columns)}),
        arena_.allocate("benchmark", format.scale,
                        {experts, rows, ceil_div(columns, format.block_columns)})};
    quantize_rows(context_, format, matrix, stack.codes[0], stack.scales[0]);
    for (Index i = 1; i < experts && !context_.is_dry_run(); ++i) {
      copy_on_host(stack.codes[0], stack.codes[i]);
      copy_on_host(stack.scales[0], stack.scales[i]);
    }
    return {format, {stack}, columns, dtype};
  }

  Context& context_;
  Arena arena_;
  ExpertWeights weights_, gradients_;
  ExpertBatch batch_;
  ExpertDeltas deltas_;
  Tensor chosen_, out_, d_route_weights_;
};

Index bytes_for(const LayerShape& shape, const BenchRequest& request) {
  Context sizing = cpu_context(static_cast<int>(request.threads), Mode::dry_run);
  TimedLayer layer(sizing, shape, request);
  layer.run();
  return layer.bytes();
}

// Prints the median of at least five runs and one second. A shared machine's peak FLOP/s varies, so
// it is measured before and after, and the higher is kept.
void time_layer(const LayerShape& shape, const BenchRequest& request) {
  Context context = cpu_context(static_cast<int>(request.threads));
  TimedLayer layer(context, shape, request);
  layer.run();
  double peak = measure_peak_gflops(context, request.precision);
  std::vector<PassTimes> runs;
  for (const double start = now(); runs.size() < 5 || now() - start < 1;)
    runs.push_back(layer.run());
  peak = std::max(peak, measure_peak_gflops(context, request.precision));
  std::ranges::sort(runs, {}, total_of);
  const PassTimes& median = runs[runs.size() / 2];

  const double in_a_pass = 6e-9 * static_cast<double>(shape.tokens * shape.top_k) *
                           static_cast<double>(shape.hidden * shape.width);
  // Adapters take time, but their FLOPs are not counted.
  const bool is_frozen = request.lora_rank > 0;
  const double rate = (is_frozen ? 2 : 3) * in_a_pass / total_of(median);
  fmt::print("{:24} {:9.2f} {:8.0f} {:10.0f} {:>11} {:6.0f}", shape.name, 1e3 * total_of(median),
             in_a_pass / median[0], in_a_pass / median[1],
             is_frozen ? "-" : fmt::format("{:.0f}", in_a_pass / median[2]), rate);
  fmt::print(" {}\n", peak > 0 ? fmt::format("{:8.0f} {:5.0f}%", peak, 100 * rate / peak)
                               : "not known for this kernel");
  std::fflush(stdout);
}

}  // namespace

std::string shape_names() {
  return fmt::format("{}", fmt::join(std::views::transform(kShapes, &LayerShape::name), ", "));
}

void bench_experts(const BenchRequest& request) {
  require(!request.quantize || request.lora_rank > 0,
          "quantize applies to frozen weights; set lora_rank too");
  const auto shortfall_of = [&](const LayerShape& shape) {
    const Index bytes = bytes_for(shape, request), most = usable_memory_bytes() / 10 * 8;
    return bytes <= most ? ""
                         : fmt::format("needs {}, and this machine has {} to spare",
                                       format_bytes(bytes), format_bytes(most));
  };
  std::vector<LayerShape> shapes;
  for (const std::string& text : request.shapes) {
    const std::string shortfall = shortfall_of(shapes.emplace_back(shape_from(text)));
    require(shortfall.empty(), "shape '{}' {}", text, shortfall);
  }
  if (shapes.empty()) shapes.assign(kShapes.begin(), kShapes.end());

  const Context context = cpu_context(static_cast<int>(request.threads));
  fmt::print("An expert layer in {}, on the {} kernel and {}, in GFLOP/s\n",
             name_of(request.precision), chosen_instruction_set(),
             plural(context.threads(), "thread"));
  fmt::print("{:24} {:>9} {:>8} {:>10} {:>11} {:>6} {:>8} {:>6}\n", "shape", "ms", "forward",
             "input grad", "weight grad", "whole", "ceiling", "share");
  for (const LayerShape& shape : shapes) {
    if (const std::string shortfall = shortfall_of(shape); shortfall.empty()) {
      time_layer(shape, request);
    } else {
      fmt::print("{:24} skipped: it {}\n", shape.name, shortfall);
    }
  }
}

}  // namespace turnout::cli
