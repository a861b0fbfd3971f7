#include "fuzz/harnesses.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/error.h"
#include "data/corpus.h"
#include "data/preparation.h"
#include "hf/presets.h"
#include "io/checksum.h"
#include "planner/search.h"
#include "report/history.h"
#include "run/checkpoints.h"
#include "settings/resolve.h"

namespace turnout::testing {
namespace {

using namespace std::string_literals;
using Inputs = std::vector<std::string>;

constexpr std::array kStoredCheckpoints{"run-v1/out/checkpoints/step-00000001/",
                                        "router-v1/out/checkpoints/step-00000001/",
                                        "lora-v1/run/checkpoints/step-00000002/"};

std::string fixture(const std::string& name) {
  return read_file(Path(TURNOUT_FIXTURES) / name, kConfigLimits.bytes);
}

Path put(const Path& path, std::string_view bytes) {
  OutputFile(path).write(bytes);
  return path;
}

std::string joined(const std::string& first, const std::string& second) {
  return first + std::string(kSeam) + second;
}

// The second is absent if there is no seam.
std::pair<std::string_view, std::optional<std::string_view>> parted(std::string_view input) {
  const std::size_t at = input.find(kSeam);
  if (at == std::string_view::npos) return {input, std::nullopt};
  return {input.substr(0, at), input.substr(at + kSeam.size())};
}

template <class Integer>
std::string bytes_of(std::initializer_list<Integer> values) {
  return {reinterpret_cast<const char*>(values.begin()), values.size() * sizeof(Integer)};
}

std::string safetensors_of(std::string_view header, std::string_view data) {
  return bytes_of<Index>({std::ssize(header)}).append(header).append(data);
}

// A whole file, or its header and its data, which spares the fuzzer the header's length.
void read_safetensors(std::string_view input, const Path& folder) {
  const auto [header, data] = parted(input);
  const SafetensorsReader file(
      put(folder / "model.safetensors", data ? safetensors_of(header, *data) : header));
  for (const auto& [name, entry] : file.entries()) {
    expect(entry.offset + entry.bytes <= file.file().size());
    const std::vector<Index>& sizes = entry.shape;
    const Shape shape = sizes.empty()       ? Shape{}
                        : sizes.size() == 1 ? Shape{sizes[0]}
                        : sizes.size() == 2 ? Shape{sizes[0], sizes[1]}
                                            : Shape{sizes[0], sizes[1], sizes[2]};
    file.check(name, shape);
    std::vector<float> values(shape.elements());
    file.read(name, 0, values);
    expect(std::ranges::all_of(values, [](float value) { return std::isfinite(value); }));
  }
}

Inputs safetensors_seeds() {
  const std::string whole = fixture(kStoredCheckpoints[1] + "model.safetensors"s);
  const auto length = integer_at<Index>(whole, 0);
  const std::string header = R"({"h": {"dtype": "F16", "shape": [2], "data_offsets": [4, 8]},
    "b": {"dtype": "BF16", "shape": [1, 2, 1], "data_offsets": [0, 4]}})";
  return {whole, joined(whole.substr(8, length), whole.substr(8 + length)),
          joined(header, "01234567"), safetensors_of(header, "01234567")};
}

// A quantization_config, a header, and the data, which is padded to the size that the header gives.
void read_quantized(std::string_view input, const Path& folder) {
  const auto [keys, rest] = parted(input);
  const auto [header, data] = parted(rest.value_or(""));
  const QuantizationConfig config(parse_json_object(keys, "config.json"), true);
  config.require_implemented("config.json");
  expect(config.quantizes({"model.layers.0.mlp.experts.0.up_proj", "lm_head"}).size() == 2);
  const Json entries = parse_json_object(header, "header");
  std::string padded(data.value_or(""));
  for (const Json& entry : entries) {
    for (const Json& offset : entry.contains("data_offsets") ? entry["data_offsets"] : Json()) {
      if (is_integer_within(offset, std::ssize(padded), 1 << 16)) padded.resize(offset, 'x');
    }
  }
  put(single_file(folder, kWeightsStem), safetensors_of(header, padded));
  const TensorFiles files(folder, kWeightsStem, config.format());
  for (const auto& [name, tensor] : files.quantized()) {
    std::vector<float> values(tensor.shape().elements());
    tensor.read(0, values);
    expect(std::ranges::all_of(values, [](float value) { return std::isfinite(value); }));
    float last = NAN;
    tensor.read(std::ssize(values) - 1, {&last, 1});
    expect(last == values.back() && files.shape_of(name).back() > 0);
  }
}

