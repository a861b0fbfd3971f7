#include "io/json.h"

#include <unordered_set>
#include <vector>

#include "core/error.h"
#include "io/text.h"

namespace turnout {
namespace {

// A first pass for what nlohmann's parser would let through, or recurse on without limit.
class Inspector : public nlohmann::json_sax<Json> {
 public:
  explicit Inspector(const Path& source) : source_(source.string()) {}

  bool start_object(std::size_t /*elements*/) override {
    constexpr std::size_t kDeepest = 64;
    keys_.emplace_back();
    require(keys_.size() <= kDeepest, "{}: its JSON nests more than {} deep; is it the right file?",
            source_, kDeepest);
    return true;
  }
  bool end_object() override {
    keys_.pop_back();
    return true;
  }
  bool key(string_t& name) override {
    require(keys_.back().insert(name).second, "{}: the key '{}' appears twice; remove one", source_,
            name);
    return true;
  }
  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    std::string_view reason = error.what();
    reason.remove_prefix(reason.find("] ") + 2);
    refuse("{}: this is not valid JSON ({:.200}); mend it, or copy it again", source_,
           std::string(reason.substr(0, reason.find("; last read"))));
  }
  bool start_array(std::size_t elements) override { return start_object(elements); }
  bool end_array() override { return end_object(); }
  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }

 private:
  std::string source_;
  std::vector<std::unordered_set<std::string>> keys_;
};

}  // namespace

Json parse_json_object(std::string_view text, const Path& source) {
  require_plain_text(text, source);
  Inspector inspector(source);
  Json::sax_parse(text, &inspector);
  Json value = Json::parse(text);
  require(value.is_object(), "{}: this is a JSON {}; it must be an object", source.string(),
          value.type_name());
  return value;
}

Json read_json_object(const Path& path) {
  return parse_json_object(read_file(path, Index{256} << 20), path);
}

std::string format_json(const Json& value) {
  return value.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string excerpt(const Json& value) {
  constexpr std::size_t kLongest = 80;
  const std::string text = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() <= kLongest ? text : text.substr(0, kLongest) + "...";
}

}  // namespace turnout
