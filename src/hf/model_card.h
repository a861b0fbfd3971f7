#pragma once

#include <map>

#include "hf/adapters/served_names.h"
#include "hf/config/hf_config.h"
#include "io/json.h"

// The README.md that Hugging Face's hub shows for a model.

namespace turnout {

constexpr const char* kModelCard = "README.md";

/// How some weights came about. A result may be published, so this names no file or folder.
struct Provenance {
  std::string base{};  // A hub id. Empty if the base is a local folder, or there is none.
  bool is_from_scratch = false;
  Index step = 0;  // 0 if turnout is not known to have trained them.
  std::map<std::string, std::string> settings{};
  std::string conversion{};  // A sentence on what `export` or `upcycle` did. It is not stored.

  /// What is missing or damaged is left out.
  static Provenance from_json(const Json& stored);
  Json to_json() const;
};

struct CardSubject {
  bool is_adapter = false;
  std::optional<Server> server{};  // Set if the adapter has that server's names, not PEFT's.
};

void write_model_card(const Path& folder, const HfConfig& config, const Provenance& provenance,
                      const CardSubject& subject);

}  // namespace turnout
