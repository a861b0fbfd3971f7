#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/random.h"
#include "kernels/vocabulary.h"
#include "train/inference.h"

namespace turnout {
namespace {

std::vector<Index> prompt_tokens(const GenerateOptions& options, const ModelSource& source) {
  if (options.prompt_ids.empty()) {
    require(source.tokenizer.kind() == TokenizerFiles::Kind::bytes,
            "prompt: {} does not read text as bytes; give the prompt as token ids, with prompt_ids",
            options.model.string());
    std::vector<Index> bytes;
    for (const char byte : options.prompt.empty() ? "\n" : options.prompt) {
      bytes.push_back(static_cast<unsigned char>(byte));
    }
    return bytes;
  }
  require(options.prompt.empty(), "prompt and prompt_ids are both set; keep one");
  for (const Index id : options.prompt_ids) {
    require(id >= 0 && id < source.config.vocabulary, "prompt_ids: {} is outside 0 to {}", id,
            source.config.vocabulary - 1);
  }
  return options.prompt_ids;
}

// `uniform` is in [0, 1).
Index sample(std::span<const float> logits, const GenerateOptions& options, double uniform) {
  if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) {
    throw std::runtime_error(options.model.string() + ": its logits are not finite");
  }
  std::vector<Index> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  const Index wanted = options.temperature == 0 ? 1 : options.top_k;
  const Index count = wanted == 0 ? std::ssize(order) : std::min(wanted, std::ssize(order));
  std::partial_sort(order.begin(), order.begin() + count, order.end(), [&](Index a, Index b) {
    return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
  });
  std::vector<double> totals{1};
  for (Index i = 1; i < count; ++i) {
    totals.push_back(totals.back() +
                     std::exp((logits[order[i]] - logits[order[0]]) / options.temperature));
  }
  return order[std::ranges::lower_bound(totals, uniform * totals.back()) - totals.begin()];
}

}  // namespace

std::vector<Index> generate(const GenerateOptions& options,
                            const std::function<void(Index)>& on_token) {
  require(options.tokens >= 0 && options.tokens <= Index{1} << 40, "tokens must be from 0 to 2^40");
  require(options.temperature >= 0 && std::isfinite(options.temperature),
          "temperature must be 0 or more");
  require(options.top_k >= 0, "top_k must be 0 or more");
  Communicator alone;
  Options common = parse_options(
      {{"precision", options.precision}, {"threads", std::to_string(options.threads)}});
  const ModelSource source = ModelSource::open_folder(trained_model_folder(options.model, alone));
  const ModelConfig& config = source.config;
  std::vector<Index> text = prompt_tokens(options, source);
  const Index prompt_length = std::ssize(text);
  require(prompt_length <= config.max_positions,
          "prompt: it has {} tokens, but the model's max_position_embeddings is {}; shorten it",
          prompt_length, config.max_positions);
  const Index window = std::min(config.max_positions, prompt_length + options.tokens);
  common.seq_len = window;
  common.microbatch = 1;
  const auto engine = load_engine(source, common, Purpose::generate, alone);
  // A model may have rows past its 256 bytes; they stand for no text.
  const Index choices =
      options.prompt_ids.empty() ? std::min<Index>(256, config.vocabulary) : config.vocabulary;

  const Schedule schedule = engine->schedule(Purpose::generate, 1);
  Index& cached = engine->cache().length;
  for (Index made = 0, unread = prompt_length; made < options.tokens; ++made, unread = 1) {
    if (cached + unread > window) {  // Full: go on from the latest half.
      cached = 0;
      unread = ceil_div(window, 2);
    }
    TokenBatch batch;
    batch.add_document(std::span(text).last(unread), kNoTarget, cached);
    engine->execute(schedule, {&batch, 1}, Purpose::generate, {}, [&](const PassState& state) {
      const float* logits = state.last_logits.data<float>();
      text.push_back(sample({logits, logits + choices}, options,
                            RandomStream(options.seed, 0, "sample").uniform(made)));
    });
    cached += unread;
    if (on_token) on_token(text.back());
    if (std::ranges::count(config.end_tokens, text.back()) > 0) break;
  }
  return {text.begin() + prompt_length, text.end()};
}

}  // namespace turnout
