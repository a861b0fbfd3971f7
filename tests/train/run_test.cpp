#include <algorithm>
#include <numeric>

#include "data/dataset.h"
#include "optim/learning_rate.h"
#include "support/reference.h"
#include "support/scratch.h"

namespace turnout::testing {
namespace {

TEST(Settings, SlipsGetASuggestion) {
  for (const auto& [slip, meant] : {std::pair("stpes", "'steps'"),
                                    {"lr", "'optimizer.lr'"},
                                    {"optimiser.lr", "'optimizer.lr'"},
                                    {"batch-size", "'batch'"},
                                    {"learning_rate", "'optimizer.lr'"},
                                    {"Seq_Len", "'seq_len'"},
                                    {"colour", "lists them"}}) {
    EXPECT_TRUE(refuses([slip = slip] { parse_options({{slip, "1"}}); }, meant));
  }
}

TEST(Settings, ValuesAreReadWholeOrRefused) {
  for (const auto& [name, value] : {std::pair("steps", "0"),
                                    {"steps", "1.5"},
                                    {"steps", "10k"},
                                    {"steps", ""},
                                    {"steps", "99999999999999999999"},
                                    {"optimizer.lr", "nan"},
                                    {"optimizer.lr", "1,5"},
                                    {"optimizer.beta1", "1"},
                                    {"shuffle", "no"},
                                    {"precision", "f16"},
                                    {"time_limit", "1:30"},
                                    {"time_limit", "-1"},
                                    {"memory_limit", "8G"},
                                    {"router.bias_rate", "-0.1"},
                                    {"router.min_capacity", "-1"},
                                    {"router.score", "tanh"},
                                    {"remat.save_factor", "-1"}}) {
    EXPECT_TRUE(refuses([name = name, value = value] { parse_options({{name, value}}); }, name));
  }
  EXPECT_EQ(parse_options({{"time-limit", "1:30:05"}}).time_limit, 5405);
  EXPECT_EQ(parse_options({{"time_limit", "1.5m"}}).time_limit, 90);
  EXPECT_EQ(parse_options({{"memory_limit", "8GiB"}}).memory_limit, Index{8} << 30);
  EXPECT_TRUE(
      refuses([] { parse_options({{"seq_len", "1"}, {"seq-len", "2"}}); }, "more than one"));
}

TEST(LearningRate, SchedulesRiseHoldAndFall) {
  const auto rates = [](const char* schedule) {
    const OptimizerOptions options{
        .lr = 1, .schedule = schedule, .warmup = 2, .final_lr_ratio = 0.2};
    std::vector<double> all;
    RateState state;
    for (Index step = 1; step <= 13; ++step) all.push_back(learning_rate(options, step, 13, state));
    return all;
  };
  const auto expect_near = [](const std::vector<double>& all, const std::map<int, double>& want) {
    for (const auto& [step, rate] : want) EXPECT_NEAR(all[step - 1], rate, 1e-12) << step;
  };
  expect_near(rates("constant"), {{1, 0.5}, {2, 1}, {13, 1}});
  expect_near(rates("cosine"), {{3, 1}, {8, 0.6}, {13, 0.2}});
  expect_near(rates("wsd"), {{9, 1}, {11, 0.6}, {13, 0.2}});
}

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

TEST_F(RunTest, EachSequenceIsTakenOnceAnEpochByAnyRanks) {
  std::vector<std::uint16_t> tokens(2 * 1000 + 1);
  std::iota(tokens.begin(), tokens.end(), 0);
  Options options;
  options.data = {write("numbered.bin", shard_of(tokens))};
  options.seq_len = 2;
  options.batch = 16;
  ModelSource source = ModelSource::open("tiny");
  source.config.vocabulary = std::ssize(tokens);
  Preparation preparation(source, options, {});
  const Dataset data(options, preparation, {});
  std::vector<Index> drawn;
  for (Index step = 1; step <= 125; ++step) {
    const Layout layout{{{1, step <= 20 ? 4 : 2, 1, 1}}};
    for (Index i = 0, ranks = layout.mesh.ranks(); i < options.batch; ++i) {
      const TokenBatch batch = data.step_batches(step, 1, layout, i % ranks).at(i / ranks);
      drawn.push_back(batch.tokens[0] / 2);
      EXPECT_EQ(batch.targets, (std::vector{batch.tokens[0] + 1, batch.tokens[0] + 2}));
    }
  }
  std::vector<Index> all(1000);
  std::iota(all.begin(), all.end(), 0);
  const std::span first = std::span(drawn).first(1000), second = std::span(drawn).last(1000);
  EXPECT_FALSE(std::ranges::equal(first, second));
  for (const std::span epoch : {first, second}) {
    std::ranges::sort(epoch);
    EXPECT_TRUE(std::ranges::equal(epoch, all));
  }
}

TEST_F(RunTest, EveryStretchOfDrawsIsBlendedAndEachSourceGoesThroughItsEpochs) {
  Options options;
  for (const int first : {0, 50, 100}) {
    std::vector<std::uint16_t> tokens(8);
    std::iota(tokens.begin(), tokens.end(), first);
    options.data.push_back(write(std::to_string(first) + ".bin", shard_of(tokens)));
  }
  options.data_weights = {5, 0.3, 2.7};
  options.seq_len = options.batch = 1;
  ModelSource source = ModelSource::open("tiny");
  Preparation preparation(source, options, {});
  const Dataset data(options, preparation, {});
  std::array<std::vector<Index>, 3> drawn;
  for (Index step = 1; step <= 400; ++step) {
    const Index token = data.step_batches(step, 1)[0].tokens.at(0);
    drawn.at(token / 50).push_back(token % 50);
    for (std::size_t i = 0; i < 3; ++i)
      EXPECT_NEAR(drawn[i].size(), step * options.data_weights[i] / 8, 1);
  }
  for (const std::vector<Index>& tokens : drawn) {
    for (const Index first : {0, 7}) {
      EXPECT_TRUE(std::ranges::is_permutation(std::span(tokens).subspan(first, 7),
                                              std::array{0, 1, 2, 3, 4, 5, 6}));
    }
  }
}

TEST_F(RunTest, BlendedSourcesShareOneBudgetOfMemory) {
  constexpr Index kBytes = Index{33} << 20;
  Options options;
  options.data.assign(2, write("large.txt", std::string(kBytes, 'x')));
  options.data_weights = {1, 1};
  options.seq_len = 8;
  ModelSource source = ModelSource::open("tiny");
  Preparation preparation(source, options, {});
  EXPECT_EQ(Dataset(options, preparation, {}).bytes_held(), kBytes);
}

TEST_F(RunTest, NoTokenSeesOrPredictsAnotherFile) {
  const Corpus corpus({{write("1", "abc"), 256}, {write("2", ""), 256}, {write("3", "defg"), 256}},
                      {5}, true);
  TokenBatch batch;
  ASSERT_EQ(corpus.sequences(), 2);
  for (const Index sequence : {0, 1}) corpus.append(sequence, batch);
  EXPECT_EQ(batch.tokens, (std::vector<Index>{'a', 'b', 'c', 'd', 'e', 'f'}));
  EXPECT_EQ(batch.targets, (std::vector<Index>{'b', 'c', -1, 'e', 'f', 'g'}));
  EXPECT_EQ(batch.positions, (std::vector<Index>{0, 1, 2, 0, 1, 0}));
  EXPECT_EQ(batch.document_offsets, (std::vector<Index>{0, 3, 5, 6}));
  EXPECT_EQ(batch.target_count, 5);
  batch.add_mtp_inputs(2);
  EXPECT_EQ(batch.mtp[0].tokens, (std::vector<Index>{'b', 'c', 0, 'e', 0, 0}));
  EXPECT_EQ(batch.mtp[0].targets, (std::vector<Index>{'c', -1, -1, 'f', -1, -1}));
  EXPECT_EQ(batch.mtp[1].target_count, 0);
}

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
