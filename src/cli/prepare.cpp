#include "cli/prepare.h"

#include <algorithm>

#include "core/error.h"
#include "core/plural.h"
#include "io/atomic.h"
#include "io/text.h"
#include "run/inputs.h"
#include "run/origin.h"

namespace turnout {
namespace {

constexpr Index kMostShown = 2048;

std::string sample_text(const TokenFile& file, Index document, Tokenizer& tokenizer, bool colours) {
  const Index start = file.document_start(document), length = file.document_end(document) - start;
  file.require_sound_index(length >= 0);
  std::vector<Index> tokens(std::min(length, kMostShown));
  file.read(start, tokens);
  if (!tokens.empty() && tokens[0] >= 0) tokens[0] = ~tokens[0];  // Nothing predicts the first.
  const std::string which =
      file.kind() == TokenKind::pairs
          ? fmt::format("pair {}, {}", document / 2 + 1, document % 2 == 0 ? "chosen" : "rejected")
          : fmt::format("sample {}", document + 1);
  std::string text = fmt::format(
      "--- {}, {}: {}{} ---\n", printable(file.name.string()), which, plural(length, "token"),
      length > kMostShown ? fmt::format(", of which the first {}", kMostShown) : "");
  // Each run is decoded with all before it, because a token's text can depend on its neighbour.
  std::vector<Index> ids;
  for (std::size_t shown = 0; ids.size() < tokens.size();) {
    const bool is_trained = tokens[ids.size()] >= 0;
    while (ids.size() < tokens.size() && (tokens[ids.size()] >= 0) == is_trained)
      ids.push_back(is_trained ? tokens[ids.size()] : ~tokens[ids.size()]);
    const std::string all = printable(tokenizer.decode(ids));
    const std::string run = all.substr(std::min(std::exchange(shown, all.size()), all.size()));
    text += !is_trained ? run : colours ? "\033[32m⟦" + run + "⟧\033[0m" : "⟦" + run + "⟧";
  }
  return text;
}

void copy_prepared(const std::vector<const TokenFile*>& files, const Path& folder, const Log& log) {
  namespace fs = std::filesystem;
  std::map<Path, const TokenFile*> copies;
  for (const TokenFile* file : files) {
    require(file->name != file->path(),
            "--to: {} needs no preparing; leave it out, and train on it as it is",
            file->name.string());
    const Path own = folder / file->name.filename();
    // The shards of a saved data set's splits have equal names, so they keep their folder's.
    const Path name = fs::exists(file->name.parent_path() / "dataset_info.json")
                          ? folder / file->name.parent_path().filename() / own.filename()
                          : own;
    const auto [copy, is_new] = copies.emplace(Path(name) += kPreparedExtension, file);
    require(is_new, "--to: {} and {} have the same name; prepare them into two folders",
            copy->second->name.string(), file->name.string());
  }
  for (const auto& [target, file] : copies) {
    fs::create_directories(target.parent_path());
    replace_file_by_copy(fs::absolute(target), file->path());
    log.info("wrote {}", target.string());
  }
}

}  // namespace

void prepare_data(const Settings& settings, const PrepareRequest& request, const Log& log) {
  const GivenSettings given = parse_settings(settings);
  require(!given.data.training.empty(),
          "data is not set; name what to prepare, as in --data chats.jsonl");
  ModelSource source = open_start(given, ModelPart::tokenizer);
  const Inputs inputs =
      read_inputs(given, source, {.began_trained = source.is_trained}, DataUse::split, log);
  const Dataset& data = *inputs.data;

  std::vector<const Corpus*> corpora;
  for (const Corpus& corpus : data.sources()) corpora.push_back(&corpus);
  if (data.validation_corpus()) corpora.push_back(&*data.validation_corpus());

  std::vector<const TokenFile*> files;
  for (const Corpus* corpus : corpora) {
    for (const TokenFile& file : corpus->files()) files.push_back(&file);
    log.info("{}: {}, in {} of up to {}", corpus->name(), corpus->summary(),
             plural(corpus->sequences(), "sequence"), data.packing().longest_sequence());
  }
  if (!request.folder.empty()) copy_prepared(files, request.folder, log);
  if (request.samples > 0) log.info("What is trained stands between ⟦ and ⟧.");
  const Index each = inputs.settings.loss.dpo_beta ? 2 : 1;
  for (Index left = each * request.samples; const TokenFile* file : files) {
    for (Index document = 0; document < file->documents() && left > 0; ++document, --left) {
      request.show(sample_text(*file, document, inputs.preparation->tokenizer(), request.colours));
    }
  }
}

}  // namespace turnout
