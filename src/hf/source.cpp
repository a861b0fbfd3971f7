#include "hf/source.h"

#include <algorithm>

#include "core/error.h"
#include "hf/weights/plain_parameters.h"
#include "hf/weights/quantized_loading.h"
#include "io/checksum.h"
#include "nn/initialization.h"

namespace turnout {
namespace {

ModelSource open_whole(const Path& folder, ModelPart part) {
  ModelSource source{HfConfig::read(folder / "config.json")};
  source.is_trained = true;
  if (part != ModelPart::config) source.tokenizer = TokenizerFiles(folder);
  if (part != ModelPart::weights) return source;
  source.config.quantization.require_implemented(folder / "config.json");
  const StoredWeights& weights = source.weights.emplace(folder, source.config);
  source.style = std::filesystem::exists(folder / kStyleFile)
                     ? FileStyle::from_json(read_json_object(folder / kStyleFile))
                     : weights.style();
  // An adapter repeats this name, and may be published, so it tells nothing of this machine.
  const Path given = (folder / "").lexically_normal().parent_path();
  source.base.folder = std::filesystem::canonical(folder);
  const bool is_below = given.is_relative() && !given.string().starts_with("..");
  source.base.name = Path(".") / (is_below ? given : source.base.folder.filename());
  return source;
}

// Hugging Face's cache names a snapshot's folder after its commit.
void name_by_hub_id(BaseModel& base, const std::string& id) {
  const std::size_t at = id.find('@');
  base.name = id.substr(0, at);
  base.revision = at == std::string::npos ? "" : id.substr(at + 1);
  if (base.folder.parent_path().filename() == "snapshots") base.commit = base.folder.filename();
}

// The folder of the run whose result or checkpoint this adapter is. Empty if there is none.
Path run_holding(const Path& adapter) {
  const Path named = std::filesystem::absolute(adapter / "").lexically_normal().parent_path();
  for (const Path& own : {named, std::filesystem::canonical(adapter)}) {
    Path run = own.parent_path();
    if (run.filename() == "checkpoints") run = run.parent_path();
    if (std::filesystem::exists(run / "run.json")) return run;
  }
  return {};
}

bool has_weights(const Path& folder) {
  std::error_code unreadable;
  return std::filesystem::exists(folder / "config.json", unreadable) &&
         StoredWeights::exist(folder);
}

// Only a fingerprint makes it safe to take a base from where it once was.
Path remembered_base(const StoredAdapter& adapter, const Path& run) {
  if (adapter.base().fingerprint.empty()) return {};
  if (!run.empty() && std::filesystem::exists(run / kBaseFolderFile)) {
    std::string line = read_file(run / kBaseFolderFile, kConfigLimits.bytes);
    line.erase(line.find_last_not_of("\r\n") + 1);
    if (has_weights(run / line)) return run / line;
  }
  const BaseModel& base = adapter.base();
  return is_hub_id(base.name) && !base.folder.empty() && has_weights(base.folder) ? base.folder
                                                                                  : Path();
}

ModelSource open_adapter(const Path& folder, ModelPart part) {
  StoredAdapter adapter(folder);
  const BaseModel& base = adapter.base();
  const auto at = [&](const std::string& revision) {
    return revision.empty() ? base.name : base.name + "@" + revision;
  };
  const bool is_on_hub = is_hub_id(at(base.revision));
  const Path run = run_holding(folder);
  Path place = remembered_base(adapter, run);
  if (place.empty()) {
    const std::string id = at(base.commit.empty() ? base.revision : base.commit);
    place = is_hub_id(id) ? fetch_from_hub(id, part) : Path(base.name);
  }
  std::error_code unreadable;
  const bool is_nested = std::filesystem::exists(place / kAdapterConfig, unreadable);
  require(is_nested || std::filesystem::exists(place / "config.json", unreadable),
          "{}: its base model is not at {}; {}", folder.string(), base.name,
          run.empty() || base.fingerprint.empty()
              ? "give its place as base_model_name_or_path in adapter_config.json"
              : fmt::format("put the path of its folder in {}", (run / kBaseFolderFile).string()));
  // An adapter of ours on such a base began as the one that the base holds, and replaces it.
  require(!is_nested || (has_weights(place) && !base.fingerprint.empty()),
          "{}: its base, {}, is an adapter too; merge that first", folder.string(), base.name);
  ModelSource source = open_whole(place, part);
  if (is_on_hub) name_by_hub_id(source.base, at(base.revision));
  if (base.name.starts_with("./")) source.base.name = base.name;
  source.set_adapter(std::move(adapter));
  return source;
}

Fingerprint fingerprint_of_weights(const ModelSource& source) {
  const auto [sampled, whole] = source.weights->fingerprint();
  return {Checksum().add(source.signature).add(sampled).hex(), whole};
}

}  // namespace

ModelSource ModelSource::open(const std::string& name, ModelPart part, const PresetShape& shape) {
  std::error_code unreadable;
  if (turnout::is_preset(name)) {
    require(!std::filesystem::exists(Path(name) / "config.json", unreadable),
            "model: '{0}' is both a preset and a folder here; write ./{0} for the folder, or run "
            "from elsewhere for the preset",
            name);
    return {.config = preset_config(name, shape), .is_preset = true};
  }
  if (std::filesystem::is_directory(name, unreadable)) return open_folder(name, part);
  if (is_hub_id(name)) {
    ModelSource source = open_folder(fetch_from_hub(name, part), part);
    if (!source.adapter || source.weights_hold_adapter()) name_by_hub_id(source.base, name);
    return source;
  }
  require(std::filesystem::exists(name, unreadable),
          "model: '{}' is not found; give a Hugging Face folder or id, a config.json, or the "
          "preset tiny or small",
          name);
  require(Path(name).extension() != ".safetensors",
          "model: {} is only weights; give the folder that holds it and its config.json", name);
  ModelSource source{HfConfig::read(name)};
  source.config.clear_carried_mtp_counts();
  source.style.trunk = source.config.family->published.trunk;
  if (part == ModelPart::config) return source;
  if (TokenizerFiles beside(Path(name).parent_path() / ".");
      beside.kind() != TokenizerFiles::Kind::none)
    source.tokenizer = std::move(beside);
  return source;
}

// As in transformers, an adapter that lies beside a whole model is applied to that.
ModelSource ModelSource::open_folder(const Path& folder, ModelPart part) {
  const bool has_adapter = StoredAdapter::exists(folder);
  if (has_adapter && !has_weights(folder)) return open_adapter(folder, part);
  if (!std::filesystem::exists(folder / "config.json")) {
    for (const Path& result : {folder / "model", folder / "adapter"}) {
      require(!StoredWeights::exist(result) && !StoredAdapter::exists(result),
              "model: {} is a run's folder; its model is {}", folder.string(), result.string());
    }
  }
  ModelSource source = open_whole(folder, part);
  if (has_adapter) source.set_adapter(StoredAdapter(folder));
  return source;
}

void ModelSource::set_adapter(StoredAdapter stored) {
  if (const std::string& wanted = stored.base().fingerprint; weights && !wanted.empty()) {
    identify_base();
    require(matches_fingerprint(wanted, base.fingerprint),
            "{}: it was trained on other weights than those in {}; restore that model. To use it "
            "on these all the same, remove {} from a copy of it",
            stored.folder().string(), base.folder.string(), kBaseNote);
  }
  stored.fit_to(config);
  config.spec.finetune = stored.finetune();
  tokenizer.update(TokenizerFiles(stored.folder()));
  adapter = std::move(stored);
}

bool ModelSource::weights_hold_adapter() const {
  return adapter && weights && adapter->folder() == weights->folder();
}

void ModelSource::set_config(HfConfig resolved) {
  adds_bias = resolved.router.options.has_bias && !config.router.options.has_bias;
  config = std::move(resolved);
}

Index ModelSource::stored_mtp_depth() const {
  Index depth = 0;
  while (weights &&
         weights->has(config.spec.block_name(config.spec.layer_count() + depth) + "eh_proj.weight"))
    ++depth;
  return depth;
}

bool ModelSource::stores(const Parameter& parameter) const {
  return weights && parameter.adapts == nullptr &&
         config.spec.mtp_depth_of(parameter.node) <= stored_mtp_depth() &&
         !(adds_bias && parameter.role == Role::balancing_bias);
}

std::vector<std::string> ModelSource::check_entries(const Parameters& parameters) const {
  std::vector<std::string> unused_blocks;
  for (Index block = config.spec.blocks(); block < config.spec.layer_count() + stored_mtp_depth();
       ++block) {
    unused_blocks.push_back(config.spec.block_name(block));
  }
  return weights->check(
      parameters, [&](const Parameter& each) { return stores(each); }, unused_blocks);
}

std::vector<std::string> ModelSource::check(const Parameters& parameters) const {
  if (!weights) return {};
  auto unused = check_entries(parameters);
  // A run that leaves the MTP layers out keeps their copies of the embedding and the head as
  // they were, so in its result those may lag.
  const bool is_ours = std::filesystem::exists(weights->folder() / kResultNote) ||
                       std::filesystem::exists(weights->folder() / kStyleFile);
  for (const Parameter& parameter : parameters.all()) {
    for (const Alias& alias : parameter.aliases) {
      if (weights->has(alias.name) && !(alias.is_exported && is_ours))
        weights->check_repeat(parameter, alias);
    }
  }
  if (adapter) adapter->check(parameters);
  return unused;
}

void ModelSource::fill_masters(Context& context, Context& host, Parameters& parameters,
                               std::uint64_t seed) const {
  check(parameters);
  for (const Parameter& parameter : parameters.all()) {
    if (parameter.initializer == Initializer::adapted_rows) {
      copy_token_rows(parameter, parameters.rank());
    } else if (!stores(parameter)) {
      initialize(parameter.master.device() == Device::cpu ? host : context, parameter,
                 parameters.rank(), seed, static_cast<float>(config.spec.initializer_range));
    }
  }
  if (!weights) return;
  weights->load(host, parameters,
                [&](const Parameter& each) { return stores(each) && !each.quantized; });
  load_quantized(*weights, parameters, host);
  if (adapter) adapter->load(parameters);
}

std::map<std::string, QuantLayout> ModelSource::published_layouts() const {
  std::map<std::string, QuantLayout> layouts;
  const auto& format = config.quantization.format();
  if (!format) return layouts;
  const PlainParameters parameters(config.spec);
  std::vector<std::string> names, modules;
  for (const Parameter& each : parameters.all()) {
    const bool is_stack = is_expert_matrix(each.role);
    if (!is_stack && each.role != Role::projection) continue;
    if (weights) {
      if (const auto layout = weights->quant_layout(each)) layouts.emplace(each.name, *layout);
    } else if (is_stack || format->code != CodeType::e2m1) {
      const std::vector<StoredTensor> tensors = as_published(each, *config.family);
      const Index parts = is_stack ? ceil_div(std::ssize(tensors), each.shape[0]) : 1;
      layouts.emplace(each.name, QuantLayout{*format, parts, false, true});
      names.push_back(each.name);
      modules.push_back(tensors[0].name.substr(0, tensors[0].name.rfind(".weight")));
    }
  }
  if (weights) return layouts;
  const std::vector<bool> is_quantized = config.quantization.quantizes(modules);
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (!is_quantized[i]) layouts.erase(names[i]);
  }
  return layouts;
}

