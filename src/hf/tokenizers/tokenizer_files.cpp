#include "hf/tokenizers/tokenizer_files.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "hf/config/config_reader.h"
#include "hf/tokenizers/byte_tokenizer.h"
#include "io/checksum.h"
#include "io/plain_text.h"
#include "model/limits.h"

namespace turnout {
namespace {

constexpr const char* kTokenizer = "tokenizer.json";
constexpr const char* kTokenizerConfig = "tokenizer_config.json";
constexpr const char* kChatTemplate = "chat_template.jinja";
constexpr const char* kTemplateConfig = "chat_template.json";
constexpr const char* kDefaultTemplate = "default";
constexpr const char* kGenerationConfig = "generation_config.json";
constexpr const char* kTiktoken = "tiktoken.model";
constexpr const char* kEndKey = "eos_token_id";
constexpr std::array kVocabularyFiles{kTokenizer, "tokenizer.model", "vocab.json", kTiktoken};
constexpr std::array kDecidingFiles{kTokenizerConfig, "special_tokens_map.json", kChatTemplate,
                                    kTemplateConfig, "added_tokens.json"};
constexpr std::array kOtherFiles{"merges.txt", kGenerationConfig, "preprocessor_config.json",
                                 "video_preprocessor_config.json", "processor_config.json"};

bool is_model_code(const std::string& name) {
  return name.ends_with(".py") &&
         (name.starts_with("configuration_") || name.starts_with("modeling_") ||
          name.starts_with("tokenization_") || name.ends_with("_processor.py") ||
          name.ends_with("_processing.py"));
}

// The files of the same folder that Python code imports, as in "from .media_utils import x".
std::vector<std::string> imported_files(std::string_view code) {
  constexpr std::string_view kImport = "from .";
  std::vector<std::string> names;
  for (std::size_t at = code.find(kImport); at != std::string_view::npos; at = code.find(kImport)) {
    code.remove_prefix(at + kImport.size());
    const std::string name = std::string(code.substr(0, code.find_first_of(" \n"))) + ".py";
    if (is_file_name(name)) names.push_back(name);
  }
  return names;
}

std::vector<Index> end_tokens_in(Json config) {
  return ConfigReader(config, Json::object(), kGenerationConfig).counts(kEndKey, Index{1} << 31);
}

}  // namespace

TokenizerFiles::TokenizerFiles(const Path& folder) {
  Index bytes = 0;
  const auto take = [&](const std::string& name) {
    if (!std::filesystem::exists(folder / name)) return false;
    bytes += InputFile(folder / name).size();
    require(bytes <= kListingLimits.bytes,
            "{}: with it, the tokenizer's files have {} bytes, above the limit of {}",
            (folder / name).string(), bytes, kListingLimits.bytes);
    contents_[name] = read_file(folder / name, kListingLimits.bytes);
    return true;
  };
  for (const char* name : kOtherFiles) take(name);
  for (const char* name : kDecidingFiles) take(name);
  for (const char* name : kVocabularyFiles) {
    if (take(name)) kind_ = Kind::other;
  }
  std::vector<std::string> code;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (is_model_code(entry.path().filename())) code.push_back(entry.path().filename());
  }
  // Other scripts in the folder are the user's, and a result may be published.
  while (!code.empty()) {
    const std::string name = code.back();
    code.pop_back();
    if (!contents_.contains(name) && take(name))
      std::ranges::move(imported_files(contents_[name]), std::back_inserter(code));
  }
  std::error_code absent;
  for (const auto& entry :
       std::filesystem::directory_iterator(folder / kNamedTemplatesFolder, absent)) {
    if (entry.path().extension() == ".jinja") take(kNamedTemplatesFolder / entry.path().filename());
  }
  identify(folder);
}

TokenizerFiles TokenizerFiles::of_one_file(const Path& file) {
  TokenizerFiles files;
  const std::string& text = files.contents_[kTokenizer] = read_file(file, kListingLimits.bytes);
  require(file.extension() == ".json" && parse_json_object(text, file).contains("model"),
          "{} is not a tokenizer.json; give that file, or the folder that holds it", file.string());
  files.kind_ = Kind::other;
  files.identify(file.parent_path());
  return files;
}

void TokenizerFiles::identify(const Path& folder) {
  if (!contents_.contains(kTokenizer)) {
    if (contents_.contains(kTiktoken)) fingerprint_ = Checksum().add(contents_[kTiktoken]).hex();
    return;
  }
  const Json tokenizer = parse_json_object(contents_[kTokenizer], folder / kTokenizer);
  if (encodes_bytes(tokenizer)) kind_ = Kind::bytes;
  const Json::json_pointer vocabulary("/model/vocab");
  fingerprint_ =
      Checksum().add(tokenizer.contains(vocabulary) ? tokenizer[vocabulary].dump() : "").hex();
  added_tokens_.clear();
  for (const Json& token : tokenizer.value("added_tokens", Json())) {
    if (token.contains("id") && is_integer_within(token["id"], 0, kLargestVocabulary))
      added_tokens_.push_back(token["id"]);
  }
}

// As in transformers, templates in files of their own take the place of all in a config.
std::map<std::string, std::string> TokenizerFiles::templates() const {
  std::map<std::string, std::string> found;
  for (const auto& [name, content] : contents_) {
    if (name.ends_with(".jinja"))
      found[name == kChatTemplate ? kDefaultTemplate : Path(name).stem().string()] = content;
  }
  for (const char* file : {kTemplateConfig, kTokenizerConfig}) {
    if (!found.empty()) break;
    const Json listed = object_in(file).value("chat_template", Json());
    if (listed.is_string()) found[kDefaultTemplate] = listed;
    for (const Json& each : listed) {
      if (!each.is_object()) continue;
      const Json name = each.value("name", Json()), text = each.value("template", Json());
      if (name.is_string() && text.is_string() && is_file_name(name.get<std::string>()))
        found[name] = text;
    }
  }
  return found;
}

