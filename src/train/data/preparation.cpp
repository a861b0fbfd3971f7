#include "train/data/preparation.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/error.h"
#include "io/atomic.h"
#include "io/find_files.h"
#include "io/text.h"

namespace turnout {
namespace {

namespace fs = std::filesystem;

// Raise it when the same files would get other tokens, so that the cache is not used.
constexpr Index kPreparationVersion = 3;

Path cache_folder() {
  for (const auto& [variable, below] : {std::pair("TURNOUT_CACHE", ""),
                                        {"XDG_CACHE_HOME", "turnout"},
                                        {"HOME", ".cache/turnout"}}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != 0) return Path(value) / below;
  }
  refuse("there is nowhere to keep tokenised data; set TURNOUT_CACHE to a folder");
}

// Reading all of a huge file at each start would cost too much, so there its time stands in.
std::string content_key(const Path& path) {
  constexpr Index kWholeUpTo = Index{1} << 30;
  const InputFile file(path);
  if (file.size() <= kWholeUpTo) return Checksum().add_file(path).hex();
  return Checksum().add(file.size()).add(file.modified_at()).add(file.read_up_to(0, 1 << 24)).hex();
}

// Returns the date that the template sees.
const std::string& apply_chat_settings(ModelSource& source, Options& options) {
  if (!options.chat_template.empty()) source.tokenizer.set_chat_template(options.chat_template);
  if (options.chat_date.empty() && source.tokenizer.template_reads_date())
    options.chat_date = today();
  return options.chat_date;
}

}  // namespace

bool needs_parsing(const Path& path) {
  constexpr std::array kExtensions{".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".gz"};
  return std::ranges::count(kExtensions, lowercase(path.extension().string())) > 0;
}

Preparation::Preparation(ModelSource& source, Options& options, Notify notify)
    : source_(source),
      columns_(options.columns),
      notify_(std::move(notify)),
      tokenizer_(source, apply_chat_settings(source, options)) {}

std::vector<TokenFile> Preparation::open(const std::vector<std::string>& patterns,
                                         std::string_view setting) {
  std::vector<TokenFile> files;
  for (const std::string& pattern : patterns) {
    const auto paths = find_files({pattern}, setting);
    const auto text = std::ranges::find_if_not(paths, needs_parsing);
    if (text != paths.end() && std::ranges::any_of(paths, needs_parsing)) {
      notify_(
          fmt::format("warning: {}: beside records, {} has files such as {}, which are read too; "
                      "to leave them out, give a glob such as '*.jsonl'",
                      setting, pattern, text->string()));
    }
    for (const Path& path : paths) review(files.emplace_back(open(path)));
  }
  return files;
}

TokenFile Preparation::open(const Path& path) {
  const Index vocabulary = source_.config.vocabulary;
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
  require(source_.config.vocabulary >= 256,
          "{}: text is read as bytes, which needs a vocab_size of 256 or more, not {}",
          path.string(), source_.config.vocabulary);
  if (source_.tokenizer.kind() == TokenizerFiles::Kind::none)
    source_.tokenizer.add_byte_tokenizer();
}

// Of the ranks and runs that share a cache, the first prepares a file and the others wait for it.
Path Preparation::prepared(const Path& path) {
  if (tokenizer_key_.empty()) tokenizer_key_ = tokenizer_.fingerprint();
  const std::string name = lowercase(path.filename().string());
  const Path unpacked = name.ends_with(".gz") ? Path(name).stem() : Path(name);
  Checksum key;
  key.add(kPreparationVersion)
      .add(tokenizer_key_)
      .add(fmt::format("{}", columns_))
      .add(unpacked.extension().string());
  const Path folder = cache_folder();
  Path target = folder / (key.add(content_key(path)).hex() + std::string(kPreparedExtension));
  std::error_code unreadable;
  if (fs::exists(target, unreadable)) return target;

  const Path lock_path = Path(target).replace_extension(".lock");
  std::optional<OutputFile> lock;
  try {
    fs::create_directories(folder);
    lock.emplace(lock_path, OutputFile::Mode::append);
  } catch (const std::system_error& error) {
    refuse(
        "cannot keep tokenised data in {} ({}); set TURNOUT_CACHE to a folder that you can write "
        "to",
        folder.string(), error.code().message());
  }
  wait_for_lock(lock->descriptor());
  // Without locks, or from another host, a partial file may be one that is still being written.
  if (try_lock(lock->descriptor()) == Lock::taken)
    recover_from_crash(folder, fmt::format("{}-{}-*", target.filename().string(), host_name()));
  if (!fs::exists(target)) tokenizer_.prepare(path, target, columns_, notify_);
  fs::remove(lock_path, unreadable);
  return target;
}

void Preparation::review(const TokenFile& file) {
  const std::string name = file.name.string();
  if (file.is_windows_text() && said_.insert("windows").second) {
    notify_(
        fmt::format("warning: {} has a byte-order mark or CRLF line ends, and this model reads "
                    "bytes, so it learns those too",
                    name));
  }
  if (file.note().empty()) return;
  const Json note = parse_json_object(file.note(), file.path(), kConfigLimits);
  const std::string& own = source_.tokenizer.fingerprint();
  require(own.empty() || note.value("vocabulary", Json()) == own,
          "{}: it was prepared with another model's tokenizer; prepare it again for this one",
          name);
  if (file.kind() == TokenKind::chats && note.contains("template") &&
      note["template"] != tokenizer_.template_fingerprint()) {
    notify_(fmt::format(
        "warning: {}: it was prepared with another chat template or tokenizer_config.json; "
        "prepare it again, unless they write chats alike",
        name));
  }
  if (const Json end = note.value("end_of_turn", Json());
      is_whole_within(end, 0, source_.config.vocabulary - 1)) {
    source_.tokenizer.add_end_token(end, Json::parse(source_.config.source));
  }
  for (const Json& warning : note.value("warnings", Json::array())) {
    if (warning.is_string())
      notify_(fmt::format("warning: {}: {}", name, warning.get<std::string>()));
  }
  const Json unused = note.value("unused", Json());
  if (unused.is_string() && said_.insert(unused).second)
    notify_(fmt::format("{}: not used: {}", name, unused.get<std::string>()));
}

}  // namespace turnout