Inputs quantized_seeds() {
  return {joined(R"({"quant_method": "mxfp4", "modules_to_not_convert": ["model.*.router"]})",
                 R"({"w_blocks": {"dtype": "U8", "shape": [2, 1, 2, 16], "data_offsets": [0, 64]},
            "w_scales": {"dtype": "U8", "shape": [2, 1, 2], "data_offsets": [64, 68]}})"),
          joined(R"({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [2, 32]})",
                 joined(R"({"w": {"dtype": "F8_E4M3", "shape": [3, 33], "data_offsets": [8, 107]},
            "w_scale_inv": {"dtype": "BF16", "shape": [2, 2], "data_offsets": [0, 8]}})",
                        "01234567")),
          joined(R"({"quant_method": "compressed-tensors", "format": "pack-quantized",
            "ignore": ["re:.*(gate|up)_proj$"],
            "config_groups": {"a": {"weights": {"num_bits": 4, "group_size": 32}}}})",
                 joined(R"({"w_shape": {"dtype": "I32", "shape": [2], "data_offsets": [0, 8]},
            "w_scale": {"dtype": "F16", "shape": [1, 2], "data_offsets": [8, 12]},
            "w_packed": {"dtype": "I32", "shape": [1, 5], "data_offsets": [12, 32]}})",
                        bytes_of<std::int32_t>({1, 35}) + "0123"))};
}

// Each shard has one tensor, which is named after it.
void read_index(std::string_view input, const Path& folder) {
  std::filesystem::create_directories(folder / "m/d");
  for (const auto& [name, place] :
       {std::pair("a", "m/a"), {"b", "m/b"}, {"c", "c"}, {"e", "m/d/e"}}) {
    const Json entry = {{"dtype", "F32"}, {"shape", {1}}, {"data_offsets", {0, 4}}};
    put(folder / place, safetensors_of(Json{{name, entry}}.dump(), "0123"));
  }
  put(index_file(folder / "m", kWeightsStem), input);
  const StoredWeights weights(folder / "m", preset_config("tiny"));
  expect(!weights.has("c") && !weights.has("e") && !weights.fingerprint().whole.empty());
}

Inputs index_seeds() {
  return {R"({"metadata": {"total_size": 8}, "weight_map": {"a": "a", "b": "b"}})"};
}

// The first byte picks the file's name. A second part is Megatron's index.
void read_tokens(std::string_view input, const Path& folder) {
  constexpr std::array kNames{"a.txt", "a.bin", "a.tokens"};
  require(!input.empty(), "there is no name");
  const auto [tokens, index] = parted(input.substr(1));
  const Path path = put(folder / kNames[static_cast<unsigned char>(input[0]) % 3], tokens);
  if (index) put(folder / "a.idx", *index);
  static const HfConfig tiny = preset_config("tiny");
  ModelSource source{tiny};
  source.config.spec.vocabulary = 400;
  // Text is opened directly, which spares each input the making of a tokenizer.
  const Corpus corpus(TokenLayout::read(DataFile(path))
                          ? Preparation(source, {}, {}).open(std::vector{path})
                          : std::vector{TokenFile(path, 400)},
                      {16}, true);
  for (Index sequence = 0; sequence < std::min<Index>(corpus.sequences(), 32); ++sequence) {
    TokenBatch batch;
    corpus.append(sequence, batch);
    const bool has_pairs = corpus.files().front().kind() == TokenKind::pairs;
    expect(!batch.tokens.empty() && batch.tokens.size() <= (has_pairs ? 32 : 16));
    expect(std::ranges::min(batch.tokens) >= 0 && std::ranges::max(batch.tokens) < 400);
  }
}

