// Servers take one rank and one scale for a whole adapter, and all of an expert's projections or
// none. So a lower rank and a projection with no adapter are padded with zeros, and B is multiplied
// by the ratio of its own scale to the adapter's. None of these changes scale · B · A.

#include <fmt/ranges.h>

#include <algorithm>
#include <limits>

#include "core/error.h"
#include "hf/convert/conversions.h"
#include "model/model.h"

namespace turnout {
namespace {

// Cuts the factors of one matrix at a time into the tensors of its modules.
class ServedFactors {
 public:
  ServedFactors(const ModelSource& source, const Parameters& parameters)
      : adapter_(*source.adapter), finetune_(source.config.spec.finetune) {
    for (const Parameter& each : parameters.all()) {
      if (each.adapts == nullptr) continue;
      require(each.role != Role::token_rows,
              "{}: it also trains rows of {}, which servers cannot load from an adapter; merge it "
              "by leaving out --adapter, or train with lora.new_tokens=false",
              adapter_.folder().string(), each.adapts->name);
      factors_[{each.adapts, each.role}] = &each;
      size_.rank = std::max(size_.rank, each.size_of(LogicalAxis::lora_rank));
      if (each.is_per_expert()) adapted_layers_.insert(each.node.layer);
    }
    size_.alpha = finetune_.lora_alpha * static_cast<double>(size_.rank) /
                  static_cast<double>(finetune_.lora_rank);
  }

  LoraSize size() const { return size_; }

  bool covers(const Parameter& matrix) const {
    return is_expert_matrix(matrix.role) ? adapted_layers_.contains(matrix.node.layer)
                                         : factors_.contains({&matrix, Role::lora_a});
  }

  bool rescales() const {
    return std::ranges::any_of(
        finetune_.adapted, [&](const auto& each) { return each.second.scale() != size_.scale(); });
  }

  /// Fills `values` from `first` on, of that module's A or B.
  void read(const Parameter& matrix, const ServedModule& module, Role role, Index first,
            std::span<float> values) {
    std::ranges::fill(values, 0);
    const auto found = factors_.find({&matrix, role});
    if (found == factors_.end()) return;
    const Parameter& factor = *found->second;
    auto& [held, whole] = role == Role::lora_a ? a_ : b_;
    if (std::exchange(held, &factor) != &factor) whole = adapter_.values(factor);

    const Index rank = factor.size_of(LogicalAxis::lora_rank);
    const Index inputs = matrix.size_of(LogicalAxis::input);
    const Index outputs = matrix.size_of(LogicalAxis::output);
    if (role == Role::lora_a) {
      read_by_blocks(inputs, first, values, [&](Index row, Index at, std::span<float> part) {
        const Index expert = module.experts.first + row / size_.rank;
        if (row % size_.rank >= rank) return;
        std::copy_n(&whole[(expert * rank + row % size_.rank) * inputs + at], part.size(),
                    part.begin());
      });
      return;
    }
    const float ratio = finetune_.size_of(matrix).scale() / size_.scale();
    read_by_blocks(size_.rank, first, values, [&](Index row, Index at, std::span<float> part) {
      const Index from = module.row_in_stack(row, outputs) * rank;
      for (Index column = at; column < std::min(rank, at + std::ssize(part)); ++column)
        part[column - at] = ratio * whole[from + column];
    });
  }

 private:
  const StoredAdapter& adapter_;
  const FinetuneSpec& finetune_;
  std::map<std::pair<const Parameter*, Role>, const Parameter*> factors_;
  std::set<Index> adapted_layers_;  // Those whose experts have some adapter.
  LoraSize size_;
  std::pair<const Parameter*, std::vector<float>> a_, b_;  // The last of each that was read.
};

void require_servable(const ModelSource& source, Server server) {
  const std::optional<ServerLimit>& limit = source.config.family->server_limit;
  if (!limit || limit->server != server) return;
  std::vector<std::string_view> matrices = limit->matrices;
  std::erase_if(matrices, [&](std::string_view matrix) {
    const std::string part = fmt::format(".{}.", matrix);
    return std::ranges::none_of(source.config.spec.finetune.adapted, [&](const auto& adapted) {
      return (adapted.first + ".").find(part) != std::string::npos;
    });
  });
  require(matrices.empty(),
          "{0}: it adapts {1}, whose factors {2}; merge it by leaving out --adapter, or train with "
          "freeze={1}",
          source.adapter.value().folder().string(), fmt::format("{}", fmt::join(matrices, ",")),
          limit->reason);
}

// SGLang knows the experts' projections only by these names, whatever their tensors are called.
std::vector<std::string_view> target_names(const Parameter& matrix, std::string_view module) {
  if (is_expert_matrix(matrix.role)) return parts_of(ExpertNames{}, matrix.role);
  return {module.substr(module.rfind('.') + 1)};
}

}  // namespace

void write_served_adapter(ModelSource source, Server server, const Provenance& provenance,
                          const Destination& destination) {
  require(source.adapter.has_value(),
          "--adapter: {} is a whole model, which servers load as it is; leave out --adapter",
          source.weights->folder().string());
  const ModelSpec& model = source.config.spec;
  Parameters parameters;
  const Model declares(parameters, model);
  source.adapter->check(parameters);
  ServedFactors factors(source, parameters);
  require_servable(source, server);
  source.identify_base();

  const Family& family = *source.config.family;
  const ServedNames names = served_names(family, server);
  const std::string_view trunk =
      source.style.trunk.empty() ? family.published.trunk : source.style.trunk;
  std::vector<StoredTensor> tensors;
  std::set<std::string> targets;
  for (const Parameter& matrix : parameters.all()) {
    if (!factors.covers(matrix)) continue;
    for (const ServedModule& module : served_modules(matrix, model, names, trunk)) {
      for (const std::string_view name : target_names(matrix, module.name)) targets.emplace(name);
      for (const Role role : {Role::lora_a, Role::lora_b}) {
        tensors.push_back({.name = module.tensor_name(role),
                           .shape = module.shape_of(matrix, role, factors.size().rank),
                           .parameter = nullptr,
                           .owned = {},
                           .produce = std::bind_front(&ServedFactors::read, &factors,
                                                      std::cref(matrix), module, role)});
      }
    }
  }

  const StoredType type =
      destination.type.value_or(factors.rescales() ? StoredType::f32 : source.adapter->type());
  destination.create([&](const Path& staging) {
    write_served_config(staging, factors.size(), targets, server, source.base);
    TokenizerFiles(source.adapter->folder()).write(staging);
    write_model_card(staging, source.config, provenance, {.is_adapter = true, .server = server});
    Communicator alone;
    const Writers files = write_tensor_files(alone, staging, kAdapterStem, tensors, type,
                                             std::numeric_limits<Index>::max());
    require(files.size() == 1,
            "--adapter: its {} tensors are too many for one file, and servers read no shards; "
            "merge it by leaving out --adapter",
            tensors.size());
  });
}

}  // namespace turnout
