#include <fstream>
#include <numeric>

#include "core/random.h"
#include "io/json.h"
#include "parallel/placement.h"
#include "support/reference.h"

namespace turnout::testing {
namespace {

TEST(Sharding, SlicesAreThoseOfJax) {
  std::ifstream cases(TURNOUT_FIXTURES "/sharding.jsonl");
  int count = 0;
  for (std::string line; std::getline(cases, line); ++count) {
    Json recorded = Json::parse(line);
    const Mesh mesh{
        {recorded["mesh"]["stage"], recorded["mesh"]["data"], 1, recorded["mesh"]["expert"]}};
    for (Json& entry : recorded["spec"]) {
      if (entry.is_null()) entry = Json::array();
    }
    PartitionSpec spec = parse_spec(recorded["spec"].dump(), "spec");
    spec.resize(recorded["shape"].size());
    ASSERT_EQ(std::ssize(recorded["slices"]), mesh.ranks());
    for (Index rank = 0; rank < mesh.ranks(); ++rank) {
      for (std::size_t axis = 0; axis < spec.size(); ++axis) {
        const Range slice = slice_of(mesh, rank, recorded["shape"][axis], spec[axis]);
        EXPECT_EQ(Json({slice.first, slice.end()}), recorded["slices"][rank][axis]) << line;
      }
    }
  }
  EXPECT_EQ(count, 18);
}

TEST(Sharding, UnevenSizesSplitAsInXla) {
  std::vector<Index> counts;
  for (const Index rank : {0, 1, 2, 3})
    counts.push_back(slice_of({{1, 1, 4, 1}}, rank, 5, {Axis::fsdp}).count);
  EXPECT_EQ(counts, (std::vector<Index>{2, 2, 1, 0}));
}

TEST(Sharding, EveryElementHasOneOwnerWhateverTheSpec) {
  for (int seed = 0; seed < 200; ++seed) {
    const CounterRng random(seed, 0, "");
    Index draws = 0;
    const auto below = [&](Index limit) {
      return static_cast<Index>(random.bits(draws++) % limit);
    };
    const Mesh mesh{{1 + below(2), 1 + below(3), 1 + below(3), 1 + below(3)}};
    const Shape shape{1 + below(7), 1 + below(9), 1 + below(12)};
    PartitionSpec spec(4);
    for (Index i = 0; i < 3; ++i) spec[below(4)].push_back(batch_axes()[random.permuted(i, 3)]);
    spec.pop_back();
    const Placement placement(mesh, shape, spec, mesh.size(Axis::stage) - 1,
                              experts_per_rank(mesh, shape[0], spec) > 0);
    std::vector<Index> offsets(shape.elements()), owners(offsets.size());
    std::iota(offsets.begin(), offsets.end(), 0);
    const Tensor whole(offsets.data(), DType::i64, shape);
    const Index cut = below(shape.elements() + 1);
    for (Index rank = 0; rank < mesh.ranks(); ++rank) {
      const Box stored = placement.stored(rank);
      const Tensor view = stored.view(whole, Box(shape));
      for (const Range part : {Range{0, cut}, Range{cut, shape.elements() - cut}}) {
        stored.for_each_run(placement.owned_among(rank, part), [&](Range run, Index offset) {
          ASSERT_TRUE(offset >= part.first && offset + run.count <= part.end());
          for (Index at = run.first; at < run.end(); ++at, ++offset) {
            const Index row = at / view.size(2);
            ASSERT_EQ(view[row / view.size(1)].row<Index>(row % view.size(1))[at % view.size(2)],
                      offset);
            ++owners[offset];
          }
        });
      }
      Index gathered = 0;
      for (const Index peer : placement.shard_group_of(rank))
        gathered += placement.stored(peer).elements();
      EXPECT_EQ(gathered, placement.used(rank).elements());
    }
    EXPECT_EQ(owners, std::vector<Index>(owners.size(), 1)) << seed;
  }
}

std::vector<std::string> planned(const std::map<std::string, std::string>& table,
                                 bool fills = false) {
  ShardingRules rules{{}, fills};
  for (const auto& [pattern, text] : table) rules.patterns[pattern] = parse_spec(text, pattern);
  std::vector<std::string> lines;
  for (const Sharding& each : plan_sharding(
           {{"a.norm", {8}, {LogicalAxis::channel}},
            {"a.matrix", {8, 8}, {LogicalAxis::output, LogicalAxis::input}},
            {"b.stack", {4, 8, 8}, {LogicalAxis::expert, LogicalAxis::output, LogicalAxis::input}}},
           rules, {{1, 2, 2, 2}})) {
    lines.push_back(format_spec(each.spec) + " " + std::string(name_of(each.origin)));
  }
  return lines;
}

TEST(Sharding, APartialTableIsKeptAndTheRestIsFilled) {
  using Lines = std::vector<std::string>;
  EXPECT_EQ(planned({}),
            (Lines{"[[]] default", "[fsdp, []] default", "[expert, fsdp, []] default"}));
  EXPECT_EQ(planned({{"*.matrix", R"([[], ["fsdp", 'data'],])"}}),
            (Lines{"[[]] filled", "[[], [fsdp, data]] given", "[[], [], []] filled"}));
  EXPECT_EQ(planned({{"a.*", "[]"}, {"*.matrix", "[[], []]"}}, true),
            (Lines{"[[]] given", "[[], []] given", "[expert, fsdp, []] default"}));
}

TEST(Sharding, NoAnnotationIsLost) {
  for (const auto& [pattern, text, words] : std::vector<std::array<const char*, 3>>{
           {"matrix", "[fsdp]", "matches no parameter"},
           {"b.*", "[data]", "conflict"},
           {"a.*", "[fsdp, data]", "has 2 entries, but matches a.norm"},
           {"a.*", "[tensor]", "'tensor' is not an axis"},
           {"a.*", "[stage]", "'stage' is not an axis"},
           {"a.*", "[fsdp, [data, fsdp]]", "fsdp is repeated"},
           {"a.*", "fsdp", "must be a list"},
           {"a.*", "[[[fsdp]]]", "must be a list"},
           {"a.*", "[fsdp] data", "must be a list"},
           {"a.*", "[fsdp data]", "must be a list"},
           {"a.*", "[\"fsdp]", "must be a list"},
           {"a.*", "[", "must be a list"}}) {
    const std::map<std::string, std::string> table{{pattern, text}, {"*.stack", "[expert]"}};
    EXPECT_TRUE(refuses([&] { planned(table); }, words)) << text;
  }
}

}  // namespace
}  // namespace turnout::testing
