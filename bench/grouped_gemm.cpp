// Times the three grouped products of an expert layer's gate and up projection, beside oneDNN
// called once for each expert, and beside the machine's ceiling.

#include <omp.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <cstdio>
#include <optional>

#include "backend/factory.h"
#include "cli/bench_shapes.h"
#include "core/error.h"
#include "onednn.h"
#include "ops/elementwise.h"
#include "ops/gemm.h"

namespace turnout::bench {
namespace {

using cli::kShapes;
using cli::LayerShape;

enum class Product : std::uint8_t { forward, input_gradient, weight_gradient };
constexpr std::array kProductNames{"forward", "input gradient", "weight gradient"};

// Equal groups. The weight gradient is f32, as in training.
class Problem {
 public:
  Problem(Context& context, const LayerShape& shape, DType dtype)
      : context_(context), group_rows_(shape.tokens * shape.top_k / shape.experts) {
    const Index rows = group_rows_ * shape.experts;
    input_ = random("input", dtype, {rows, shape.hidden});
    weights_ = random("weights", dtype, {shape.experts, 2 * shape.width, shape.hidden});
    d_out_ = random("d_out", dtype, {rows, 2 * shape.width});
    out_ = arena_.allocate("out", dtype, d_out_.shape());
    d_input_ = arena_.allocate("d_input", dtype, input_.shape());
    d_weights_ = arena_.allocate("d_weights", DType::f32, weights_.shape());
    offsets_ = arena_.allocate("offsets", DType::i64, {shape.experts + 1});
    for (Index g = 0; g <= shape.experts; ++g) offsets_.data<Index>()[g] = g * group_rows_;
  }

  Index group_rows() const { return group_rows_; }
  double gigaflops() const { return 2e-9 * static_cast<double>(group_rows_ * weights_.elements()); }

  void run(Product product) {
    if (product == Product::forward) {
      grouped_forward(context_, input_, weights_, offsets_, out_);
    } else if (product == Product::input_gradient) {
      grouped_input_gradient(context_, d_out_, weights_, offsets_, d_input_);
    } else {
      grouped_weight_gradient(context_, {d_out_}, {input_}, offsets_, d_weights_, Write::overwrite);
    }
  }

  std::vector<DenseProduct> per_expert(Product product) const {
    std::vector<DenseProduct> products;
    for (Index g = 0; g < weights_.size(0); ++g) {
      const auto rows = [&](const Tensor& all) {
        return all.slice(0, g * group_rows_, group_rows_);
      };
      const std::array<DenseProduct, 3> choices{
          {{rows(input_), weights_[g].transposed(), rows(out_)},
           {rows(d_out_), weights_[g], rows(d_input_)},
           {rows(d_out_).transposed(), rows(input_), d_weights_[g]}}};
      products.push_back(choices[static_cast<int>(product)]);
    }
    return products;
  }

 private:
  Tensor random(std::string_view name, DType dtype, const Shape& shape) {
    const Tensor tensor = arena_.allocate(name, dtype, shape);
    fill_normal(context_, tensor, CounterRng(0, 0, name), 1);
    return tensor;
  }

  Context& context_;
  Index group_rows_;
  Arena arena_;
  Tensor input_, weights_, d_out_, out_, d_input_, d_weights_, offsets_;
};

struct Timing {
  double best, median;
};

// The contenders take turns, so that noise falls on all alike. The first turn is not counted.
std::vector<Timing> time_in_turns(const std::vector<std::function<void()>>& contenders, int runs) {
  std::vector<std::vector<double>> seconds(contenders.size());
  for (int run = 0; run <= runs; ++run) {
    for (std::size_t i = 0; i < contenders.size(); ++i) {
      const double start = omp_get_wtime();
      contenders[i]();
      if (run > 0) seconds[i].push_back(omp_get_wtime() - start);
    }
  }
  std::vector<Timing> timings;
  for (auto& times : seconds) {
    std::ranges::sort(times);
    timings.push_back({times.front(), times[times.size() / 2]});
  }
  return timings;
}

void report(Context& context, const LayerShape& shape, DType dtype, int runs) {
  Problem ours(context, shape, dtype);
  std::optional<Problem> in_f32;
  for (const Product product :
       {Product::forward, Product::input_gradient, Product::weight_gradient}) {
    std::function<void()> peer = prepare_onednn(ours.per_expert(product));
    const bool peer_uses_f32 = !peer;
    if (peer_uses_f32) {
      if (!in_f32) in_f32.emplace(context, shape, DType::f32);
      peer = prepare_onednn(in_f32->per_expert(product));
      if (!peer) throw std::runtime_error("oneDNN has no optimised matmul for this processor");
    }
    // A shared machine's ceiling moves, so it is measured around each run, and the best is kept.
    double ceiling = 0;
    const auto probe = [&] { ceiling = std::max(ceiling, measure_peak_gflops(context, dtype)); };
    const auto seconds = time_in_turns({[&] { ours.run(product); }, peer, probe}, runs);
    const double rate = ours.gigaflops() / seconds[0].median;
    const double peer_rate = ours.gigaflops() / seconds[1].median;
    fmt::print("{:11} {:4}  {:16} {:7.1f} {:7.1f}{} {:5.2f}x {:8.1f} {:6.0f}% {:4.0f}%\n",
               shape.name, ours.group_rows(), kProductNames[static_cast<int>(product)], rate,
               peer_rate, peer_uses_f32 ? '*' : ' ', rate / peer_rate, ceiling,
               100 * rate / ceiling, 100 * ours.gigaflops() / seconds[0].best / ceiling);
    std::fflush(stdout);
  }
}

int run(int argc, char** argv) {
  std::vector<std::string> names;
  names.reserve(kShapes.size());
  for (const LayerShape& shape : kShapes) names.emplace_back(shape.name);
  bool f32 = false;
  int runs = 5;
  CLI::App app("Times turnout's grouped products beside oneDNN and the machine's ceiling");
  app.add_option("shapes", names, "Which to run; all by default")
      ->check(CLI::IsMember(std::vector(names)));
  app.add_flag("--f32", f32, "Use f32 operands in place of bf16");
  app.add_option("--runs", runs, "Timed runs of each")->check(CLI::PositiveNumber);
  CLI11_PARSE(app, argc, argv);

  Context context = cpu_context();
  omp_set_num_threads(context.threads());
  const DType dtype = f32 ? DType::f32 : DType::bf16;
  fmt::print("{}, {} kernel, {} threads, GFLOP/s\n", name_of(dtype), chosen_instruction_set(),
             context.threads());
  fmt::print("shape       rows  product          turnout  oneDNN    lead  ceiling  median  best\n");
  for (const LayerShape& shape : kShapes) {
    if (std::ranges::count(names, shape.name) > 0) report(context, shape, dtype, runs);
  }
  fmt::print("* marks oneDNN on f32 operands, where it has no bf16 kernel for the processor.\n");
  return 0;
}

}  // namespace
}  // namespace turnout::bench

int main(int argc, char** argv) try {
  return turnout::bench::run(argc, argv);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
