#include <fmt/format.h>

#include <CLI/CLI.hpp>

#include "cli/commands.h"
#include "cli/setting_arguments.h"
#include "core/error.h"
#include "io/codecs.h"
#include "io/text.h"

namespace turnout::cli {
namespace {

// Settings are parsed from their own table, which the run file and the library share.
CLI::App* add_verb_with_settings(CLI::App& app, const char* name, const char* description) {
  return app.add_subcommand(name, description)->allow_extras();
}

CLI::App* add_plan(CLI::App& app, PlanRequest& request) {
  CLI::App* verb = add_verb_with_settings(app, "plan", "Show a run's sharding, memory and traffic");
  const auto add = [verb](const std::string& name, const Codec& codec, const std::string& help) {
    const auto read = [=](const std::string& text) {
      const std::string expected = codec.read(text);
      require(expected.empty(), "{} is '{:.80}'; it must be {}", name, text, expected);
    };
    verb->add_option_function<std::string>(name, read, help);
  };
  add("--ranks", codec::whole(request.ranks, 1, 1 << 20), "By default, the fewest for the mesh");
  add("--link", codec::speed(request.speeds.link_bytes), "What a rank sends a second [100Gbit]");
  add("--gflops", codec::positive(request.speeds.gflops), "What a rank computes a second [1000]");
  add("--svg", codec::path(request.drawing), "Draw the schedule in this file");
  verb->add_flag("--json", request.as_json, "Print the plan as JSON");
  return verb;
}

CLI::App* add_generate(CLI::App& app, GenerateOptions& options) {
  CLI::App* verb = app.add_subcommand("generate", "Continue a prompt");
  verb->option_defaults()->always_capture_default();
  verb->add_option("model,--model", options.model, "A Hugging Face folder, or a run's")->required();
  verb->add_option("--prompt", options.prompt, "Text, for a model that reads bytes");
  verb->add_option("--prompt_ids,--prompt-ids", options.prompt_ids, "Token ids, as 1,2,3")
      ->delimiter(',');
  verb->add_option("--tokens", options.tokens, "How many to make");
  verb->add_option("--temperature", options.temperature, "0 takes the likeliest token");
  verb->add_option("--top_k,--top-k", options.top_k, "Sample from the likeliest k; 0: from all");
  verb->add_option("--seed", options.seed, "Decides the sample");
  verb->add_option("--precision", options.precision, "bf16 or f32");
  verb->add_option("--threads", options.threads, "0: every usable core");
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
  const auto near = nearest_word(word.substr(0, word.find('=')), views);
  return fmt::format("unknown {} '{}'; {}",
                     word.starts_with('-') || has_verb ? "option" : "command", word,
                     near ? fmt::format("did you mean '{}'?", *near) : "see --help");
}

int run(int argc, char** argv) {
  CLI::App app("Trains Mixture-of-Experts language models.", "turnout");
  app.set_version_flag("--version", std::string(version()));
  app.require_subcommand(0, 1);
  const CLI::App* train = add_verb_with_settings(app, "train", "Train a model, or resume a run");
  PlanRequest plan_request;
  const CLI::App* plan = add_plan(app, plan_request);
  CLI::App* eval = add_verb_with_settings(app, "eval", "Score a trained model on data");
  bool as_json = false;
  eval->add_flag("--json", as_json, "Print the result as JSON");
  GenerateOptions generate_options;
  const CLI::App* generate = add_generate(app, generate_options);
  const CLI::App* info = app.add_subcommand("info", "Show the kernel, threads and back ends");

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
    if (*train || *plan || *eval) fmt::print("\n{}", describe_settings());
    return kDone;
  } catch (const CLI::ParseError& error) {
    const bool has_extras = !app.remaining(true).empty();
    throw InputError(has_extras ? explain_extras(app) : error.what() + std::string("; see --help"));
  }
  if (*train) return run_train(settings_from(train->remaining()));
  if (*plan) return run_plan(settings_from(plan->remaining()), plan_request);
  if (*eval) return run_eval(settings_from(with_folder_as_model(eval->remaining())), as_json);
  if (*generate) return run_generate(generate_options);
  if (*info) return run_info();
  throw InputError("give a command: train, plan, eval, generate or info; see --help");
}

}  // namespace
}  // namespace turnout::cli

int main(int argc, char** argv) {
  using namespace turnout::cli;
  try {
    return run(argc, argv);
  } catch (const turnout::InputError& error) {
    return fail(error, kBadInput);
  } catch (const std::exception& error) {
    return fail(error, kFailed);
  }
}
