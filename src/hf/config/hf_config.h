#pragma once

#include "hf/config/family.h"
#include "hf/config/quantization_config.h"
#include "hf/config/router_config.h"
#include "model/spec.h"

namespace turnout {

/// A Hugging Face config.json, and the model that it describes.
struct HfConfig {
  const Family* family = nullptr;
  const Wrapper* wrapper = nullptr;  // Set if the text model is a part of a multimodal one.
  std::string_view architecture;     // The class of the whole model.
  ModelSpec spec;
  FamilyRouter family_router;
  RouterConfig router;  // Its `options` are also the spec's.
  double aux_loss_coefficient = 0;
  std::vector<Index> end_tokens;
  QuantizationConfig quantization;
  /// Where turnout reads this config otherwise than transformers, for the start of a run's log.
  std::vector<std::string> departures;
  /// The JSON that this was read from. Keys that do not affect training are carried along.
  std::string source;

  /// Keys left out take transformers' defaults. What is not implemented is refused by name.
  static HfConfig parse(const std::string& json, const Path& origin);
  static HfConfig read(const Path& file);
  /// transformers' defaults for all of a family's keys.
  static Json defaults_of(const Family& family);
  /// As the top of config.json has it.
  std::string_view model_type() const { return wrapper != nullptr ? wrapper->name : family->name; }
  bool takes_mtp() const { return family->takes_mtp && wrapper == nullptr; }
  /// What transformers takes token ids from if there is no generation_config.json: a wrapper's keys
  /// over its text model's.
  Json generation_keys() const;

  /// For a random start, which has none of the family's own MTP layers to carry through. Servers
  /// reject a model whose config counts layers that its files lack.
  void clear_carried_mtp_counts();
  /// For a random start. `ids` has `bos_token_id`, `eos_token_id` and `pad_token_id`, or nulls.
  void set_vocabulary(Index size, const Json& ids);
  /// Lays a run's settings over the model's own router.
  void override_router(const RouterSettings& given, bool needs_bias);
  /// The config.json to go with weights of the named PyTorch type. If transformers would route
  /// differently, it is one that transformers refuses.
  std::string to_json(std::string_view torch_dtype) const;
  /// Equal for two configs exactly when they describe the same model. Stored fingerprints hash it.
  std::string signature() const;
  /// The family and its sizes in one line, for the user.
  std::string summary(Index parameters) const;
};

}  // namespace turnout
