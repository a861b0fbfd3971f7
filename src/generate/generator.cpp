#include "generate/generator.h"

#include <algorithm>

#include "core/error.h"
#include "io/checksum.h"
#include "run/scored_run.h"
#include "run/trained_model.h"
#include "settings/resolve.h"

namespace turnout {
namespace {

Communicator& one_process() {
  thread_local Communicator alone;
  return alone;
}

}  // namespace

// Braces evaluate in order, so a bad option is refused before a model is looked for or downloaded.
Generator::Generator(const GenerateOptions& options)
    : Generator{options, settings_of(options), trained_model_folder(options.model, one_process())} {
}

Generator::Generator(const GenerateOptions& options, GivenSettings settings, const Path& folder)
    : Generator(open_trained(folder), std::move(settings), folder,
                Log::of_lines(options.on_message)) {
  config_ = resolve_decoding(options, source_.tokenizer.generation_config());
}

Generator::Generator(ModelSource source, GivenSettings settings, const Path& folder, Log log)
    : log_(std::move(log)),
      name_(folder.string()),
      source_(std::move(source)),
      settings_(with_settings_of_run(folder, std::move(settings))),
      tokenizer_(source_.tokenizer, source_.config.model_type(), "") {}

Tokenizer& Generator::tokenizer() {
  require(source_.tokenizer.kind() != TokenizerFiles::Kind::none,
          "prompt: {} has no tokenizer; give the prompt as token ids, with prompt_ids", name_);
  return tokenizer_;
}

Request Generator::request_for(EncodedPrompt prompt, bool is_text, Index tokens) {
  const Index length = std::ssize(prompt.ids), positions = spec().max_positions;
  require(length > 0, "{}: it has no tokens; give more", prompt.place);
  require(length <= positions,
          "{}: it has {} tokens, but the model's max_position_embeddings is {}; shorten it",
          prompt.place, length, positions);
  Checksum hash;
  for (const Index id : prompt.ids) {
    require(id >= 0 && id < spec().vocabulary, "{}: {} is outside 0 to {}", prompt.place, id,
            spec().vocabulary - 1);
    hash.add(id);
  }
  std::vector<Index> ends = source_.config.end_tokens;
  std::ranges::copy(source_.tokenizer.end_tokens(), std::back_inserter(ends));
  if (is_text && (prompt.is_chat || !reads_bytes())) {
    const auto [known, is_new] = text_ends_.try_emplace(prompt.is_chat);
    if (is_new) known->second = tokenizer_.end_tokens(prompt.is_chat);
    std::ranges::copy(known->second, std::back_inserter(ends));
  }
  // Any other model would lose the start of its prompt, and with it what it was asked.
  const bool slides = reads_bytes() && !prompt.is_chat;
  // A model may have rows past its 256 bytes; they stand for no text.
  const Index choices =
      is_text && reads_bytes() ? std::min<Index>(256, spec().vocabulary) : spec().vocabulary;
  // Each prompt has random numbers of its own, and so has each repeat of it.
  const std::string key = hash.hex();
  return {.prompt = std::move(prompt.ids),
          .limit = slides ? tokens : std::min(tokens, positions - length + 1),
          .choices = choices,
          .ends = std::move(ends),
          .random = CounterRng(config_.seed, repeats_[key]++, key),
          .slides = slides};
}

Batcher& Generator::load(Index positions, Index sequences) {
  settings_.seq_len = settings_.max_len = std::min(positions, spec().max_positions);
  settings_.batch = std::min(settings_.batch.value_or(GenerateOptions().batch), sequences);
  settings_.microbatch = 1;
  const ResolvedSettings resolved = resolve(settings_, source_, {.purpose = Purpose::generate});
  source_.set_config(resolved.model);
  engine_ = load_engine(source_, resolved.planner, one_process(), log_);
  return batcher_.emplace(*engine_, config_.sampling, name_);
}

Batcher& Generator::load(std::span<const Request> requests) {
  Index positions = 1;
  for (const Request& request : requests)
    positions = std::max(positions, std::ssize(request.prompt) + request.limit);
  return load(positions, std::max<Index>(std::ssize(requests), 1));
}

}  // namespace turnout
