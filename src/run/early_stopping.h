#pragma once

#include "core/integers.h"

namespace turnout {

/// What a run remembers of its validations.
struct EarlyStopping {
  Index last_step = 0, best_step = 0;  // Both are 0 before the first validation.
  double best_loss = 0;
  Index since_best = 0;  // Validations.

  void note(Index step, double loss) {
    if (step == last_step && best_step > 0) return;  // A resume may repeat one, for its log.
    const bool is_best = best_step == 0 || loss < best_loss;
    *this = is_best ? EarlyStopping{step, step, loss, 0}
                    : EarlyStopping{step, best_step, best_loss, since_best + 1};
  }
  bool ends_run(Index patience) const { return patience > 0 && since_best >= patience; }
};

}  // namespace turnout
