#include "io/json.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "core/error.h"
#include "io/non_finite.h"
#include "io/plain_text.h"

namespace turnout {
namespace {

// A first pass, which builds nothing, for the limits and for what nlohmann's parser lets through.
class Inspector : public nlohmann::json_sax<Json> {
 public:
  Inspector(const Path& source, Index most_values)
      : source_(source.string()), most_values_(most_values) {}

  bool start_object(std::size_t /*elements*/) override {
    keys_.emplace_back();
    require(std::ssize(keys_) <= kDeepestNesting,
            "{}: its JSON nests deeper than the limit of {}; is it the right file?", source_,
            kDeepestNesting);
    return count();
  }
  bool end_object() override {
    std::vector<std::string>& keys = keys_.back();
    std::ranges::sort(keys);
    if (const auto twice = std::ranges::adjacent_find(keys); twice != keys.end())
      refuse("{}: the key '{:.200}' appears twice; remove one", source_, *twice);
    keys_.pop_back();
    return true;
  }
  bool key(string_t& name) override {
    keys_.back().push_back(name);
    return true;
  }
  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    std::string_view reason = error.what();
    reason.remove_prefix(reason.find("] ") + 2);
    refuse("{}: this is not valid JSON ({:.200}); fix it, or copy it again", source_,
           std::string(reason.substr(0, reason.find("; last read"))));
  }
  bool start_array(std::size_t elements) override { return start_object(elements); }
  bool end_array() override { return end_object(); }
  bool null() override { return count(); }
  bool boolean(bool /*value*/) override { return count(); }
  bool number_integer(number_integer_t /*value*/) override { return count(); }
  bool number_unsigned(number_unsigned_t /*value*/) override { return count(); }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return count(); }
  bool string(string_t& /*value*/) override { return count(); }
  bool binary(binary_t& /*value*/) override { return count(); }

 private:
  bool count() {
    require(++values_ <= most_values_,
            "{}: its JSON has more values than the limit of {}; is it the right file?", source_,
            most_values_);
    return true;
  }

  std::string source_;
  Index most_values_, values_ = 0;
  std::vector<std::vector<std::string>> keys_;  // The keys so far of each open object.
};

}  // namespace

Json parse_json_object(std::string_view text, const Path& source, TextLimits limits) {
  require_size_within(limits.bytes, std::ssize(text), source);
  require_plain_text(text, source);
  Inspector inspector(source, limits.values);
  Json::sax_parse(text, &inspector);
  Json value = Json::parse(text);
  require(value.is_object(), "{}: this is a JSON {}; it must be an object", source.string(),
          value.type_name());
  return value;
}

Json read_json_object(const Path& path, TextLimits limits) {
  return parse_json_object(read_file(path, limits.bytes), path, limits);
}

bool is_integer_within(const Json& value, Index lowest, Index highest) {
  constexpr std::uint64_t kLargest = std::numeric_limits<Index>::max();
  const bool fits = value.is_number_unsigned() ? value.get<std::uint64_t>() <= kLargest
                                               : value.is_number_integer();
  return fits && value.get<Index>() >= lowest && value.get<Index>() <= highest;
}

std::string format_json(const Json& value) {
  return value.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string excerpt(const Json& value) {
  constexpr std::size_t kLongest = 80;
  const std::string text =
      unquote_non_finite(value.dump(-1, ' ', true, Json::error_handler_t::replace));
  return text.size() <= kLongest ? text : text.substr(0, kLongest) + "...";
}

}  // namespace turnout