// Two documents, of two sequences and of one.
template <class Token>
std::string megatron_pair(char type_code) {
  constexpr Index kWidth = sizeof(Token);
  return joined(bytes_of<Token>({1, 2, 3, 4, 5, 6}),
                "MMIDIDX\0\0"s + bytes_of<Index>({1}) + type_code + bytes_of<Index>({3, 3}) +
                    bytes_of<std::int32_t>({2, 1, 3}) +
                    bytes_of<Index>({0, 2 * kWidth, 3 * kWidth, 0, 2, 3}));
}

Inputs token_seeds() {
  std::string wide = bytes_of<std::int32_t>({20240801, 7, 3});
  wide.resize(1024);
  return {"0" + fixture("run-v1/text.txt"),
          "1" + fixture("router-v1/tokens.bin"),
          "1" + wide + bytes_of<std::int32_t>({1, 399, 2}),
          "1" + megatron_pair<std::int8_t>(2),
          "1" + megatron_pair<std::uint16_t>(8),
          "1" + megatron_pair<std::int32_t>(4),
          "1" + megatron_pair<Index>(5),
          "2" + fixture("lora-v1/chats.jsonl.tokens"),
          "2turnout\0"s + bytes_of<Index>({1, 0, 3, 2, 17}) + bytes_of<std::int32_t>({1, 2, 3}) +
              bytes_of<Index>({1, 3}) + R"({"unused": "'a'"})"};
}

// What is written back must mean the same, and a model that is not deep is planned too.
void read_model_config(std::string_view input, const Path& /*folder*/) {
  const HfConfig config = HfConfig::parse(std::string(input), "config.json");
  std::string again;
  try {
    again = HfConfig::parse(config.to_json("float32"), "saved").signature();
  } catch (const InputError& error) {
    throw std::logic_error(error.what());
  }
  expect(again == config.signature());
  if (config.spec.layer_count() > 2) return;
  GivenSettings given;
  given.lora.rank = config.quantization.format() ? 1 : 0;
  const ResolvedSettings resolved = resolve(given, {config}, {});
  expect(plan_run(resolved.planner, resolved.model.spec, {1, 1, Index{1} << 30})->fullest().peak() >
         0);
}

Inputs config_seeds() {
  Inputs seeds{fixture("lora-v1/base/config.json"), fixture(kStoredCheckpoints[0] + "config.json"s),
               fixture(kStoredCheckpoints[1] + "config.json"s)};
  for (const auto& [family, more] : std::initializer_list<std::pair<const char*, const char*>>{
           {"qwen2_moe", R"({"use_sliding_window": true, "mlp_only_layers": [0]})"},
           {"mixtral", R"({"sliding_window": 8, "rope_parameters": {"rope_theta": 100}})"},
           {"olmoe", R"({"rope_scaling": {"type": "linear", "factor": 2}})"},
           {"granitemoe", R"({"eos_token_id": [1, 2]})"},
           {"deepseek_v3", R"({"first_k_dense_replace": 1, "num_nextn_predict_layers": 1,
              "rope_scaling": {"type": "yarn", "factor": 40, "mscale": 1, "mscale_all_dim": 1,
              "beta_fast": 32, "original_max_position_embeddings": 64}})"},
           {"llama", R"({"rope_scaling": {"rope_type": "llama3", "factor": 8,
              "low_freq_factor": 1, "high_freq_factor": 4}})"},
           {"qwen3_next", R"({"full_attention_interval": 2})"},
           {"gpt_oss", R"({"quantization_config": {"quant_method": "mxfp4"}})"},
           {"gemma4_text",
            R"({"hidden_size_per_layer_input": 0, "enable_moe_block": true, "num_experts": 4,
              "top_k_experts": 2, "moe_intermediate_size": 8, "per_layer_config": {"1": {}}})"},
           {"minimax_m2", R"({"rotary_dim": 64})"},
           {"lfm2_moe", R"({"layer_types": ["conv", "full_attention"], "num_dense_layers": 1})"},
           {"granitemoehybrid", R"({"time_step_limit": [0, {"__float__": "Infinity"}]})"},
           {"nemotron_h", R"({"moe_latent_size": 8})"},
           {"qwen3", R"({"layer_types": ["full_attention", "full_attention"]})"}}) {
    Json config = HfConfig::defaults_of(*Family::find(family));
    config.update({{"model_type", family}, {"num_hidden_layers", 2}});
    config.update(Json::parse(more));
    seeds.push_back(config.dump());
  }
  seeds.emplace_back(
      R"({"model_type": "qwen3_5", "text_config": {"num_hidden_layers": 4}, "x": NaN})");
  return seeds;
}

