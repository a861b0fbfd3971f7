#include "nn/token_rows.h"

#include "ops/elementwise.h"

namespace turnout {

TokenRows::TokenRows(Parameters& parameters, WeightId table, const std::vector<Index>& ids)
    : table_(table) {
  const Parameter& whole = *parameters.weight(table).parts.front();
  Parameter rows{ParameterSpec::matrix(whole.module_name() + ".trainable_tokens_delta",
                                       std::ssize(ids), whole.shape[1], Role::token_rows)};
  rows.initializer = Initializer::adapted_rows;
  rows.is_f32 = true;
  rows.adapts = &whole;
  rows_ = parameters.declare(whole.node, {rows});
  for (const Index id : ids) {
    if (runs_.empty() || runs_.back().first + runs_.back().count != id) runs_.push_back({id, 0});
    ++runs_.back().count;
  }
}

TokenRows TokenRows::tied_use(Parameters& parameters, WeightId table) const {
  TokenRows again = *this;
  again.table_ = table;
  again.rows_ = parameters.declare_tied_use(parameters.weight(table).parts.front()->node, rows_);
  return again;
}

void TokenRows::write_into_table(const Pass& pass) const {
  for (Index row = 0; const auto& [first, count] : runs_) {
    copy(pass.context, pass.parameters.value(rows_).slice(0, row, count),
         pass.parameters.value(table_).slice(0, first, count));
    row += count;
  }
}

void TokenRows::backward_embedding(const Pass& pass, const Tensor& d_out) const {
  const auto [d_rows, write] = pass.parameters.gradient(rows_);
  if (!d_rows) return;
  // Every token with no trained row has the index `count`, which is skipped as padding is.
  const Index count = d_rows.size(0);
  const Arena::Scope scope(pass.context.workspace());
  const Tensor sums =
      pass.context.workspace().allocate("d_token_rows", DType::f32, {count + 1, d_rows.size(1)});
  embed_backward(pass.context, d_out, pass.batch.trained_rows, count, sums, Write::overwrite);
  copy(pass.context, sums.slice(0, 0, count), d_rows, write);
}

}  // namespace turnout
