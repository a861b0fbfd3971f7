#include "generate/exact_match.h"

#include <algorithm>

#include "core/error.h"
#include "core/plural.h"
#include "generate/generator.h"
#include "train/evaluate.h"

namespace turnout {
namespace {

struct Question {
  std::vector<Index> prompt, reply;
};

// A document's last run of targets is its last reply, so the prompt is exactly that of training.
// Returns how many it left out for having `cut_length` tokens.
Index add_questions(const TokenBatch& batch, Index cut_length, std::vector<Question>& questions) {
  Index left_out = 0;
  for (std::size_t document = 1; document < batch.document_offsets.size(); ++document) {
    const Index start = batch.document_offsets[document - 1];
    Index end = batch.document_offsets[document];
    if (end - start == cut_length) {
      ++left_out;
      continue;
    }
    while (end > start && batch.targets[end - 1] == kNoTarget) --end;
    Index first = end;
    while (first > start && batch.targets[first - 1] != kNoTarget) --first;
    if (first == end) continue;
    questions.push_back({{batch.tokens.begin() + start, batch.tokens.begin() + first + 1},
                         {batch.targets.begin() + first, batch.targets.begin() + end}});
  }
  return left_out;
}

std::vector<Question> questions_in(const Dataset& data, const Log& log) {
  const auto& own = data.validation_corpus();
  const std::span corpora = own ? std::span(&*own, 1) : std::span(data.sources());
  const auto is_chats = [](const TokenFile& file) { return file.kind() == TokenKind::chats; };
  Index cut_length = 0, left_out = 0;
  for (const Corpus& corpus : corpora) {
    if (corpus.truncation().cut_chats > 0) cut_length = data.packing().max_len;
    require(std::ranges::all_of(corpus.files(), is_chats),
            "exact_match needs chats, or prompts with completions, and {} has other data",
            corpus.name());
  }
  std::vector<Question> questions;
  for (Index sequence = 0; sequence < data.validation().count; ++sequence) {
    TokenBatch batch;
    data.validation().append(sequence, batch);
    left_out += add_questions(batch, cut_length, questions);
  }
  if (left_out > 0)
    log.warning("exact_match leaves out {} that max_len cuts", plural(left_out, "chat"));
  require(!questions.empty(), "the data has no reply to compare with");
  return questions;
}

std::string_view without_outer_space(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

std::span<const Index> before_end(std::span<const Index> reply, const Request& request) {
  return {reply.begin(), std::ranges::find_first_of(reply, request.ends)};
}

}  // namespace

ExactMatch score_exact_match(const Settings& settings, std::optional<Index> tokens,
                             const Log& log) {
  Communicator alone;
  ScoringInputs scored = read_scoring_inputs(settings, Log(), alone);
  std::vector<Question> questions = questions_in(*scored.inputs.data, log);
  GivenSettings given = scored.settings;
  given.batch.reset();  // It counts a training step's sequences.
  Generator generator(std::move(scored.source), given, scored.folder, log);

  std::vector<Request> requests;
  std::vector<std::string> answers;
  for (Question& question : questions) {
    Request request = generator.request_for({std::move(question.prompt), "a chat"}, true, 1);
    const auto [reasoning, answer] =
        generator.tokenizer().split_reply(before_end(question.reply, request));
    // A reply that runs on cannot match, unless it is still reasoning.
    const Index enough =
        std::max<Index>(2 * std::ssize(question.reply) + 8, reasoning.empty() ? 0 : 1024);
    request.limit = std::min(tokens.value_or(enough),
                             generator.spec().max_positions - std::ssize(request.prompt) + 1);
    requests.push_back(std::move(request));
    answers.emplace_back(without_outer_space(answer));
  }

  ExactMatch result{.replies = std::ssize(requests)};
  Index cut = 0;
  std::vector<std::vector<Index>> replies(requests.size());
  const auto compare = [&](const NewToken& token) {
    if (!token.is_end) replies[token.request].push_back(token.id);
    if (!token.is_last) return;
    cut += token.is_end ? 0 : 1;
    const std::string content = generator.tokenizer().split_reply(replies[token.request]).second;
    if (without_outer_space(content) == answers[token.request]) ++result.matches;
  };
  generator.load(requests).run(requests, compare, Batcher::Mode::batch);
  if (cut > 0)
    log.info("{} of {} replies were cut off; --tokens sets their limit", cut, result.replies);
  return result;
}

}  // namespace turnout
