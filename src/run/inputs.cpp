#include "run/inputs.h"

namespace turnout {

Inputs read_inputs(const GivenSettings& given, ModelSource& model, RunFacts run, DataUse use,
                   const Log& log) {
  if (!given.chat_template.empty()) model.tokenizer.set_chat_template(given.chat_template);
  run.today = today();
  // What `plan` computes, with no data, says how to read the files. It also refuses bad settings
  // before anything is tokenised.
  const DataConfig reading = resolve(given, model, run).data;
  auto preparation = std::make_unique<Preparation>(model, reading, log);
  const TokenSources sources = use == DataUse::split
                                   ? TokenSources::for_training(reading, *preparation, log)
                                   : TokenSources::for_scoring(reading, *preparation, log);

  ResolvedSettings settings = resolve(given, model, run, sources.facts());
  auto data = sources.packed(settings.packing);
  data->log_omissions(log);
  model.set_config(settings.model);
  return {std::move(settings), std::move(data), std::move(preparation)};
}

}  // namespace turnout
