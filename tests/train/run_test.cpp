
#include "io/json.h"
#include "support/reference.h"
#include "support/scratch.h"
#include "turnout/turnout.h"

namespace turnout::testing {
namespace {

class RunTest : public ScratchTest {
 protected:
  RunTest() {
    std::string text;
    for (int i = 0; i < 100; ++i) text += std::to_string(i * i) + " ";
    base = {{"model", write("config.json", small_config())},
            {"data", write("text.txt", text)},
            {"steps", "6"},
            {"batch", "4"},
            {"microbatch", "2"},
            {"val_fraction", "0.1"}};
  }

  Settings with(const Settings& changes) const {
    Settings settings = changes;
    for (const auto& [name, value] : base) {
      if (!changes.contains(name)) settings.emplace(name, value);
    }
    if (!settings.contains("out")) settings.emplace("out", folder / "run");
    return settings;
  }

  static TrainResult train_one_step(const Settings& settings) {
    bool done = false;
    return train(settings, {.on_step = [&](const StepReport&) { done = true; },
                            .should_stop = [&] { return done; }});
  }

  Settings base;
};

TEST_F(RunTest, StoppingAtEveryStepChangesNoBit) {
  double val_loss = 0;
  const auto note = [&](const StepReport& report) { val_loss = report.val_loss.value_or(0); };
  ASSERT_TRUE(train(with({{"out", folder / "whole"}}), {.on_step = note}).finished);
  for (Index step = 1; step <= 6; ++step) {
    const TrainResult result = train_one_step(with({{"threads", std::to_string(step % 3 + 1)}}));
    EXPECT_EQ(result.step, step);
    EXPECT_EQ(result.finished, step == 6);
  }
  for (const char* file : {"model.safetensors", "optimizer.safetensors"}) {
    const Path last = Path("checkpoints/step-00000006") / file;
    EXPECT_TRUE(read(folder / "run" / last) == read(folder / "whole" / last)) << file;
  }
  EXPECT_NEAR(evaluate(with({})).loss, val_loss, 0.01);  // The saved gains are rounded to bf16.
  EXPECT_EQ(generate({.model = folder / "run", .tokens = 40}).size(), 40);
}

TEST_F(RunTest, AnInterruptedValidationIsDoneOnResuming) {
  const Settings settings = with({{"steps", "1"}, {"val_fraction", "0.5"}});
  const auto validation_in = [&](const char* run) {
    const std::string line = read(folder / run / "metrics.jsonl");
    return line.substr(line.find("rank_bytes_sent"));
  };
  train(with({{"steps", "1"}, {"val_fraction", "0.5"}, {"out", folder / "whole"}}));
  EXPECT_FALSE(train(settings, {.should_stop = [] { return true; }}).finished);
  EXPECT_EQ(validation_in("run"), "rank_bytes_sent\":[0]}\n");
  EXPECT_TRUE(train(settings).finished);
  EXPECT_EQ(validation_in("run"), validation_in("whole"));
}

TEST_F(RunTest, ACallbackThatThrowsLosesNothing) {
  const auto fail = [](const StepReport& report) {
    if (report.step == 2) throw std::domain_error("from the caller");
  };
  EXPECT_THROW(train(with({}), {.on_step = fail}), std::domain_error);
  EXPECT_EQ(train_one_step(with({})).step, 3);
}

TEST_F(RunTest, ADifferentRunIsRefusedByName) {
  train(with({}));
  const std::string metrics = read(folder / "run/metrics.jsonl");
  for (const Settings::value_type& change :
       Settings{{"model", write("other.json", small_config(R"("norm_topk_prob": true)"))},
                {"model", write("coefficient.json", small_config(R"("router_aux_loss_coef": 1)"))},
                {"model", "tiny"},
                {"data", write("other.txt", std::string(500, 'x'))},
                {"seed", "1"},
                {"seq_len", "8"},
                {"batch", "2"},
                {"precision", "f32"},
                {"shuffle", "false"},
                {"val_fraction", "0.2"},
                {"router.z_weight", "1"},
                {"steps", "5"}}) {
    EXPECT_TRUE(refuses([&] { train(with({change})); }, change.first + " is "));
  }
  EXPECT_EQ(read(folder / "run/metrics.jsonl"), metrics);
}

TEST_F(RunTest, ACapacityFactorOfMinusOneIsRecordedAndResumesWhereItWasNot) {
  const Settings tutel = with({{"router.preset", "tutel"}, {"router.capacity_factor", "-1"}});
  train_one_step(tutel);
  // Earlier releases left it out of run.json. Without a checkpoint, that file is what is compared.
  Json record = read_json_object(folder / "run/run.json");
  EXPECT_EQ(record["settings"].erase("router.capacity_factor"), 1);
  write("run/run.json", record.dump());
  for (const char* name : {"run/checkpoints", "run/model"})
    std::filesystem::remove_all(folder / name);
  EXPECT_TRUE(train(tutel).finished);

  const Path other = folder / "other";
  train_one_step(with({{"router.preset", "tutel"}, {"out", other}}));
  const Settings changed =
      with({{"router.preset", "tutel"}, {"router.capacity_factor", "-1"}, {"out", other}});
  EXPECT_TRUE(refuses([&] { train(changed); }, "router.capacity_factor is none, not -1"));
}

TEST_F(RunTest, AWarningHasItsLevelOrElseItsPrefix) {
  std::vector<std::string> warnings, prefixed;
  train(with({{"mtp.weight", "1"}}), {.on_message =
                                          [&](std::string_view line) {
                                            if (line.starts_with("warning: "))
                                              prefixed.emplace_back(line.substr(9));
                                          },
                                      .on_log =
                                          [&](LogLevel level, std::string_view line) {
                                            if (level == LogLevel::warning)
                                              warnings.emplace_back(line);
                                          }});
  EXPECT_EQ(warnings, std::vector<std::string>{"mtp.weight does nothing without mtp.depth"});
  EXPECT_EQ(prefixed, warnings);
}

TEST_F(RunTest, AFolderInUseIsRefused) {
  const auto intrude = [&] {
    std::filesystem::remove(folder / "run/metrics.jsonl");
    EXPECT_TRUE(refuses([&] { train(with({})); }, "in use"));
    return true;
  };
  EXPECT_EQ(train(with({}), {.should_stop = intrude}).step, 1);
  EXPECT_TRUE(train(with({})).finished);
}

}  // namespace
}  // namespace turnout::testing