void ModelSource::copy_token_rows(const Parameter& rows, Index rank) const {
  const std::vector<Index>& ids = config.spec.finetune.trained_tokens.at(rows.adapts->name);
  const ValueReader table = weights->reader(*rows.adapts);
  fill_owned(as_in_memory(rows), rank, [&](Index first, std::span<float> values) {
    read_by_blocks(config.spec.hidden, first, values,
                   [&](Index row, Index at, std::span<float> part) {
                     table(ids[row] * config.spec.hidden + at, part);
                   });
  });
}

void ModelSource::identify_base() {
  if (base.fingerprint.empty()) base.fingerprint = fingerprint_of_weights(*this).text();
}

void ModelSource::reopen_base() {
  weights = StoredWeights(base.folder, config);
  require(matches_fingerprint(base.fingerprint, fingerprint_of_weights(*this).text()),
          "{}: it changed while it was in use; restore it, and run the command again",
          base.folder.string());
}

std::string ModelSource::fingerprint() const {
  if (!weights) return Checksum().add(signature).add("").hex();
  Fingerprint all = fingerprint_of_weights(*this);
  if (!adapter) return all.text();
  const Fingerprint own = adapter->fingerprint();
  // Version 1 did not see an adapter that lies beside the weights.
  if (!weights_hold_adapter()) all.sampled = Checksum().add(all.sampled).add(own.sampled).hex();
  all.whole = Checksum().add(all.whole).add(own.whole).hex();
  return all.text();
}

}  // namespace turnout
