// Kimi K2, which is DeepSeek-V3 under another name, and K2.5, which wraps it.

#include "hf/config/family_keys.h"

namespace turnout::families {

Family kimi_k2() {
  Family family = deepseek_v3();
  family.name = "kimi_k2";
  family.wrapper = {.name = "kimi_k25",
                    .architecture = "KimiK25ForConditionalGeneration",
                    .ties_embeddings = true,
                    .other_architecture = "Kimi_K25ForConditionalGeneration",
                    .other_text_type = "deepseek_v3"};
  return family;
}

}  // namespace turnout::families