void TokenizerFiles::set_templates(const std::map<std::string, std::string>& templates) {
  if (templates == this->templates()) return;
  std::erase_if(contents_, [](const auto& file) {
    return file.first.ends_with(".jinja") || file.first == kTemplateConfig;
  });
  for (const auto& [name, text] : templates) {
    contents_[name == kDefaultTemplate ? kChatTemplate
                                       : fmt::format("{}/{}.jinja", kNamedTemplatesFolder, name)] =
        text;
  }
}

std::string TokenizerFiles::templates_fingerprint() const {
  Checksum checksum;
  for (const auto& [name, text] : templates()) checksum.add(name).add(text);
  return checksum.hex();
}

void TokenizerFiles::remove_vocabulary() {
  const auto kept = templates();
  std::erase_if(contents_, [](const auto& file) {
    return file.first != kGenerationConfig && !file.first.ends_with(".py") &&
           !file.first.ends_with("processor_config.json");
  });
  set_templates(kept);
}

void TokenizerFiles::leave_model(const Json& token_ids) {
  std::erase_if(contents_, [](const auto& file) {
    const std::string& name = file.first;
    return name.ends_with("processor_config.json") ||
           (is_model_code(name) && !name.starts_with("tokenization_"));
  });
  contents_[kGenerationConfig] = format_json(token_ids);
}

void TokenizerFiles::update(const TokenizerFiles& other) {
  const auto theirs = other.templates(), wanted = theirs.empty() ? templates() : theirs;
  // Without its config, a vocabulary would lose its special tokens, so the base's is kept for it.
  if (other.kind_ != Kind::none && other.contents_.contains(kTokenizerConfig)) {
    remove_vocabulary();
    set_templates({});
  }
  for (const auto& [name, content] : other.contents_) contents_[name] = content;
  set_templates(wanted);
  if (other.kind_ == Kind::none) return;
  kind_ = other.kind_;
  fingerprint_ = other.fingerprint_;
  added_tokens_ = other.added_tokens_;
}

void TokenizerFiles::replace(const Json& files) {
  for (const auto& [name, content] : files.items()) {
    contents_[name] = content;
  }
}

void TokenizerFiles::set_chat_template(const Path& file) {
  std::string text = read_file(file, kConfigLimits.bytes);
  require_plain_text(text, file);
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  require(text.find("messages") != std::string::npos && file.extension() != ".json",
          "chat_template: {} is not a Jinja template over `messages`; give a chat_template.jinja",
          file.string());
  set_templates({{kDefaultTemplate, text}});
}

std::map<std::string, std::string> TokenizerFiles::deciding_files() const {
  std::map<std::string, std::string> files = contents_;
  // Kimi's pattern for splitting text is only in its code, which the helper reads and never runs.
  const bool is_tiktoken = !files.contains(kTokenizer);
  std::erase_if(files, [&](const auto& file) {
    if (is_tiktoken && (file.first == kTiktoken || file.first.starts_with("tokenization_")))
      return false;
    return file.first != kTokenizer && !file.first.starts_with(kNamedTemplatesFolder) &&
           std::ranges::count(kDecidingFiles, file.first) == 0;
  });
  return files;
}

bool TokenizerFiles::template_reads_date() const {
  return std::ranges::any_of(templates(), [](const auto& each) {
    return each.second.find("strftime_now") != std::string::npos;
  });
}

Json TokenizerFiles::object_in(const char* name) const {
  return contents_.contains(name) ? parse_json_object(contents_.at(name), name) : Json::object();
}

Json TokenizerFiles::generation_config() const { return object_in(kGenerationConfig); }

std::vector<Index> TokenizerFiles::end_tokens() const {
  return end_tokens_in(object_in(kGenerationConfig));
}

// Without the file transformers takes these tokens from config.json, so a new one starts with them.
void TokenizerFiles::add_end_token(Index token, const Json& model_config) {
  const bool has_file = contents_.contains(kGenerationConfig);
  Json config = object_in(kGenerationConfig);
  for (const char* key : {"bos_token_id", kEndKey, "pad_token_id"}) {
    if (!has_file && !model_config.value(key, Json()).is_null()) config[key] = model_config[key];
  }
  std::vector<Index> ends = end_tokens_in(config);
  if (std::ranges::count(ends, token) > 0) return;
  ends.push_back(token);
  config[kEndKey] = ends;
  contents_[kGenerationConfig] = format_json(config);
}

void TokenizerFiles::add_byte_tokenizer() {
  contents_[kTokenizer] = format_json(byte_tokenizer());
  contents_[kTokenizerConfig] = format_json({{"tokenizer_class", "PreTrainedTokenizerFast"},
                                             {"model_input_names", {"input_ids", "attention_mask"}},
                                             {"clean_up_tokenization_spaces", false}});
  identify({});
}

void TokenizerFiles::write(const Path& folder) const {
  for (const auto& [name, content] : contents_) {
    std::filesystem::create_directories((folder / name).parent_path());
    Json config = name == kTokenizerConfig || name == kGenerationConfig
                      ? Json::parse(content, nullptr, false)
                      : Json();
    const bool is_changed = config.is_object() && remove_local_paths(config);
    write_file(folder / name, is_changed ? format_json(config) : content);
  }
}

}  // namespace turnout
