#pragma once

#include "io/json.h"

namespace turnout {

/// Tells a run that has diverged from one that meets a spike, or harder data. A loss is high if it
/// is more than `max_loss_rise` above the lowest running mean so far. High losses alone prove
/// nothing: the weights are at fault only if they also fail on a batch that went well.
struct DivergenceWatch {
  double mean = 0, lowest_mean = 0;
  Index calm_step = 0;  // The last whose loss was not high; 0 before the first.
  Index soaring_steps = 0;

  /// After each step, with its loss before the update.
  void note(Index step, double loss, double max_rise);
  /// Whether the loss has been high for too long to be a spike.
  bool is_overdue(Index step) const;
  /// Given the loss that the weights now have on the batch of `calm_step`.
  bool are_weights_sound(double loss, double max_rise) const;
  /// Given the losses that the weights now have on that batch, and on one whose loss was high.
  bool is_data_harder(double on_calm, double on_high, double max_rise) const;
  /// For when the data has become harder, and the weights are not at fault.
  void start_from(Index step, double loss) { *this = {loss, loss, step}; }

  Json to_json() const;
  static DivergenceWatch from_json(const Json& stored);
};

}  // namespace turnout
