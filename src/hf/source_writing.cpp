#include <algorithm>

#include "comm/collectives.h"
#include "hf/source.h"

namespace turnout {

void ModelSource::close_unneeded_files(const Parameters& parameters) {
  if (weights && !has_lora()) unused_tensors = check_entries(parameters);
  const bool is_bf16 = style.type == StoredType::bf16 && style.other_types.empty();
  const bool rounds = std::ranges::any_of(parameters.all(), [&](const Parameter& each) {
    return each.quantized || (!is_bf16 && each.is_rounded());
  });
  if (has_lora() ? !parameters.has_mappings() : unused_tensors.empty() && !rounds) weights.reset();
  adapter.reset();
}

void ModelSource::copy_from(const Path& checkpoint) {
  if (!has_lora() && weights) weights = StoredWeights(checkpoint, config);
}

// An adapter's small values would underflow in f16.
StoredType ModelSource::result_type(bool is_adapter) const {
  const StoredType type = adapter ? adapter->type() : style.type;
  return is_adapter && type == StoredType::f16 ? StoredType::f32 : type;
}

void ModelSource::write_description(const Path& folder, StoredType type) const {
  HfConfig described = config;
  described.spec.mtp_depth = std::max(config.spec.mtp_depth, stored_mtp_depth());
  write_file(folder / "config.json", described.to_json(names_of(type).torch));
  tokenizer.write(folder);
}

std::vector<StoredTensor> ModelSource::tensors_to_write(const Parameters& parameters,
                                                        StoredType type, WeightForm form) const {
  if (has_lora()) return adapter_tensors(parameters, config.spec.finetune);
  std::vector<StoredTensor> tensors = form == WeightForm::checkpoint
                                          ? checkpoint_tensors(parameters)
                                          : exported_tensors(parameters, config, style, type);
  if (weights) {
    weights->require_unchanged();
    const auto is_copied = [&](const Parameter& each) { return each.is_rounded() && stores(each); };
    produce_from(tensors, is_copied,
                 [this](const Parameter& parameter) { return weights->reader(parameter); });
    std::ranges::move(weights->copies_of(unused_tensors), std::back_inserter(tensors));
  }
  return tensors;
}

Writers ModelSource::write(Communicator& comm, const Path& folder, const Parameters& parameters,
                           const std::vector<StoredTensor>& tensors, StoredType type,
                           WeightForm form) const {
  if (has_lora()) {
    on_rank0(comm, "saving", [&] { tokenizer.write(folder); });
    return write_adapter(comm, folder, parameters, tensors, config.spec.finetune, base, type);
  }
  on_rank0(comm, "saving", [&] {
    write_description(folder, type);
    if (form == WeightForm::checkpoint)
      write_file(folder / kStyleFile, format_json(style.to_json()));
  });
  return write_tensor_files(comm, folder, kWeightsStem, tensors, type);
}

}  // namespace turnout
