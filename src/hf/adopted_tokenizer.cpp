#include "hf/adopted_tokenizer.h"

#include "core/error.h"
#include "io/checksum.h"
#include "io/non_finite.h"
#include "io/python_helper.h"
#include "model/limits.h"

namespace turnout {
namespace {

struct FoundTokenizer {
  TokenizerFiles files;
  std::string model_type{};  // Of the model beside it, by which transformers may choose its class.
};

FoundTokenizer tokenizer_in(const Path& folder) {
  FoundTokenizer found{TokenizerFiles(folder)};
  if (const Path file = folder / "config.json"; std::filesystem::exists(file)) {
    const Json type =
        parse_json_object(quote_non_finite(read_file(file, kConfigLimits.bytes)), file)
            .value("model_type", Json());
    if (type.is_string()) found.model_type = type;
  }
  return found;
}

FoundTokenizer find_tokenizer(const std::string& name) {
  std::error_code unreadable;
  if (std::filesystem::is_directory(name, unreadable)) return tokenizer_in(name);
  if (is_hub_id(name)) return tokenizer_in(fetch_from_hub(name, ModelPart::tokenizer));
  require(std::filesystem::exists(name, unreadable),
          "'{}' is not found; give a Hugging Face folder, an id such as owner/name, or a "
          "tokenizer.json",
          name);
  const Path folder = Path(name).parent_path() / ".";
  const bool has_config = Path(name).filename() == "tokenizer.json" &&
                          std::filesystem::exists(folder / "tokenizer_config.json");
  return has_config ? tokenizer_in(folder) : FoundTokenizer{TokenizerFiles::of_one_file(name)};
}

std::string hash_of(const TokenizerFiles& files) {
  Checksum checksum;
  for (const auto& [name, content] : files.deciding_files()) checksum.add(name).add(content);
  return checksum.hex();
}

void adopt(ModelSource& model, const std::string& name) {
  auto [files, source_type] = find_tokenizer(name);
  model.adopted_tokenizer = hash_of(files);
  require(!files.fingerprint().empty(),
          "{} has no tokenizer.json; transformers writes one with "
          "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)",
          name);
  const Json answer = PythonHelper("reading " + name)
                          .ask({{"do", "adopt"},
                                {"files", files.deciding_files()},
                                {"source_type", source_type},
                                {"model_type", model.config.model_type()}});
  require(is_integer_within(answer.at("size"), 1, kLargestVocabulary),
          "{} has {} tokens; it must have from 1 to {}", name, excerpt(answer.at("size")),
          kLargestVocabulary);
  Json ids = answer.at("ids");
  files.replace(answer.at("files"));
  files.leave_model(ids);
  model.tokenizer = std::move(files);
  // config.json's padding token has no trained embedding, so it must not be one that texts hold.
  if (Json& pad = ids["pad_token_id"]; pad == ids["eos_token_id"] || pad == ids["bos_token_id"])
    pad = nullptr;
  model.config.set_vocabulary(answer.at("size"), ids);
}

// The hub and Python word their errors for `model`.
void naming_the_setting(FunctionRef<void()> work) {
  try {
    work();
  } catch (const InputError& error) {
    constexpr std::string_view kOtherSetting = "model: ";
    std::string_view cause = error.what();
    if (cause.starts_with(kOtherSetting)) cause.remove_prefix(kOtherSetting.size());
    refuse("tokenizer: {}", cause);
  }
}

}  // namespace

void adopt_tokenizer(ModelSource& model, const std::string& name) {
  naming_the_setting([&] { adopt(model, name); });
}

std::string fingerprint_of_tokenizer(const std::string& name) {
  std::string hash;
  naming_the_setting([&] { hash = hash_of(find_tokenizer(name).files); });
  return hash;
}

}  // namespace turnout
