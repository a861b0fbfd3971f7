#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/random.h"
#include "hf/tokenizers/tokenizer.h"
#include "ops/vocabulary.h"
#include "run/scored_run.h"
#include "run/trained_model.h"
#include "settings/resolve.h"

namespace turnout {
namespace {

// Turns the prompt into tokens, and tokens into text.
class Transcript {
 public:
  Transcript(const GenerateOptions& options, const ModelSource& source)
      : options_(options),
        tokenizer_(source.tokenizer, source.config.model_type(), ""),
        reads_bytes_(source.tokenizer.kind() == TokenizerFiles::Kind::bytes),
        ends_(source.config.end_tokens) {
    std::ranges::copy(source.tokenizer.end_tokens(), std::back_inserter(ends_));
    require(options.chat || !options.thinking.has_value(),
            "thinking is a switch of the chat template; set chat too");
    if (options.prompt_ids.empty()) {
      require(source.tokenizer.kind() != TokenizerFiles::Kind::none,
              "prompt: {} has no tokenizer; give the prompt as token ids, with prompt_ids",
              options.model.string());
      encode(options.prompt.empty() ? "\n" : options.prompt);
    } else {
      require(options.prompt.empty() && !options.chat, "{} and prompt_ids are both set; keep one",
              options.chat ? "chat" : "prompt");
      tokens = options.prompt_ids;
    }
    for (const Index id : tokens) {
      require(id >= 0 && id < source.config.spec.vocabulary, "prompt_ids: {} is outside 0 to {}",
              id, source.config.spec.vocabulary - 1);
    }
    require(!tokens.empty(), "prompt: it has no tokens; give more");
    shown_ = std::ssize(tokens);
  }

  bool is_bytes() const { return reads_bytes_ && options_.prompt_ids.empty(); }

  // Returns whether the token ends the text.
  bool add(Index token, bool is_last) {
    tokens.push_back(token);
    const bool ends = std::ranges::count(ends_, token) > 0;
    if (!options_.on_text || !options_.prompt_ids.empty()) return ends;
    if (reads_bytes_) {
      options_.on_text(std::string(1, static_cast<char>(token)));
    } else {
      show_text_up_to(std::ssize(tokens) - (ends ? 1 : 0), is_last || ends);
    }
    return ends;
  }

  std::vector<Index> tokens;

 private:
  void encode(const std::string& prompt) {
    if (reads_bytes_ && !options_.chat) {
      for (const char byte : prompt) tokens.push_back(static_cast<unsigned char>(byte));
      return;
    }
    tokens = tokenizer_.encode(prompt, options_.chat, options_.thinking);
    std::ranges::copy(tokenizer_.end_tokens(options_.chat), std::back_inserter(ends_));
  }

  // A token's text can depend on the one before, and a character can take several tokens.
  void show_text_up_to(Index end, bool is_last) {
    constexpr Index kContext = 4;
    const auto recent = std::span(tokens).first(end).subspan(std::max<Index>(shown_ - kContext, 0));
    const Index fresh = end - shown_;
    if (fresh == 0) return;
    const std::string before = tokenizer_.decode(recent.first(recent.size() - fresh)),
                      after = tokenizer_.decode(recent);
    if (after.ends_with("\xef\xbf\xbd") && fresh < kContext && !is_last) return;
    options_.on_text(
        std::string_view(after).substr(std::ranges::mismatch(before, after).in2 - after.begin()));
    shown_ = end;
  }

  const GenerateOptions& options_;
  Tokenizer tokenizer_;
  bool reads_bytes_;
  std::vector<Index> ends_;
  Index shown_ = 0;
};

// Top-k sampling: draws from softmax(logits / temperature) over the k likeliest tokens, by
// inverting their cumulative weights at `uniform`, which is in [0, 1).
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

std::vector<Index> generate(const GenerateOptions& given,
                            const std::function<void(Index)>& on_token) {
  GenerateOptions options = given;
  require(options.tokens >= 0 && options.tokens <= Index{1} << 40, "tokens must be from 0 to 2^40");
  require(!(options.temperature < 0) && !std::isinf(options.temperature),
          "temperature must be 0 or more");
  require(options.top_k >= 0, "top_k must be 0 or more");
  Communicator alone;
  require(options.threads >= 0 && options.threads <= kMostThreads,
          "threads is '{}'; it must be a whole number from 0 to {}", options.threads, kMostThreads);
  Settings named{{"precision", options.precision},
                 {"device", options.device},
                 {"experts_device", options.experts_device}};
  if (!options.quantize.empty()) named.emplace("quantize", options.quantize);
  GivenSettings settings = parse_settings(named);
  settings.hardware.threads = options.threads;
  const Log log = Log::of_lines(options.on_message);
  const Path folder = trained_model_folder(options.model, alone);
  ModelSource source = open_trained(folder);
  settings = with_settings_of_run(folder, settings);
  const ModelSpec& spec = source.config.spec;
  if (std::isnan(options.temperature)) options.temperature = source.tokenizer.is_greedy() ? 0 : 0.8;
  Transcript transcript(options, source);
  const std::vector<Index>& text = transcript.tokens;
  const Index prompt_length = std::ssize(text);
  require(prompt_length <= spec.max_positions,
          "prompt: it has {} tokens, but the model's max_position_embeddings is {}; shorten it",
          prompt_length, spec.max_positions);
  const Index window = std::min(spec.max_positions, prompt_length + options.tokens);
  settings.seq_len = window;
  settings.microbatch = 1;
  const ResolvedSettings resolved = resolve(settings, source, {.purpose = Purpose::generate});
  source.set_config(resolved.model);
  const auto engine = load_engine(source, resolved.planner, alone, log);
  // A model may have rows past its 256 bytes; they stand for no text.
  const Index choices =
      transcript.is_bytes() ? std::min<Index>(256, spec.vocabulary) : spec.vocabulary;

  // Any other model would lose the start of its prompt, and with it what it was asked.
  const bool slides = source.tokenizer.kind() == TokenizerFiles::Kind::bytes && !options.chat;
  const Index wanted =
      slides ? options.tokens : std::min(options.tokens, window - prompt_length + 1);
  const Schedule schedule = engine->schedule(Purpose::generate, 1);
  Index& cached = engine->cache().length;
  for (Index made = 0, unread = prompt_length; made < wanted; ++made, unread = 1) {
    if (cached + unread > window) {  // The KV cache is full, so refill it from the latest half.
      cached = 0;
      unread = ceil_div(window, 2);
    }
    TokenBatch batch;
    batch.add_document(std::span(text).last(unread), kNoTarget, cached);
    Index token = 0;
    engine->execute(schedule, {&batch, 1}, Purpose::generate, {}, [&](const PassOutputs& outputs) {
      engine->readback().fetch(outputs.last_logits, [&](const Tensor& logits) {
        token = sample({logits.data<float>(), static_cast<std::size_t>(choices)}, options,
                       CounterRng(options.seed, 0, "sample").uniform(made));
      });
    });
    engine->readback().finish();
    cached += unread;
    if (on_token) on_token(token);
    if (transcript.add(token, made + 1 == wanted))
      return {text.begin() + prompt_length, text.end()};
  }
  if (wanted < options.tokens)
    log.info("stopped at the model's max_position_embeddings, {}", spec.max_positions);
  return {text.begin() + prompt_length, text.end()};
}

}  // namespace turnout
