#pragma once

#include "io/json.h"

namespace turnout {

/// Tells a run that has diverged from one that meets a spike, or harder data. A rising loss alone
/// proves nothing: the weights are to blame only if they now also do worse on a batch from before
/// the rise. A probe measures that loss increase. docs/runs.md gives the rules.
struct DivergenceDetector {
  double mean = 0;      // The moving average of the loss: 0.9 · mean + 0.1 · loss.
  double baseline = 0;  // The lowest mean since the data last became harder.
  /// The last step at which the mean was near the baseline, and its loss. It is 0 before the first.
  Index stable_step = 0;
  double stable_loss = 0;
  /// For how many steps the mean has been raised, or in a spike, and the loss far too high.
  Index raised_steps = 0, spike_steps = 0, blowup_steps = 0;

  /// Call it after each step, with the loss from before the update.
  void note(Index step, double loss, double max_rise);
  /// Whether it is time to probe.
  bool wants_probe(double max_rise) const;
  /// Whether the loss has been high for too long to be a spike.
  bool is_overdue(double max_rise) const;
  bool is_data_harder(double loss_increase, double max_rise) const;
  bool are_weights_sound(double loss_increase, double max_rise) const;
  /// Takes the present mean as the baseline.
  void rebase(Index step, double loss) { *this = {mean, mean, step, loss}; }

  Json to_json() const;
  static DivergenceDetector from_json(const Json& stored);
};

}  // namespace turnout
