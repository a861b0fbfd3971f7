#include <algorithm>
#include <numeric>
#include "data/sampler.h"
#include "data/token_sources.h"
#include "support/reference.h"
#include "support/scratch.h"

namespace turnout::testing {
namespace {

class Data : public ScratchTest {
 protected:
  static std::shared_ptr<const Dataset> dataset_of(const DataPaths& paths, Index seq_len) {
    ModelSource source = ModelSource::open("tiny");
    source.config.spec.vocabulary = 4096;
    const DataConfig config{paths};
    Preparation preparation(source, config, {});
    return TokenSources::for_training(config, preparation, {}).packed({seq_len});
  }
};

TEST_F(Data, EachSequenceIsTakenOnceAnEpochByAnyRanks) {
  std::vector<std::uint16_t> tokens(2 * 1000 + 1);
  std::iota(tokens.begin(), tokens.end(), 0);
  constexpr Index kBatch = 16;
  const Sampler data(dataset_of({{write("numbered.bin", shard_of(tokens))}}, 2), {}, {kBatch});
  std::vector<Index> drawn;
  for (Index step = 1; step <= 125; ++step) {
    const Layout layout{{{1, step <= 20 ? 4 : 2, 1, 1}}};
    for (Index i = 0, ranks = layout.mesh.ranks(); i < kBatch; ++i) {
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

TEST_F(Data, EveryStretchOfDrawsIsBlendedAndEachSourceGoesThroughItsEpochs) {
  DataPaths paths;
  for (const int first : {0, 50, 100}) {
    std::vector<std::uint16_t> tokens(8);
    std::iota(tokens.begin(), tokens.end(), first);
    paths.training.push_back(write(std::to_string(first) + ".bin", shard_of(tokens)));
  }
  paths.weights = {5, 0.3, 2.7};
  const Sampler data(dataset_of(paths, 1), paths.weights, {.batch = 1});
  std::array<std::vector<Index>, 3> drawn;
  for (Index step = 1; step <= 400; ++step) {
    const Index token = data.step_batches(step, 1)[0].tokens.at(0);
    drawn.at(token / 50).push_back(token % 50);
    for (std::size_t i = 0; i < 3; ++i)
      EXPECT_NEAR(drawn[i].size(), step * paths.weights[i] / 8, 1);
  }
  for (const std::vector<Index>& tokens : drawn) {
    for (const Index first : {0, 7}) {
      EXPECT_TRUE(std::ranges::is_permutation(std::span(tokens).subspan(first, 7),
                                              std::array{0, 1, 2, 3, 4, 5, 6}));
    }
  }
}

TEST_F(Data, BlendedSourcesShareOneBudgetOfMemory) {
  constexpr Index kBytes = Index{33} << 20;
  const std::string file = write("large.txt", std::string(kBytes, 'x'));
  EXPECT_EQ(dataset_of({.training = {file, file}, .weights = {1, 1}}, 8)->bytes_held(), kBytes);
}

TEST_F(Data, NoTokenSeesOrPredictsAnotherFile) {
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

}  // namespace

}  // namespace turnout::testing
