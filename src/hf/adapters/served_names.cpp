#include "hf/adapters/served_names.h"

#include "hf/adapters/adapter_config.h"
#include "hf/weights/tensor_names.h"

namespace turnout {

Codec server_codec(codec::Field<Server> target) {
  return codec::one_of<Server>(
      target, {{"vllm", Server::vllm}, {"sglang", Server::vllm}, {"llama.cpp", Server::llama_cpp}});
}

std::string name_of(Server server) { return server_codec(server).show(); }

Shape ServedModule::shape_of(const Parameter& matrix, Role factor, Index rank) const {
  const bool is_a = factor == Role::lora_a;
  const Index height = is_a ? rank : rows.count;
  const Index width = is_a ? matrix.size_of(LogicalAxis::input) : rank;
  return has_expert_axis ? Shape{experts.count, height, width} : Shape{height, width};
}

std::string ServedModule::tensor_name(Role factor) const {
  return fmt::format("{}{}.lora_{}.weight", kPeftPrefix, name, factor == Role::lora_a ? 'A' : 'B');
}

std::vector<ServedModule> served_modules(const Parameter& matrix, const ModelSpec& model,
                                         const ServedNames& names, std::string_view trunk) {
  std::string stem = with_trunk(renamed(matrix.name, names.renames), model.names.trunk, trunk);
  stem.resize(stem.rfind('.'));
  const Index outputs = matrix.size_of(LogicalAxis::output);
  if (!is_expert_matrix(matrix.role)) return {{.name = stem, .rows = {0, outputs}}};

  const std::vector<std::string_view> parts = parts_of(names.experts, matrix.role);
  const Index count = std::ssize(parts), each = outputs / count, experts = matrix.shape[0];
  const bool is_interleaved = model.feed_forward.activation.is_interleaved;
  std::vector<ServedModule> modules;
  for (Index expert = 0; expert < (names.is_stacked ? 1 : experts); ++expert) {
    for (Index part = 0; part < count; ++part) {
      modules.push_back({.name = names.is_stacked
                                     ? fmt::format("{}.{}", stem, parts[part])
                                     : fmt::format("{}.{}.{}", stem, expert, parts[part]),
                         .experts = {expert, names.is_stacked ? experts : 1},
                         .has_expert_axis = names.is_stacked,
                         .rows = {is_interleaved ? part : part * each, each},
                         .row_step = is_interleaved ? count : 1});
    }
  }
  return modules;
}

ServedNames served_names(const Family& family, Server server) {
  const PublishedNames& published = family.published;
  if (server == Server::llama_cpp && published.llama_cpp_adapter)
    return *published.llama_cpp_adapter;
  return published.served_adapter.value_or(
      ServedNames{published.renames, published.per_expert.value_or(ExpertNames{})});
}

}  // namespace turnout
