#include "data/preparation.h"

#include <fmt/ranges.h>

#include "core/error.h"
#include "core/progress.h"
#include "data/splits.h"
#include "io/text.h"

namespace turnout {
namespace {

// Raise it when the same files would get other tokens, so that the cache is not used.
constexpr Index kPreparationVersion = 5;

}  // namespace

Preparation::Preparation(ModelSource& source, const DataConfig& config, Log log)
    : source_(source),
      config_(config),
      log_(std::move(log)),
      tokenizer_(source.tokenizer, source.config.model_type(), config.chat_date, config.rules) {}

std::vector<TokenFile> Preparation::open(const std::vector<Path>& paths) {
  std::vector<TokenFile> files;
  ProgressBar bar("reading data files", std::ssize(paths));
  for (const Path& path : paths) {
    review(files.emplace_back(open(path)));
    bar.advance();
  }
  return files;
}

TokenFile Preparation::open(const Path& path) {
  const Index vocabulary = source_.config.spec.vocabulary;
  if (TokenLayout::read(DataFile(path))) return {path, vocabulary};
  use_bytes_unless_tokenized(path);
  if (source_.tokenizer.kind() == TokenizerFiles::Kind::bytes && !needs_parsing(path))
    return {path, vocabulary};
  const Path cached = prepared(path);
  try {
    TokenFile file(cached, vocabulary);
    file.name = path;
    return file;
  } catch (const InputError& error) {
    refuse("{}, once tokenised: {}", path.string(), error.what());
  }
}

void Preparation::use_bytes_unless_tokenized(const Path& path) {
  if (source_.tokenizer.kind() == TokenizerFiles::Kind::other) return;
  require(source_.config.spec.vocabulary >= 256,
          "{}: text is read as bytes, which needs a vocab_size of 256 or more, not {}",
          path.string(), source_.config.spec.vocabulary);
  if (source_.tokenizer.kind() == TokenizerFiles::Kind::none)
    source_.tokenizer.add_byte_tokenizer();
}

// Of the ranks and runs that share a cache, the first prepares a file and the others wait for it.
Path Preparation::prepared(const Path& path) {
  if (tokenizer_key_.empty()) tokenizer_key_ = tokenizer_.fingerprint();
  const std::string name = lowercase(path.filename().string());
  const Path unpacked =
      name.ends_with(".gz") || name.ends_with(".zst") ? Path(name).stem() : Path(name);
  Checksum key;
  key.add(kPreparationVersion)
      .add(tokenizer_key_)
      .add(fmt::format("{}", config_.paths.columns))
      .add(unpacked.extension().string());
  const Index modified_at = InputFile(path).modified_at();
  const std::string content = content_hash(path);
  return cache_->get(key.add(content).hex(), config_.deadline, [&](const Path& target) {
    tokenizer_.prepare(path, target, config_.paths.columns, log_);
    require(InputFile(path).modified_at() == modified_at && content_hash(path) == content,
            "{}: it changed while it was being tokenised; run the command again once it is whole",
            path.string());
  });
}

void Preparation::review(const TokenFile& file) {
  const std::string name = file.name.string();
  if (file.is_windows_text() && said_.insert("windows").second) {
    log_.warning(
        "{} has a byte-order mark or CRLF line ends, and this model reads "
        "bytes, so it learns those too",
        name);
  }
  if (file.note().empty()) return;
  const Json note = parse_json_object(file.note(), file.path(), kConfigLimits);
  const std::string& own = source_.tokenizer.fingerprint();
  require(own.empty() || note.value("vocabulary", Json()) == own,
          "{}: it was prepared with another model's tokenizer; prepare it again for this one",
          name);
  require(!holds_chats(file.kind()) || config_.is_resumed || own.empty() ||
              tokenizer_.has_templates_of(note),
          "{}: it was prepared with another chat template; give that one as chat_template, or "
          "prepare it again",
          name);
  for (const char* key : {"end_of_turn", "end_of_call"}) {
    const Json end = note.value(key, Json());
    if (is_integer_within(end, 0, source_.config.spec.vocabulary - 1))
      source_.tokenizer.add_end_token(end, source_.config.generation_keys());
  }
  for (const Json& warning : note.value("warnings", Json::array())) {
    if (warning.is_string()) log_.warning("{}: {}", name, warning.get<std::string>());
  }
  for (const auto& [key, label] :
       {std::pair("unused", "not used"), {"appended", "added to prompts"}}) {
    const Json fields = note.value(key, Json());
    if (fields.is_string() && said_.insert(key + fields.get<std::string>()).second)
      log_.info("{}: {}: {}", name, label, fields.get<std::string>());
  }
}

}  // namespace turnout
