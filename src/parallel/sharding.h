#pragma once

#include <map>
#include <string>

#include "core/tensor.h"
#include "parallel/mesh.h"

// Which axes of the mesh split each dimension of each parameter.

namespace turnout {

/// As JAX's PartitionSpec. Dimensions past its end are not split.
using PartitionSpec = std::vector<Axes>;

/// Reads `["expert", [], ["data", "fsdp"]]`, in which the quotes are optional. Refuses with
/// `setting` before the cause.
PartitionSpec parse_spec(std::string_view text, std::string_view setting);
std::string format_spec(const PartitionSpec& spec);

/// The `[sharding]` table.
struct ShardingRules {
  std::map<std::string, PartitionSpec> patterns{};  // Globs over parameter names.
  bool fills_from_default = false;                  // If false, what they leave out is replicated.
};

struct Sharding {
  enum class Origin : std::uint8_t { by_default, given, filled };

  PartitionSpec spec{};  // With an entry for each dimension.
  Origin origin = Origin::by_default;
  std::string pattern{};  // The one that matched, if the origin is `given`.
};

std::string_view name_of(Sharding::Origin origin);

/// What a dimension of a parameter means, as in Flax. The default sharding follows from these.
enum class LogicalAxis : std::uint8_t { expert, output, input, lora_rank, channel };

struct NamedShape {
  std::string_view name;
  Shape shape;
  std::vector<LogicalAxis> axes;
};

/// One for each tensor. Refuses a pattern that matches nothing, or that cannot be kept exactly.
std::vector<Sharding> plan_sharding(const std::vector<NamedShape>& tensors,
                                    const ShardingRules& rules, const Mesh& mesh);

}  // namespace turnout