// adapter_config.json and turnout_base.json. The base that they name is not opened.
void read_adapter(std::string_view input, const Path& folder) {
  static const std::string weights = safetensors_of(
      R"({"base_model.model.a.experts.lora_A.weight":
          {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}})",
      "0123");
  const auto [config, base] = parted(input);
  put(folder / "adapter_model.safetensors", weights);
  put(folder / "adapter_config.json", config);
  if (base) put(folder / "turnout_base.json", *base);
  const StoredAdapter adapter(folder);
  const auto scale = adapter.finetune().adapted.begin()->second.scale();
  expect(std::isfinite(scale) && scale > 0 && !adapter.fingerprint().whole.empty());
  expect(!base || !adapter.base().fingerprint.empty());
}

Inputs adapter_seeds() {
  return {joined(fixture(kStoredCheckpoints[2] + "adapter_config.json"s),
                 fixture(kStoredCheckpoints[2] + "turnout_base.json"s)),
          R"({"base_model_name_or_path": "a/b", "r": 4, "use_rslora": true, "rank_pattern": {},
              "init_lora_weights": "gaussian", "target_parameters": ["experts.down_proj"]})"};
}

// tokenizer.json and generation_config.json.
void read_tokenizer_files(std::string_view input, const Path& folder) {
  const auto [tokenizer, generation] = parted(input);
  put(folder / "tokenizer.json", tokenizer);
  if (generation) put(folder / "generation_config.json", *generation);
  TokenizerFiles files(folder);
  files.add_end_token(7, {{"eos_token_id", 2}});
  expect(std::ranges::count(files.end_tokens(), 7) > 0);
}

Inputs tokenizer_seeds() {
  return {fixture(kStoredCheckpoints[0] + "tokenizer.json"s),
          joined(R"({"added_tokens": [], "normalizer": null, "pre_tokenizer": {"type": "ByteLevel",
                     "add_prefix_space": false}, "model": {"vocab": {"a": 0}, "merges": []}})",
                 R"({"eos_token_id": [1, 2], "temperature": 0.6})")};
}

void read_run_file(std::string_view input, const Path& folder) {
  const Settings settings = read_settings(put(folder / "run.toml", input));
  expect(RunRecord::describe(settings, recorded_values(parse_settings(settings))).given.size() <=
         settings.size());
}

