#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <vector>

#include "core/integers.h"

namespace turnout {

/// The sum of the samples that were logged from one step to another.
struct StepWindow {
  Index first_step = 0, last_step = 0, samples = 0;
  std::vector<double> sums;  // [width]

  /// Takes in the window that follows this one, which must have the same width.
  void extend(const StepWindow& next) {
    last_step = next.last_step;
    samples += next.samples;
    std::ranges::transform(sums, next.sums, sums.begin(), std::plus());
  }
};

/// Joins neighbours in groups of ceil(windows / most), so that at most `most` windows are left.
inline std::vector<StepWindow> coarsened(std::span<const StepWindow> windows, Index most) {
  const Index group = ceil_div(std::ssize(windows), most);
  std::vector<StepWindow> joined;
  for (Index i = 0; i < std::ssize(windows); ++i) {
    if (i % group == 0) {
      joined.push_back(windows[i]);
    } else {
      joined.back().extend(windows[i]);
    }
  }
  return joined;
}

/// Downsamples a series of unknown length in one pass. Every window but the last has the same
/// number of samples, and that number doubles whenever there would be more than `most` windows.
class WindowedSeries {
 public:
  /// `most` must be even.
  explicit WindowedSeries(Index most) : most_(most) {}

  /// Every sample must have the same width.
  void add(Index step, std::vector<double> sample) {
    StepWindow window{step, step, 1, std::move(sample)};
    if (!windows_.empty() && windows_.back().samples < samples_in_a_window_) {
      windows_.back().extend(window);
      return;
    }
    if (std::ssize(windows_) == most_) {
      windows_ = coarsened(windows_, most_ / 2);
      samples_in_a_window_ *= 2;
    }
    windows_.push_back(std::move(window));
  }

  const std::vector<StepWindow>& windows() const { return windows_; }

 private:
  Index most_, samples_in_a_window_ = 1;
  std::vector<StepWindow> windows_;
};

}  // namespace turnout
