#include "generate/text_stream.h"

#include <algorithm>

namespace turnout {
namespace {

// A token's text can depend on the one before, and a character can take this many tokens.
constexpr Index kContextTokens = 4;

std::string after_shared_start(const std::string& before, const std::string& after) {
  auto start = std::ranges::mismatch(before, after).in2;
  while (start != after.begin() && start != after.end() && (*start & 0xc0) == 0x80) --start;
  return {start, after.end()};
}

}  // namespace

TextStream::TextStream(Tokenizer& tokenizer, std::span<const Index> prompt)
    : tokenizer_(tokenizer), shown_(std::min(std::ssize(prompt), kContextTokens)) {
  recent_.assign(prompt.end() - shown_, prompt.end());
}

std::string TextStream::add(const NewToken& token) {
  if (!token.is_end) recent_.push_back(token.id);
  const bool may_wait = !token.is_last && std::ssize(recent_) - shown_ < kContextTokens;
  const std::string text = tokenizer_.decode(recent_);
  return may_wait && text.ends_with("\xef\xbf\xbd") ? "" : show(text);
}

std::string TextStream::add_all(std::span<const Index> tokens) {
  recent_.insert(recent_.end(), tokens.begin(), tokens.end());
  return show(tokenizer_.decode(recent_));
}

std::string TextStream::show(const std::string& recent_text) {
  std::string text =
      after_shared_start(tokenizer_.decode(std::span(recent_).first(shown_)), recent_text);
  shown_ = std::min(std::ssize(recent_), kContextTokens);
  recent_.erase(recent_.begin(), recent_.end() - shown_);
  return text;
}

}  // namespace turnout
