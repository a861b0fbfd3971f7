#include "nn/embedding.h"
#include "ops/elementwise.h"

namespace turnout {

void Embedding::run(const Action& action, const Pass& pass, SavedState& /*saved*/) const {
  if (action.phase == Phase::forward) {
    if (trained_rows_) trained_rows_->write_into_table(pass);
    embed_forward(pass.context, pass.parameters.value(table_), pass.batch.tokens, pass.residual);
    scale_in_place(pass.context, pass.residual, scale_);
  } else if (action.phase == Phase::backward_weights) {
    const auto [d_table, write] = pass.parameters.gradient(table_);
    if (!d_table && !trained_rows_) return;
    scale_in_place(pass.context, pass.residual, scale_);
    if (trained_rows_) return trained_rows_->backward_embedding(pass, pass.residual);
    embed_backward(pass.context, pass.residual, pass.batch.tokens, padding_token_, d_table, write);
  }
}

}  // namespace turnout
