#include "parallel/sharding.h"

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "core/error.h"

namespace turnout {
namespace {

class SpecParser {
 public:
  SpecParser(std::string_view text, std::string_view setting)
      : text_(text), rest_(text), setting_(setting) {}

  PartitionSpec parse() {
    PartitionSpec spec;
    check(take('['));
    list([&] {
      Axes& axes = spec.emplace_back();
      take('[') ? list([&] { axes.push_back(axis()); }) : axes.push_back(axis());
    });
    skip_spaces();
    check(rest_.empty());
    return spec;
  }

 private:
  void check(bool holds) const {
    require(holds,
            "{} is '{:.80}'; it must be a list with an axis, a list of axes or [] for each "
            "dimension, as in [\"expert\", [], \"fsdp\"]",
            setting_, text_);
  }

  void skip_spaces() {
    while (rest_.starts_with(' ')) rest_.remove_prefix(1);
  }

  bool take(char mark) {
    skip_spaces();
    const bool is_next = rest_.starts_with(mark);
    if (is_next) rest_.remove_prefix(1);
    return is_next;
  }

  template <class Item>
  void list(const Item& item) {
    while (!take(']')) {
      item();
      if (!take(',')) return check(take(']'));
    }
  }

  Axis axis() {
    const char quote = take('"') ? '"' : take('\'') ? '\'' : '\0';
    const std::string_view word = rest_.substr(0, rest_.find_first_of(" ,[]\"'"));
    rest_.remove_prefix(word.size());
    check(!word.empty() && (quote == '\0' || take(quote)));
    const auto* name = std::ranges::find(kAxisNames, word);
    const auto found = static_cast<Axis>(name - kAxisNames.begin());
    require(name != kAxisNames.end() && found != Axis::stage,
            "{}: '{:.40}' is not an axis that can split a tensor; use data, fsdp or expert",
            setting_, word);
    require(seen_.insert(found).second, "{}: the axis {} is repeated; use it once", setting_, word);
    return found;
  }

  std::string_view text_, rest_, setting_;
  std::set<Axis> seen_;
};

// Matrices are sharded by output rows, so that each shard lies in a few long runs of memory.
PartitionSpec default_spec(const std::vector<LogicalAxis>& axes, const Mesh& mesh) {
  PartitionSpec spec;
  for (const LogicalAxis axis : axes) {
    Axes& split = spec.emplace_back();
    if (axis == LogicalAxis::expert && mesh.size(Axis::expert) > 1) split = {Axis::expert};
    if (axis == LogicalAxis::output && mesh.size(Axis::fsdp) > 1) split = {Axis::fsdp};
  }
  return spec;
}

void apply_rule(const std::string& pattern, PartitionSpec spec, const NamedShape& tensor,
                Sharding& sharding) {
  require(std::ssize(spec) <= tensor.shape.ndim(),
          "sharding: '{}' has {} entries, but matches {}, whose shape is {}; shorten it, or narrow "
          "the pattern",
          pattern, spec.size(), tensor.name, tensor.shape.to_string());
  spec.resize(tensor.shape.ndim());
  if (sharding.origin == Sharding::Origin::given && sharding.spec != spec) {
    refuse("sharding: '{}' and '{}' conflict, giving {} both {} and {}; narrow one of them",
           sharding.pattern, pattern, tensor.name, format_spec(sharding.spec), format_spec(spec));
  }
  sharding = {std::move(spec), Sharding::Origin::given, pattern};
}

}  // namespace

PartitionSpec parse_spec(std::string_view text, std::string_view setting) {
  return SpecParser(text, setting).parse();
}

std::string format_spec(const PartitionSpec& spec) {
  std::vector<std::string> entries;
  for (const Axes& axes : spec) {
    std::vector<std::string_view> names;
    for (const Axis axis : axes) names.push_back(name_of(axis));
    entries.push_back(names.size() == 1 ? std::string(names[0])
                                        : fmt::format("[{}]", fmt::join(names, ", ")));
  }
  return fmt::format("[{}]", fmt::join(entries, ", "));
}

std::string_view name_of(Sharding::Origin origin) {
  using enum Sharding::Origin;
  return origin == given ? "given" : origin == filled ? "filled" : "default";
}

std::vector<Sharding> plan_sharding(const std::vector<NamedShape>& tensors,
                                    const ShardingRules& rules, const Mesh& mesh) {
  const bool replicates = !rules.patterns.empty() && !rules.fills_from_default;
  std::vector<Sharding> plan;
  plan.reserve(tensors.size());
  for (const auto& [name, shape, axes] : tensors) {
    plan.push_back(replicates ? Sharding{PartitionSpec(shape.ndim()), Sharding::Origin::filled}
                              : Sharding{default_spec(axes, mesh)});
  }
  for (const auto& [pattern, spec] : rules.patterns) {
    bool matches = false;
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      if (fnmatch(pattern.c_str(), std::string(tensors[i].name).c_str(), 0) != 0) continue;
      apply_rule(pattern, spec, tensors[i], plan[i]);
      matches = true;
    }
    require(matches,
            "sharding: '{}' matches no parameter; a pattern must match a whole name, such as {}, "
            "with * for any text. 'turnout plan --json' lists them",
            pattern, tensors.back().name);
  }
  return plan;
}

}  // namespace turnout
