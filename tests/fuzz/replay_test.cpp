#include "fuzz/harnesses.h"
#include "fuzz/mutation.h"
#include "support/scratch.h"

namespace turnout::testing {
namespace {

using Fuzzing = ScratchTest;

TEST_F(Fuzzing, SeedsAreAccepted) {
  for (const Harness& harness : harnesses()) {
    for (const std::string& seed : harness.seeds())
      EXPECT_EQ(harness.refusal_of(seed, folder), "") << harness.name;
  }
}

// findings/HARNESS/NAME is an input that once did harm. NAME has words of the refusal that it must
// get, with + for a space, and may go on after a ~.
TEST_F(Fuzzing, FindingsAreRefused) {
  const Path findings = Path(TURNOUT_FIXTURES) / "../fuzz/findings";
  ASSERT_FALSE(std::filesystem::is_empty(findings));
  for (const auto& entry : std::filesystem::recursive_directory_iterator(findings)) {
    if (entry.is_directory()) continue;
    const std::string name = entry.path().parent_path().filename();
    const auto harness = std::ranges::find(harnesses(), name, &Harness::name);
    ASSERT_NE(harness, harnesses().end()) << entry;
    std::string words = entry.path().filename();
    std::ranges::replace(words, '+', ' ');
    const std::string refusal = harness->refusal_of(read(entry), folder);
    EXPECT_NE(refusal.find(words.substr(0, words.find('~'))), std::string::npos)
        << entry << ": " << refusal;
  }
}

TEST_F(Fuzzing, OddValuesAreReadOrRefused) {
  for (const Harness& harness : harnesses()) {
    std::minstd_rand random(1);  // NOLINT(bugprone-random-generator-seed)
    const std::vector<std::string> seeds = harness.seeds();
    for (std::size_t i = 0; i < 60; ++i) {
      const std::string input = with_odd_value(seeds[i % seeds.size()], random);
      EXPECT_NO_THROW(harness.refusal_of(input, folder)) << harness.name << ": " << input;
    }
  }
}

}  // namespace
}  // namespace turnout::testing
