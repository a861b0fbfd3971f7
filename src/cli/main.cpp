#include <fmt/ranges.h>

#include <CLI/CLI.hpp>

#include "cli/commands.h"
#include "cli/progress.h"
#include "cli/setting_arguments.h"
#include "comm/world.h"
#include "core/error.h"
#include "io/codecs.h"
#include "io/text.h"

namespace turnout::cli {
namespace {

// Settings are parsed from their own table, which the run file and the library share.
CLI::App* add_verb_with_settings(CLI::App& app, const char* name, const char* description) {
  return app.add_subcommand(name, description)->allow_extras();
}

// Adds an option that is parsed, and refused, as a setting is.
CLI::Option* add_typed(CLI::App* verb, const std::string& names, const Codec& codec,
                       const std::string& help) {
  const auto read = [=](const std::string& text) {
    codec.read_or_refuse(names.substr(0, names.find(',')), text);
  };
  return verb->add_option_function<std::string>(names, read, help);
}

CLI::App* add_plan(CLI::App& app, PlanRequest& request) {
  CLI::App* verb =
      add_verb_with_settings(app, "plan", "Choose a run's layout, and show its memory and speed");
  add_typed(verb, "--ranks", codec::integer(request.ranks, 1, 1 << 20),
            "By default, the fewest for the mesh");
  add_typed(verb, "--tokens", codec::positive(request.tokens),
            "In the whole run, as 15e12; by default what its steps make");
  add_typed(verb, "--svg", codec::path(request.drawing), "Draw the schedule in this file");
  verb->add_flag("--json", request.as_json, "Print the plan as JSON");
  return verb;
}

CLI::App* add_eval(CLI::App& app, EvalRequest& request) {
  CLI::App* verb = add_verb_with_settings(app, "eval", "Score a trained model on data");
  verb->add_flag("--json", request.as_json, "Print the result as JSON");
  verb->add_flag("--exact_match,--exact-match", request.exact_match,
                 "Also generate each last reply, and compare it");
  add_typed(verb, "--tokens", codec::integer(request.tokens, 1),
            "The most in such a reply [about twice the data's]");
  return verb;
}

CLI::App* add_generate(CLI::App& app, GenerateRequest& request) {
  GenerateOptions& options = request.options;
  CLI::App* verb =
      app.add_subcommand("generate", "Continue a prompt, answer a file of them, or chat");
  verb->footer("A default with a * yields to the model's generation_config.json.");
  verb->option_defaults()->always_capture_default();
  verb->add_option("model,--model", options.model, "A Hugging Face folder or id, or a run's folder")
      ->required();
  verb->add_option("--prompt", options.prompt, "Text to continue; by default, what is piped in");
  add_typed(verb, "--prompts", codec::path(request.prompts),
            "Answer each record of a file, as JSON lines; - reads JSON lines from standard input");
  add_typed(verb, "--columns", codec::strings(request.columns),
            "Fields to read, as in prompt=question");
  verb->add_flag("--chat", options.chat,
                 "Reply through the chat template; with no prompt, chat on the terminal");
  verb->add_option("--system", options.system, "A system message; it implies --chat");
  verb->add_option("--thinking", options.thinking,
                   "With --chat: true or false, as enable_thinking [the template's default]");
  verb->add_option("--prompt_ids,--prompt-ids", options.prompt_ids, "Token ids, as 1,2,3")
      ->delimiter(',');
  add_typed(verb, "--tokens", codec::integer(options.tokens, 0), "The most to make [256*]");
  add_typed(verb, "--temperature", codec::real(options.temperature, 0),
            "0 takes the likeliest token [0.8*]");
  add_typed(verb, "--top_k,--top-k", codec::integer(options.top_k, 0),
            "Sample from the likeliest k; 0: from all [40*]");
  add_typed(verb, "--top_p,--top-p", codec::real(options.top_p, 0),
            "Sample from the fewest that have this much probability [1*]");
  add_typed(verb, "--min_p,--min-p", codec::real(options.min_p, 0),
            "Drop tokens below this fraction of the likeliest one's probability [0*]");
  add_typed(verb, "--repetition_penalty,--repetition-penalty",
            codec::real(options.repetition_penalty, 0),
            "Above 1, tokens that have come are less likely [1*]");
  verb->add_option("--batch", options.batch, "The most replies to generate at once");
  add_typed(verb, "--max_len,--max-len", codec::integer(request.max_len, 1),
            "The tokens that a chat on the terminal has room for [8192]");
  verb->add_option("--seed", options.seed, "Decides the sample");
  verb->add_option("--precision", options.precision, "bf16 or f32");
  verb->add_option("--device", options.device, "auto, cpu, cuda or cuda:N");
  verb->add_option("--experts_device,--experts-device", options.experts_device,
                   "Beside a GPU: auto, cpu or same");
  verb->add_option("--quantize", options.quantize,
                   "none, 8bit or 4bit, for the routed experts; by default as in the run");
  verb->add_option("--threads", options.threads, "0: every usable core");
  return verb;
}

CLI::App* add_prepare(CLI::App& app, PrepareRequest& request) {
  CLI::App* verb = add_verb_with_settings(app, "prepare", "Tokenise a run's data, and show it");
  add_typed(verb, "--show", codec::integer(request.samples, 0),
            "Print so many samples, with what is trained marked");
  add_typed(verb, "--to", codec::path(request.folder), "Also put the token files in this folder");
  return verb;
}

struct ConversionArguments {
  std::string model, out;
  std::optional<StoredType> type;

