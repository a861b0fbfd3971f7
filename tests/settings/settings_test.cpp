#include <gtest/gtest.h>
#include "settings/resolve.h"
#include "settings/table.h"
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
    EXPECT_TRUE(refuses([slip = slip] { parse_settings({{slip, "1"}}); }, meant));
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
    EXPECT_TRUE(refuses([name = name, value = value] { parse_settings({{name, value}}); }, name));
  }
  EXPECT_EQ(parse_settings({{"time-limit", "1:30:05"}}).time_limit, 5405);
  EXPECT_EQ(parse_settings({{"time_limit", "1.5m"}}).time_limit, 90);
  EXPECT_EQ(parse_settings({{"memory_limit", "8GiB"}}).hardware.memory_limit, Index{8} << 30);
  EXPECT_TRUE(
      refuses([] { parse_settings({{"seq_len", "1"}, {"seq-len", "2"}}); }, "more than one"));
}

TEST(Settings, WhatIsRecordedReadsBackTheSame) {
  const Settings settings{{"data", "a.txt"},
                          {"router.preset", "tutel"},
                          {"router.capacity_factor", "-1"},
                          {"router.scale", "0.1"},
                          {"optimizer.schedule", "cosine"},
                          {"mesh.data", "2"},
                          {"sharding_fill", "default"},
                          {"pipeline.schedule", "zero_bubble"}};
  const ModelSource tiny = ModelSource::open("tiny");
  const auto values = resolve(parse_settings(settings), tiny, {}).values;
  for (const auto& [name, value] : settings) EXPECT_EQ(values.at(name), value);
  EXPECT_EQ(resolve(parse_settings({values.begin(), values.end()}), tiny, {}).values, values);
}

TEST(Resolve, DefaultsFollowFromTheFactsOfTheData) {
  ModelSource model = ModelSource::open("small");
  model.is_trained = true;
  const DataFacts chats{
      .longest_chat = 300, .trains_on_chats = true, .count = [](const PackingConfig& packing) {
        const Index held_out = std::llround(100 * packing.val_fraction);
        return DataFacts::Counts{100 - held_out, held_out};
      }};
  const auto resolved = [&](const Settings& settings) {
    return resolve(parse_settings(settings), model, {.began_trained = true}, chats);
  };
  const ResolvedSettings lora = resolved({{"lora.rank", "4"}});
  EXPECT_EQ(lora.packing, (PackingConfig{512, 512, 0.04}));
  EXPECT_EQ(lora.sampler.batch, 2);
  EXPECT_EQ(lora.trainer.steps, 48);
  EXPECT_EQ(lora.trainer.eval_every, 10);
  EXPECT_EQ(lora.lr.peak, 2e-4);
  EXPECT_EQ(lora.model.spec.finetune.lora_alpha, 8);
  const ResolvedSettings full = resolved({{"seq_len", "64"}, {"epochs", "0.5"}, {"batch", "5"}});
  EXPECT_EQ(full.packing, (PackingConfig{64, 64, 0}));
  EXPECT_EQ(full.trainer.steps, 10);
  EXPECT_EQ(full.lr.peak, 2e-5);
}

TEST(Resolve, OnlyTrainingTruncatesChatsAtAGivenSeqLen) {
  const auto max_len = [](Purpose purpose) {
    return resolve(parse_settings({{"seq_len", "16"}}), ModelSource::open("tiny"), {purpose},
                   {.longest_chat = 99})
        .packing.max_len;
  };
  EXPECT_EQ(max_len(Purpose::train), 16);
  EXPECT_EQ(max_len(Purpose::score), 99);
}

}  // namespace

}  // namespace turnout::testing
