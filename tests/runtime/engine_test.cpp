#include "runtime/engine.h"

#include <algorithm>

#include "core/random.h"
#include "hf/source.h"
#include "ops/vocabulary.h"
#include "planner/run_plan.h"
#include "support/first_step.h"
#include "support/reference.h"
#include "support/scratch.h"

namespace turnout::testing {
namespace {

constexpr Index kLength = 11;

class EngineTest : public ::testing::TestWithParam<DType> {
 protected:
  // Every part of a router that has a backward pass or draws numbers.
  void use_elaborate_router() {
    config.override_router({.score = RoutingOptions::Score::sigmoid,
                            .capacity_factor = 0.8,
                            .drop_policy = RoutingOptions::DropPolicy::random,
                            .balance_loss = RoutingOptions::BalanceLoss::sequence,
                            .noise = RoutingOptions::Noise::gaussian,
                            .jitter = 0.2,
                            .shared_width = 3,
                            .residual = true},
                           true);
  }

  // Every mixer, GQA with every option, and blocks that have only one of the two branches.
  void use_layers_of_every_kind() {
    using enum LayerSpec::FeedForward;
    const GqaSpec gqa = std::get<GqaSpec>(config.spec.layers.front().mixer.value());
    GqaSpec local = gqa;
    local.rope.theta = 50;
    local.sliding_window = 3;
    local.rope.frequency_scales.resize(1);
    local.has_output_gate = local.has_sinks = local.has_zero_centered_norms = true;
    local.values = GqaSpec::Values::normed_keys;
    const DeltaNetSpec delta_net{{4, 2, 3, 5, 4, true}, 1e-6, true};
    const Mamba2Spec mamba{{4, 2, 3, 5, 3}, 1e-6, 2};
    const MlaSpec mla{.heads = 2,
                      .q_rank = 5,
                      .kv_rank = 6,
                      .nope_dim = 3,
                      .value_dim = 5,
                      .score_scale = 0.4,
                      .rope = {100, {1, 1}}};
    config.spec.layers = {
        {gqa, none},           {std::nullopt, moe}, {mla, dense},  {local, moe},
        {std::nullopt, dense}, {delta_net, moe},    {mamba, none}, {ShortConvSpec{3, true}, dense}};
  }

  // The two kinds of layer that have an output node, with biased and clamped experts.
  void use_output_node(bool is_latent) {
    config.spec.feed_forward.activation = kClampedSwiGlu;
    config.spec.moe.has_expert_biases = true;
    config.override_router({.shared_width = 3}, false);
    config.spec.moe.latent_width = is_latent ? 5 : 0;
    config.spec.feed_forward.has_sandwich_norms = config.spec.moe.has_router_scales = !is_latent;
  }

  std::unique_ptr<Engine> make(Purpose purpose, int threads = 2, const Remat& remat = {},
                               Index chunk = kLength) {
    EngineOptions options{purpose, GetParam(), threads, kLength, remat};
    options.cache_slots = 3;
    options.prefill_chunk = chunk;
    auto engine = std::make_unique<Engine>(config.spec, options, alone);
    ModelSource{config, {}, {}}.fill_masters(engine->context(), engine->host_context(),
                                             engine->parameters(), 1);
    engine->sync_weights();
    return engine;
  }

  static std::vector<Index> document(int seed) {
    std::vector<Index> ids(kLength);
    for (Index i = 0; i < kLength; ++i) ids[i] = Index(CounterRng(seed, 0, "").bits(i) % 256);
    return ids;
  }

  static TokenBatch batch_of(int first, int second) {
    TokenBatch batch;
    batch.add_document(document(first), 7);
    batch.add_document(document(second), kNoTarget);
    return batch;
  }

  std::string gradient_bytes(Engine& engine, const Schedule& schedule) const {
    first_step(engine, schedule, batches, {.aux_weight = 0.1, .z_weight = 0.01});
    std::string bytes;
    for (const Parameter& parameter : engine.parameters().all()) {
      if (parameter.gradient)
        bytes.append(parameter.gradient.data<char>(), parameter.gradient.bytes());
    }
    return bytes;
  }

  ModelGraph graph() const {
    Parameters parameters;
    return Model(parameters, config.spec).graph();
  }