  CLI::App* add_verb(CLI::App& app, const char* name, const char* description, const char* source) {
    CLI::App* verb = app.add_subcommand(name, description);
    add_typed(verb, "model,--model", codec::path(model), source)->required();
    add_typed(verb, "--out", codec::path(out), "A new folder");
    add_typed(verb, "--save_dtype,--save-dtype", codec::stored_type(type),
              "bf16, f16 or f32; by default the source's");
    return verb;
  }

  Destination destination() const { return {out, type}; }
};

CLI::App* add_export(CLI::App& app, ConversionArguments& arguments, std::optional<Server>& server) {
  CLI::App* verb = arguments.add_verb(app, "export",
                                      "Merge an adapter into its base, or convert it for a server",
                                      "A run's folder, a checkpoint, or an adapter");
  CLI::Option* adapter = verb->add_flag_callback(
      "--adapter", [&] { server = server.value_or(Server::vllm); },
      "Write the adapter alone, in the form that servers load");
  add_typed(verb, "--server", server_codec(server), "vllm, sglang or llama.cpp [vllm]")
      ->needs(adapter);
  return verb;
}

CLI::App* add_upcycle(CLI::App& app, ConversionArguments& arguments, Upcycling& options) {
  CLI::App* verb =
      arguments.add_verb(app, "upcycle", "Make a dense model an MoE with the same logits",
                         "A Hugging Face folder or id");
  verb->get_option("--out")->required();
  add_typed(verb, "--experts", codec::integer(options.experts, 2, 1 << 16),
            "Copies of each MLP [8]");
  add_typed(verb, "--top_k,--top-k", codec::integer(options.top_k, 1, 1 << 16),
            "Experts for each token [2]");
  add_typed(verb, "--every", codec::integer(options.every, 1), "Convert one layer in so many [1]");
  add_typed(verb, "--seed", codec::integer(options.seed, 0), "Decides the routers' weights [0]");
  return verb;
}

CLI::App* add_bench(CLI::App& app, BenchRequest& request) {
  CLI::App* verb =
      app.add_subcommand("bench", "Time the expert layer beside this machine's ceiling");
  verb->add_option("shapes", request.shapes,
                   "Each a name, or tokens,hidden,width,experts,top_k [" + shape_names() + "]");
  add_typed(verb, "--load", codec::choice(request.load, {"even", "skewed", "hot"}),
            "even, skewed, or hot: one expert gets every token [skewed]");
  add_typed(verb, "--precision", codec::float_type(request.precision), "bf16 or f32 [bf16]");
  add_typed(verb, "--lora_rank,--lora-rank", codec::integer(request.lora_rank, 0, 1024),
            "Freeze the weights, and train adapters of this rank [0]");
  add_typed(verb, "--quantize",
            codec::one_of<QuantFormat>(request.quantize,
                                       {{"8bit", kQuantized8Bit}, {"4bit", kQuantized4Bit}}),
            "8bit or 4bit, for frozen weights");
  add_typed(verb, "--threads", codec::integer(request.threads, 0, 4096),
            "0: every usable core [0]");
  verb->add_flag("--scaling", request.scaling,
                 "Instead, time a whole training step on 1, 2, 4 and more threads")
      ->excludes("shapes", "--load", "--lora_rank", "--quantize");
  return verb;
}

CLI::App* add_check(CLI::App& app, CheckRequest& request) {
  CLI::App* verb =
      app.add_subcommand("check", "Check a GPU's kernels against the CPU's, or time them");
  verb->add_option("cases", request.cases, "By default, all of them");
  add_typed(verb, "--shape", codec::choice(request.shape, check_shape_names()),
            fmt::format("{} [{}]", fmt::join(check_shape_names(), ", "), request.shape));
  add_typed(verb, "--device", device_codec(request.device), "cuda or cuda:N [cuda]");
  add_typed(verb, "--precision", codec::float_type(request.precision), "bf16 or f32 [bf16]");
  add_typed(verb, "--lora_rank,--lora-rank", codec::integer(request.lora_rank, 0, 1024),
            "With adapters of this rank [0]");
  verb->add_flag("--list", request.lists, "Only name the cases");
  CLI::Option* time =
      verb->add_flag("--time", request.times, "Time them at full size, beside their rooflines");
  add_typed(verb, "--tokens", codec::integer(request.tokens, 1, 1 << 20), "To time them on [16384]")
      ->needs(time);
  verb->add_flag("--json", request.as_json, "Print each line as JSON");
  return verb;
}

// Names the nearest verb or option for the first word that was not expected.
std::string explain_extras(const CLI::App& app) {
  const bool has_verb = !app.get_subcommands().empty();
  const CLI::App& verb = has_verb ? *app.get_subcommands().front() : app;
  const std::string word = app.remaining(true).front();
  std::vector<std::string> names;
  for (const CLI::App* other : verb.get_subcommands({})) names.push_back(other->get_name());
  for (const CLI::Option* option : verb.get_options()) names.push_back(option->get_name());
  const std::vector<std::string_view> views(names.begin(), names.end());
  // transformers' and vLLM's names for options of generate, which spelling would not lead to.
  const std::map<std::string, std::string_view> theirs{
      {"--max_new_tokens", "--tokens"}, {"--max_tokens", "--tokens"},
      {"--max_length", "--tokens"},     {"--do_sample", "--temperature"},
      {"--batch_size", "--batch"},      {"--load_in_4bit", "--quantize"},
      {"--load_in_8bit", "--quantize"}};
  const std::string name = word.substr(0, word.find('='));
  const auto near = verb.get_name() == "generate" && theirs.contains(name)
                        ? theirs.at(name)
                        : nearest_word(name, views);
  return fmt::format("unknown {} '{}'; {}",
                     word.starts_with('-') || has_verb ? "option" : "command", word,
                     near ? fmt::format("did you mean '{}'?", *near) : "see --help");
}

Settings settings_of_ranks(const std::vector<std::string>& arguments) try {
  return settings_from(arguments);
} catch (const InputError&) {
  rethrow_on_every_rank();
}

int run(int argc, char** argv) {
  CLI::App app("Trains Mixture-of-Experts language models.", "turnout");
  app.set_version_flag("--version", std::string(version()));
  app.require_subcommand(0, 1);
  const CLI::App* train = add_verb_with_settings(app, "train", "Train a model, or resume a run");
  PlanRequest plan_request;
  const CLI::App* plan = add_plan(app, plan_request);
  EvalRequest eval_request;
  const CLI::App* eval = add_eval(app, eval_request);
  GenerateRequest generate_request;
  const CLI::App* generate = add_generate(app, generate_request);
  PrepareRequest prepare_request;
  const CLI::App* prepare = add_prepare(app, prepare_request);
  ConversionArguments conversion;
  std::optional<Server> server;
  const CLI::App* merge = add_export(app, conversion, server);
  Upcycling upcycling;
  const CLI::App* upcycle = add_upcycle(app, conversion, upcycling);
  std::vector<std::string> run_folders;
  std::string page;
  CLI::App* report = app.add_subcommand("report", "Write a web page about a run, or compare runs");
  report->add_option("run", run_folders, "Each run's folder")->required();
  add_typed(report, "--out", codec::path(page),
            "By default, report.html in that folder, or comparison.html in the first");
  BenchRequest bench_request;
  const CLI::App* bench = add_bench(app, bench_request);
  CheckRequest check_request;
  const CLI::App* check = add_check(app, check_request);
  const CLI::App* info = app.add_subcommand("info", "Show the kernel, threads and back ends");

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
    if (*train || *plan || *eval || *prepare) fmt::print("\n{}", describe_settings());
    return kDone;
  } catch (const CLI::ParseError& error) {
    const bool has_extras = !app.remaining(true).empty();
    throw InputError(has_extras ? explain_extras(app) : error.what() + std::string("; see --help"));
  }
  const ProgressBars bars;
  if (*train) return run_train(settings_of_ranks(train->remaining()));
  if (*plan) return run_plan(settings_from(plan->remaining()), plan_request);
  if (*eval)
    return run_eval(settings_of_ranks(with_folder_as_model(eval->remaining())), eval_request);
  if (*generate) return run_generate(generate_request);
  if (*prepare) return run_prepare(settings_from(prepare->remaining()), prepare_request);
  if (*merge) return run_export(conversion.model, server, conversion.destination());
  if (*upcycle) return run_upcycle(conversion.model, upcycling, conversion.destination());
  if (*report) return run_report({run_folders.begin(), run_folders.end()}, page);
  if (*bench) return run_bench(bench_request);
  if (*check) return run_check(check_request);
  if (*info) return run_info();
  throw InputError(
      "give a command: train, plan, eval, generate, prepare, export, upcycle, report, bench, "
      "check or info; see --help");
}

}  // namespace
}  // namespace turnout::cli

int main(int argc, char** argv) try {
  using namespace turnout::cli;
  try {
    return run(argc, argv);
  } catch (const turnout::InputError& error) {
    return fail(error, kBadInput);
  } catch (const std::exception& error) {
    return fail(error, kFailed);
  }
} catch (...) {
  return turnout::cli::kFailed;  // Not even the error could be printed.
}
