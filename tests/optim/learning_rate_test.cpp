#include "optim/learning_rate.h"

#include <gtest/gtest.h>
#include <map>
#include <vector>

namespace turnout::testing {
namespace {

TEST(LearningRate, SchedulesRiseHoldAndFall) {
  const auto rates = [](LrSchedule::Shape shape) {
    const LrSchedule schedule{.peak = 1, .shape = shape, .warmup = 2, .final_ratio = 0.2};
    std::vector<double> all;
    RateState state;
    for (Index step = 1; step <= 13; ++step)
      all.push_back(learning_rate(schedule, step, 13, state));
    return all;
  };
  const auto expect_near = [](const std::vector<double>& all, const std::map<int, double>& want) {
    for (const auto& [step, rate] : want) EXPECT_NEAR(all[step - 1], rate, 1e-12) << step;
  };
  expect_near(rates(LrSchedule::Shape::constant), {{1, 0.5}, {2, 1}, {13, 1}});
  expect_near(rates(LrSchedule::Shape::cosine), {{3, 1}, {8, 0.6}, {13, 0.2}});
  expect_near(rates(LrSchedule::Shape::wsd), {{9, 1}, {11, 0.6}, {13, 0.2}});
}

}  // namespace

}  // namespace turnout::testing
