#include "hf/weights/tensor_names.h"

#include <fmt/format.h>

#include <algorithm>

namespace turnout {

FileStyle FileStyle::from_json(const Json& stored) {
  const auto type_in = [](const Json& name) {
    return stored_type_named(name.is_string() ? name.get<std::string>() : "")
        .value_or(StoredType::bf16);
  };
  FileStyle style{stored.value("fused", Json()) == true,
                  stored.value("repeats_tied_head", Json()) == true,
                  type_in(stored.value("type", Json()))};
  style.is_transposed = stored.value("transposed", Json()) == true;
  for (const std::string_view trunk : kTrunks) {
    if (stored.value("trunk", Json()) == trunk) style.trunk = trunk;
  }
  const Json others = stored.value("other_types", Json());
  for (const auto& [name, type] : others.items()) style.other_types[name] = type_in(type);
  return style;
}

Json FileStyle::to_json() const {
  Json stored = {
      {"fused", is_fused}, {"repeats_tied_head", repeats_tied_head}, {"type", name_of(type)}};
  for (const auto& [name, other] : other_types) stored["other_types"][name] = name_of(other);
  if (is_transposed) stored["transposed"] = true;
  if (!trunk.empty()) stored["trunk"] = trunk;
  return stored;
}

std::string with_trunk(const std::string& name, std::string_view from, std::string_view to) {
  constexpr std::string_view kAroundHead = "language_model.";
  if (to.empty()) return name;
  if (name == kHeadName && to.starts_with(kAroundHead)) return std::string(kAroundHead) + name;
  return name.starts_with(from) ? std::string(to) + name.substr(from.size()) : name;
}

std::string renamed(std::string name, const Renames& renames) {
  for (const auto& [from, to] : renames) {
    if (const std::size_t at = name.find(from); at != std::string::npos)
      name.replace(at, from.size(), to);
  }
  return name;
}

std::vector<std::string_view> parts_of(const ExpertNames& names, Role role) {
  if (role == Role::expert_gate_up && !names.gate.empty()) return {names.gate, names.up};
  return {role == Role::expert_down ? names.down : names.up};
}

StoredTensor as_in_memory(const Parameter& parameter) {
  if (parameter.is_stored_transposed) return as_transposed(parameter);
  return {parameter.name, parameter.shape, &parameter, parameter.master};
}

StoredTensor as_transposed(const Parameter& stack) {
  const Shape& shape = stack.shape;
  return {stack.name,          {shape[0], shape[2], shape[1]}, &stack, stack.master, 0,
          {shape[1], shape[2]}};
}

std::vector<StoredTensor> as_published(const Parameter& parameter, const Family& family) {
  StoredTensor whole = as_in_memory(parameter);
  whole.name = renamed(whole.name, family.published.renames);
  const auto& names = family.published.per_expert;
  if (!names || !is_expert_matrix(parameter.role)) return {whole};
  const auto parts = parts_of(*names, parameter.role);
  const std::string stem = whole.name.substr(0, whole.name.rfind('.'));
  const Shape each{whole.shape[1] / std::ssize(parts), whole.shape[2]};
  std::vector<StoredTensor> tensors;
  for (Index expert = 0; expert < whole.shape[0]; ++expert) {
    for (const std::string_view part : parts) {
      tensors.push_back({fmt::format("{}.{}.{}.weight", stem, expert, part), each, &parameter,
                         parameter.master, std::ssize(tensors) * each.elements()});
    }
  }
  return tensors;
}

std::vector<StoredTensor> checkpoint_tensors(const Parameters& parameters) {
  std::vector<StoredTensor> tensors;
  for (const Parameter& parameter : parameters.all()) {
    if (parameter.adapts == nullptr) tensors.push_back(as_in_memory(parameter));
  }
  return tensors;
}

std::vector<StoredTensor> exported_tensors(const Parameters& parameters, const HfConfig& config,
                                           const FileStyle& style, StoredType type) {
  std::vector<StoredTensor> tensors;
  for (StoredTensor whole : checkpoint_tensors(parameters)) {
    if (style.is_transposed && is_expert_matrix(whole.parameter->role))
      whole = as_transposed(*whole.parameter);
    std::ranges::move(
        style.is_fused ? std::vector{whole} : as_published(*whole.parameter, *config.family),
        std::back_inserter(tensors));
    for (const Alias& alias : whole.parameter->aliases) {
      whole.name = alias.name;
      if (alias.is_exported || style.repeats_tied_head) tensors.push_back(whole);
    }
  }
  for (StoredTensor& tensor : tensors) {
    tensor.name = with_trunk(tensor.name, config.spec.names.trunk, style.trunk);
    const auto other = style.other_types.find(tensor.name);
    if (type == style.type && other != style.other_types.end()) tensor.type = other->second;
  }
  return tensors;
}

}  // namespace turnout
