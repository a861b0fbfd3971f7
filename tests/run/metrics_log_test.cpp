#include "run/metrics/metrics_log.h"

#include "support/scratch.h"
#include "train/progress_lines.h"

namespace turnout::testing {
namespace {

class MetricsLogTest : public ScratchTest {
 protected:
  StepReport log_first_step(const StepDetails& details) {
    MetricsLog log(path);
    log.mirror_to(folder / "tensorboard", 0, {});
    StepReport report{.step = 1, .steps = 2, .loss = 0.5, .tokens_per_s = 100};
    if (!details.validation.empty()) report.val_loss = 0.25;
    log.append(report, details);
    return report;
  }

  const Path path = folder / MetricsLog::kFile;
  const NamedMetrics validation{{"val_reward_margin", 1.125}, {"val_reward_accuracy", 0.875}};
};

TEST_F(MetricsLogTest, AnObjectivesMetricsReachTheReportTheChartsAndTheStepLine) {
  const std::vector<LayerLoad> loads{{.layer = 0, .counts = {1, 3}},
                                     {.layer = 1, .counts = {4, 0}}};
  StepDetails details{};
  details.loads = loads;
  details.start_val_loss = 0.75;
  details.objective = {{"reward_accuracy", 0.625}};
  details.start_validation = {{"start_val_reward_accuracy", 0.5}};
  details.validation = validation;
  const StepReport report = log_first_step(details);

  EXPECT_EQ(report.metrics_json + '\n', read(path));
  const auto line = nlohmann::ordered_json::parse(report.metrics_json);
  EXPECT_EQ(report.metrics.size() + report.metric_lists.size(), line.size());
  EXPECT_EQ(report.metrics.at("val_reward_margin"), 1.125);
  EXPECT_EQ(report.metric_lists.at("worst_load"), (std::vector{1.5, 2.0}));
  EXPECT_EQ(report.metric_lists.at("expert_load"), (std::vector{1.0, 3.0, 4.0, 0.0}));

  const std::vector<StepScalars> scalars = scalars_of(line);
  ASSERT_EQ(scalars.size(), 2);
  EXPECT_EQ(scalars[0].step, 0);
  EXPECT_EQ(scalars[0].values, (NamedMetrics{{"val_loss", 0.75}, {"val_reward_accuracy", 0.5}}));
  const std::map<std::string, double> own(scalars[1].values.begin(), scalars[1].values.end());
  EXPECT_EQ(own.at("val_reward_accuracy"), 0.875);
  EXPECT_EQ(own.at("worst_load"), 2);

  EXPECT_EQ(ProgressLines().after(report).value().text,
            "step 1/2  loss 0.5000  accuracy 62.5%  100 tokens/s  0:00 left  val_loss 0.2500  "
            "val_accuracy 87.5%");
}

TEST_F(MetricsLogTest, AValidationOfSeveralMetricsMayBeTornAtAnyByte) {
  StepDetails details{};
  details.start_val_loss = 0.75;
  details.start_validation = {{"start_val_reward_margin", 0.125}};
  const std::string unvalidated = log_first_step(details).metrics_json;
  const auto resume = [&] {
    MetricsLog log(path);
    log.mirror_to(folder / "tensorboard", 1, {});
    EXPECT_TRUE(log.keep_up_to(1));
    EXPECT_EQ(read(path), unvalidated + '\n');
    ASSERT_TRUE(log.lacks_validation());
    log.add_validation(0.25, validation);
  };
  resume();
  const std::string whole = read(path);
  EXPECT_EQ(Json::parse(whole).at("val_reward_accuracy"), 0.875);
  for (std::size_t end = unvalidated.size() - 1; end < whole.size(); ++end) {
    write(MetricsLog::kFile, whole.substr(0, end));
    resume();
    EXPECT_EQ(read(path), whole) << end;
  }
}

}  // namespace
}  // namespace turnout::testing
