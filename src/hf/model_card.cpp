#include "hf/model_card.h"

#include "core/plural.h"

namespace turnout {
namespace {

bool needs_turnout(const HfConfig& config) {
  return !config.router.unsupported_by_transformers().empty();
}

// JSON's strings and lists are YAML's too. The hub rejects a `base_model` that is not an id.
std::string front_matter(const HfConfig& config, const Provenance& provenance,
                         const CardSubject& subject) {
  Json tags = Json::array({"turnout", config.model_type()});
  if (config.spec.moe_layer_count() > 0) tags.push_back("moe");
  if (subject.is_adapter) tags.push_back("lora");
  if (provenance.settings.contains("dpo.beta")) tags.push_back("dpo");
  const std::string library = subject.server          ? name_of(*subject.server)
                              : needs_turnout(config) ? "turnout"
                              : subject.is_adapter    ? "peft"
                                                      : "transformers";
  std::string text = "---\n";
  if (!provenance.base.empty()) {
    text += fmt::format("base_model: {}\nbase_model_relation: {}\n", Json(provenance.base).dump(),
                        subject.is_adapter ? "adapter" : "finetune");
  }
  return text + fmt::format("library_name: {}\npipeline_tag: text-generation\ntags: {}\n---\n",
                            library, tags.dump());
}

std::string introduction(const HfConfig& config, const Provenance& provenance, bool is_adapter) {
  const std::string& id = provenance.base;
  const std::string base = id.empty() ? fmt::format("a `{}` model", config.model_type()) : id;
  const std::string title =
      provenance.is_from_scratch
          ? fmt::format("A `{}` model, trained from scratch", config.model_type())
          : fmt::format("{} {}", is_adapter ? "A LoRA adapter for" : "A model made from", base);
  const MoeSpec& moe = config.spec.moe;
  std::string text = fmt::format(
      "# {}\n\nThe model has {} of width {}, {}and a vocabulary of {}.\n", title,
      plural(config.spec.layer_count(), "layer"), config.spec.hidden,
      config.spec.moe_layer_count() > 0
          ? fmt::format("top-{} routing over {}, ", moe.top_k, plural(moe.experts, "expert"))
          : "",
      plural(config.spec.vocabulary, "token"));
  if (!provenance.conversion.empty()) text += provenance.conversion + "\n";
  if (!provenance.is_from_scratch)
    text += "The base model's own card gives its licence and its limits.\n";
  return text;
}

std::string_view usage(const HfConfig& config, const CardSubject& subject) {
  if (subject.server == Server::llama_cpp) {
    return "Its tensors have the names that llama.cpp's converter takes.\n\n```sh\n"
           "python convert_lora_to_gguf.py THIS_ADAPTER --base BASE --outfile adapter.gguf\n"
           "llama-cli -m base.gguf --lora adapter.gguf\n```\n";
  }
  if (subject.server) {
    return "Each expert has its own tensors, under the names that vLLM and SGLang take.\n\n```sh\n"
           "vllm serve BASE --enable-lora --lora-modules tuned=THIS_ADAPTER\n```\n\n"
           "A rank above 16 needs `--max-lora-rank`. gpt-oss, Qwen3.5, Qwen3-VL and Gemma 4 need "
           "`--enable-mixed-moe-lora-format`.\n";
  }
  if (needs_turnout(config)) {
    return "transformers cannot express its router, so only turnout runs it.\n\n```sh\n"
           "turnout generate THIS_MODEL --prompt \"Once\"\n```\n";
  }
  if (subject.is_adapter) {
    return "```python\nfrom peft import PeftModel\n\n"
           "model = PeftModel.from_pretrained(base_model, THIS_ADAPTER)\n```\n\n"
           "For a server, `turnout export` merges it, or with `--adapter` converts it.\n";
  }
  return config.wrapper != nullptr
             ? "```python\nfrom transformers import AutoModelForImageTextToText\n\n"
               "model = AutoModelForImageTextToText.from_pretrained(THIS_MODEL)\n```\n"
             : "```python\nfrom transformers import AutoModelForCausalLM\n\n"
               "model = AutoModelForCausalLM.from_pretrained(THIS_MODEL)\n```\n";
}

std::string training(const Provenance& provenance) {
  if (provenance.step == 0) return "";
  std::string text = fmt::format("\n## Training\n\nturnout trained it for {}, with AdamW.\n\n",
                                 plural(provenance.step, "step"));
  for (const auto& [name, value] : provenance.settings)
    text += fmt::format("- `{}`: `{}`\n", name, value);
  return text;
}

}  // namespace

Provenance Provenance::from_json(const Json& stored) {
  if (!stored.is_object()) return {};
  Provenance provenance{.is_from_scratch = stored.value("from_scratch", Json()) == true};
  if (const Json base = stored.value("base_model", Json()); base.is_string())
    provenance.base = base;
  if (const Json step = stored.value("step", Json()); is_integer_within(step, 1, Index{1} << 62))
    provenance.step = step;
  const Json settings = stored.value("settings", Json());
  for (const auto& [name, value] : settings.items()) {
    if (value.is_string()) provenance.settings[name] = value;
  }
  return provenance;
}

Json Provenance::to_json() const {
  return {{"base_model", base},
          {"from_scratch", is_from_scratch},
          {"step", step},
          {"settings", settings}};
}

void write_model_card(const Path& folder, const HfConfig& config, const Provenance& provenance,
                      const CardSubject& subject) {
  write_file(folder / kModelCard,
             fmt::format("{}\n{}\n## Use\n\n{}{}", front_matter(config, provenance, subject),
                         introduction(config, provenance, subject.is_adapter),
                         usage(config, subject), training(provenance)));
}

}  // namespace turnout
