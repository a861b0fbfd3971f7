#include "backend/check/cases.h"
#include "ops/gemm.h"
#include "ops/linear.h"

namespace turnout::check {
namespace {

// A batch of sequences, which is more than one turn of the kernel's rows.
Index decoded_rows(const Sizes& sizes) { return sizes.is_real ? 16 : 9; }
Index decoded_width(const Sizes& sizes) { return sizes.is_real ? 2 * sizes.expert_width : 10; }

void run_decoding(Trial& trial, FunctionRef<void()> operation) {
  trial.context().set_decoding(true);
  trial.run(operation);
  trial.context().set_decoding(false);
}

void decoding_project_case(Trial& trial, const Sizes& sizes, std::optional<QuantFormat> format,
                           Write write) {
  const Index rows = decoded_rows(sizes), n = decoded_width(sizes), k = sizes.short_hidden;
  const WeightView weights = format ? quantized_weights(trial, sizes, *format, {1, n, k})
                                    : trial.input(sizes.precision, {1, n, k}, spread_for_depth(k));
  const Tensor input = trial.input(sizes.precision, {rows, k});
  const Tensor out = trial.output("out", DType::f32, {rows, n}, {0, k}, write);
  run_decoding(trial, [&] { project(trial.context(), {weights}, {}, input, {}, out, write); });
}

// Transposed weights are those that MLA absorbs into its output.
void decoding_grouped_case(Trial& trial, const Sizes& sizes, bool is_transposed) {
  const Index rows = decoded_rows(sizes), n = decoded_width(sizes), k = sizes.short_hidden;
  const Tensor stored = trial.input(
      sizes.precision, is_transposed ? Shape{3, k, n} : Shape{3, n, k}, spread_for_depth(k));
  const Tensor input = trial.input(sizes.precision, {rows, k});
  const Tensor offsets = trial.integers({0, 1, 1, rows - 1});
  const Tensor out = trial.output("out", sizes.precision, {rows, n}, {1, k});
  run_decoding(trial, [&] {
    grouped_forward(trial.context(), input, is_transposed ? stored.transposed() : stored, offsets,
                    out);
  });
}

}  // namespace

void add_decoding_cases(const KernelUse& use, Cases& cases) {
  cases.add_both_writes("project.decoding", decoding_project_case, std::nullopt);
  cases.add("grouped_forward.decoding", decoding_grouped_case, false);
  cases.add("grouped_forward.decoding.transposed", decoding_grouped_case, true);
  for (const QuantFormat& format : use.quant_formats) {
    cases.add("project.decoding." + std::string(name_of(format)), decoding_project_case, format,
              Write::overwrite);
  }
}

}  // namespace turnout::check