Inputs run_file_seeds() {
  return {fixture("run-v1/run.toml"), fixture("router-v1/run.toml"),
          R"(data = ["a.txt", '''b.txt''', """c\u00e9"""]  # "
data_weights = [3, 1.5e0, 0x2]
chat_date = "2025-01-31"
time_limit = "1:30:00"
memory_limit = "8GiB"
overlap = true
trace = "a.json"
lora = {rank = 1_6, targets = "q_proj,experts"}
pipeline.layers = [3, 3]
comm.timeout = "2min"
[sharding]
"*.experts.*" = ["expert", [], ["fsdp", "data"]]
)"};
}

// state.json and run.json. A state with no checksum is given the right one, to get past that check.
void read_checkpoint(std::string_view input, const Path& folder) {
  const auto [state_text, record_text] = parted(input);
  const Path checkpoint = folder / "step-00000001";
  std::filesystem::create_directory(checkpoint);
  put(checkpoint / RunRecord::kFile, record_text.value_or(""));
  put(checkpoint / "empty", "");
  put(folder / "outside", "");
  Json state = parse_json_object(state_text, "state.json");
  if (!state.contains("checksum")) state["checksum"] = Checksum().add(state.dump()).hex();
  put(checkpoint / "state.json", state.dump());

  Communicator alone;
  const Checkpoint found = Checkpoint::find(folder, {}, alone);
  expect(found.position.step >= 0 && found.position.rate.decay >= 0 &&
         found.position.rate.decay <= 1);
  expect(std::ranges::all_of(found.route_counts, [](Index count) { return count >= 0; }));
  for (const auto& [name, checksum] : state["files"].items()) expect(is_file_name(name));
  const RunRecord earlier = found.record();
  Settings settings;
  for (const auto& [name, value] : earlier.values) {
    if (earlier.given.contains(name)) settings.emplace(name, value);
  }
  settings = earlier.with_its_defaults(settings);
  RunRecord now = RunRecord::describe(settings, recorded_values(parse_settings(settings)));
  now.fingerprints = earlier.fingerprints;
  now.continue_from(earlier, found.position.step, folder);
}

Inputs checkpoint_seeds() {
  Inputs seeds;
  for (const std::string stored : kStoredCheckpoints) {
    Json state = Json::parse(fixture(stored + "state.json"));
    state.erase("checksum");
    state["step"] = 1;
    state["files"] = {{"empty", Checksum().hex()}};
    Json record = Json::parse(fixture(stored + RunRecord::kFile));
    record["changes"].push_back(
        {{"after_step", 1}, {"setting", "steps"}, {"from", "4"}, {"to", "8"}});
    seeds.push_back(joined(state.dump(), record.dump()));
  }
  return seeds;
}

void read_metrics(std::string_view input, const Path& folder) {
  expect(!History::read(put(folder / "metrics.jsonl", input)).series.at("loss").windows().empty());
}

Inputs metrics_seeds() {
  return {fixture("run-v1/out/metrics.jsonl"), fixture("router-v1/out/metrics.jsonl"),
          fixture("lora-v1/run/metrics.jsonl")};
}

constexpr std::array<Harness, 10> kHarnesses{{{"safetensors", read_safetensors, safetensors_seeds},
                                              {"quantized", read_quantized, quantized_seeds},
                                              {"index", read_index, index_seeds},
                                              {"tokens", read_tokens, token_seeds},
                                              {"config", read_model_config, config_seeds},
                                              {"adapter", read_adapter, adapter_seeds},
                                              {"tokenizer", read_tokenizer_files, tokenizer_seeds},
                                              {"run_file", read_run_file, run_file_seeds},
                                              {"checkpoint", read_checkpoint, checkpoint_seeds},
                                              {"metrics", read_metrics, metrics_seeds}}};

}  // namespace

std::string Harness::refusal_of(std::string_view input, const Path& folder) const {
  std::filesystem::create_directories(folder);
  std::string refusal;
  try {
    read(input, folder);
  } catch (const InputError& error) {
    refusal = error.what();
    expect(!refusal.empty());
  }
  std::filesystem::remove_all(folder);
  return refusal;
}

std::span<const Harness> harnesses() { return kHarnesses; }

}  // namespace turnout::testing