  HfConfig config = HfConfig::parse(small_config(), "");
  const std::vector<TokenBatch> batches{batch_of(1, 2), batch_of(3, 4), batch_of(5, 6)};
  const Schedule plain = training_schedule(graph(), 0, 3);
  Communicator alone;
};

TEST_P(EngineTest, NeitherThreadsNorStaleMemoryChangeTheGradients) {
  const std::string want = gradient_bytes(*make(Purpose::train, 1), plain);
  for (const int threads : {2, 3}) {
    const auto engine = make(Purpose::train, threads);
    engine->poison();
    for (int step = 0; step < 2; ++step) EXPECT_TRUE(gradient_bytes(*engine, plain) == want);
  }
}

TEST_P(EngineTest, ScratchFullOfNaNChangesNoBitOfThreeSteps) {
  use_elaborate_router();
  const auto clean = make(Purpose::train), dirty = make(Purpose::train);
  dirty->poison();
  for (Index step = 1; step <= 3; ++step) {
    EXPECT_TRUE(gradient_bytes(*dirty, plain) == gradient_bytes(*clean, plain)) << step;
    for (Engine* engine : {clean.get(), dirty.get()})
      engine->update({step, 0.01, 0.9, 0.9, 1e-8, 0, 1});
  }
}

TEST_P(EngineTest, AnExpertThatIsStarvedKeepsNoGradientFromTheStepBefore) {
  const auto engine = make(Purpose::train);
  const auto& all = engine->parameters().all();
  const auto down =
      std::ranges::find(all, "model.layers.1.mlp.experts.down_proj", &Parameter::name);
  std::vector<TokenBatch> one_token(1);
  one_token[0].add_document(std::vector<Index>{5}, 6);
  for (const auto& [step, idle] : {std::pair(batches, 0), {one_token, 1}}) {
    const Schedule schedule = engine->schedule(Purpose::train, std::ssize(step));
    const LayerLoad load = first_step(*engine, schedule, step, {}).loads.at(0);
    EXPECT_EQ(load.dead_experts(), idle);
    for (Index expert = 0; expert < 3; ++expert) {
      const Array gradient = down->gradient[expert];
      EXPECT_EQ(inner_product(gradient, gradient) == 0, load.counts[expert] == 0);
    }
  }
}

TEST_P(EngineTest, MicroBatchesInFlightAndLateWeightGradientsGiveTheSameBits) {
  Schedule by_phase = plain;
  std::ranges::stable_sort(by_phase, {}, &Action::phase);
  const auto engine = make(Purpose::train);
  engine->poison();
  EXPECT_TRUE(gradient_bytes(*engine, by_phase) == gradient_bytes(*make(Purpose::train), plain));
}

TEST_P(EngineTest, RecomputationChangesNoBitInAnyOrder) {
  use_elaborate_router();
  const std::string want = gradient_bytes(*make(Purpose::train, 1), plain);
  for (const Remat remat : {Remat{0}, Remat{0.5}, Remat{2, true}}) {
    const auto engine = make(Purpose::train, 3, remat);
    Schedule schedule = engine->schedule(Purpose::train, 3);
    engine->poison();
    EXPECT_TRUE(gradient_bytes(*engine, schedule) == want);
    std::ranges::stable_sort(schedule, {}, &Action::phase);
    EXPECT_TRUE(gradient_bytes(*engine, schedule) == want);
  }
}

TEST_P(EngineTest, RecomputationSavesMemory) {
  const auto activations = [&](const Remat& remat) {
    return RunPlan(config.spec, {{Purpose::train, GetParam(), 2, 1000, remat}, 2})
        .fullest()
        .activations;
  };
  EXPECT_EQ(activations({2}), activations({1}));
  EXPECT_EQ(activations({1}) - activations({0}), 2000 * 2 * 10 * size_of(GetParam()));
  config.spec.layers.resize(16, config.spec.layers.back());
  EXPECT_LT(activations({2, true}), activations({0}) / 3);
}

TEST_P(EngineTest, ThePlanIsWhatARunUses) {
  use_elaborate_router();
  const Remat remat{0.5, GetParam() == DType::f32};
  const RankMemory plan =
      RunPlan(config.spec, {{Purpose::train, GetParam(), 2, kLength, remat}, 2, 3}).fullest();
  const auto engine = make(Purpose::train, 2, remat);
  gradient_bytes(*engine, engine->schedule(Purpose::train, 3));
  engine->execute(engine->schedule(Purpose::score, 3), batches, Purpose::score, {},
                  [](const PassOutputs&) {});
  const ArenaSizes used = engine->arena_sizes();
  EXPECT_EQ(used.saved + used.transient, plan.activations);
  EXPECT_EQ(used.state + used.workspace, plan.peak() - plan.activations - plan.process);
}

TEST_P(EngineTest, PackedDocumentsDoNotSeeEachOther) {
  use_layers_of_every_kind();
  std::vector<Array> losses;
  const std::vector packed{batch_of(1, 2), batch_of(9, 2)};
  make(Purpose::score)
      ->execute(forward_schedule(graph(), 0, 2), packed, Purpose::score, {},
                [&](const PassOutputs& outputs) {
                  losses.emplace_back(outputs.heads.at(0).token_losses.slice(0, kLength, kLength));
                });
  EXPECT_GT(losses[0](0), 0);
  EXPECT_TRUE(close(losses[1], losses[0], 0));
}

// With chunks of 2, the window of 3 slides through its cache several times.
TEST_P(EngineTest, TheCacheGivesTheLogitsOfAWholePassWhateverSharesIt) {
  const auto last_logits = [&](const std::vector<Index>& sizes, bool has_company) {
    const auto engine = make(Purpose::generate, 2, {}, std::ranges::max(sizes));
    Array logits(Shape{1});
    for (Index cached = 0; const Index size : sizes) {
      TokenBatch batch;
      batch.is_decoding = size == 1;
      for (Index slot = has_company ? 2 : 0; slot >= 0; --slot) {
        const std::vector<Index> ids = document(int(slot) + 1);
        batch.add_document(std::span(ids).subspan(cached, size), kNoTarget, cached);
        batch.cache_slots.push_back(slot);
      }
      engine->execute(forward_schedule(graph(), 0, 1), {&batch, 1}, Purpose::generate, {},
                      [&](const PassOutputs& outputs) {
                        logits = outputs.last_logits[outputs.last_logits.size(0) - 1];
                      });
      cached += size;
    }
    return logits;
  };
  for (const bool is_hybrid : {false, true}) {
    if (is_hybrid) use_layers_of_every_kind();
    const std::vector<Index> pieces{2, 1, 2, 2, 1, 2, 1};
    const Array alone_in_pieces = last_logits(pieces, false);
    EXPECT_TRUE(
        close(alone_in_pieces, last_logits({kLength}, false), 4 * rounding_of(GetParam()) + 4e-6));
    EXPECT_TRUE(close(last_logits(pieces, true), alone_in_pieces, 0));
  }
}

// No family has such a model, but the spec allows it.
TEST_P(EngineTest, LayersOfEveryKindTrainAlikeWithAndWithoutCheckpointingAndAsPlanned) {
  use_layers_of_every_kind();
  for (const int variant : {0, 1, 2}) {
    if (variant > 0) use_output_node(variant == 1);
    const auto whole = make(Purpose::train, 1);
    const std::string want = gradient_bytes(*whole, whole->schedule(Purpose::train, 3));
    const Remat remat{0, true};
    const auto engine = make(Purpose::train, 3, remat);
    Schedule schedule = engine->schedule(Purpose::train, 3);
    EXPECT_TRUE(gradient_bytes(*engine, schedule) == want);
    const ArenaSizes used = engine->arena_sizes();
    const RankMemory plan =
        RunPlan(config.spec, {{Purpose::train, GetParam(), 3, kLength, remat}, 2, 3}).fullest();
    EXPECT_LE(used.saved + used.transient, plan.activations);
    EXPECT_EQ(used.state + used.workspace, plan.peak() - plan.activations - plan.process);
    engine->poison();
    EXPECT_TRUE(gradient_bytes(*engine, schedule) == want);
    std::ranges::stable_sort(schedule, {}, &Action::phase);
    EXPECT_TRUE(gradient_bytes(*engine, schedule) == want);
    for (const Parameter& parameter : engine->parameters().all()) {
      if (!parameter.is_trained()) continue;
      const Array gradient = parameter.gradient;
      EXPECT_GT(inner_product(gradient, gradient), 0) << parameter.name;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(In, EngineTest, ::testing::Values(DType::f32, DType::bf16));

}  // namespace
}  // namespace turnout::testing
