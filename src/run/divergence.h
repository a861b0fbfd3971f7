#pragma once

#include "io/json.h"

namespace turnout {

/// Tells a run that has diverged from one that meets a spike, or harder data. A rising loss alone
/// proves nothing: the weights are to blame only if they now also do worse on a batch from before
/// the rise. That difference is their damage. docs/runs.md gives the rules.
struct DivergenceDetector {
  double mean = 0;   // The moving average of the loss: 0.9 · mean + 0.1 · loss.
  double level = 0;  // The lowest mean since the data last became harder.
  /// The last step at which the mean was near the level, and its loss. It is 0 before the first.
  Index calm_step = 0;
  double calm_loss = 0;
  /// For how many steps the mean has been raised, or in a spike, and the loss far too high.
  Index raised_steps = 0, spike_steps = 0, soaring_steps = 0;

  /// Call it after each step, with the loss from before the update.
  void note(Index step, double loss, double max_rise);
  /// Whether it is time to measure the damage.
  bool wants_probe(double max_rise) const;
  /// Whether the loss has been high for too long to be a spike.
  bool is_overdue(double max_rise) const;
  bool is_data_harder(double damage, double max_rise) const;
  bool are_weights_sound(double damage, double max_rise) const;
  /// Takes the present mean for the level.
  void rebase(Index step, double loss) { *this = {mean, mean, step, loss}; }

  Json to_json() const;
  static DivergenceDetector from_json(const Json& stored);
};

}  // namespace turnout
