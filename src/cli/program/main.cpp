#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <string_view>
#include <vector>

#include "cli/commands.h"
#include "cli/console.h"
#include "core/log.h"
#include "core/log_relay.h"
#include "core/os.h"
#include "core/os_files.h"
#include "ranks/host_check.h"
#include "ranks/member.h"
#include "train/stage.h"

namespace ferrule::cli {
namespace {

struct Command {
  std::string_view name;
  void (*run)(Invocation&);
  bool can_be_planned;
  std::string_view summary;
};

template <Stage Which>
constexpr Command training(std::string_view summary) {
  return {name_of(Which), [](Invocation& call) { train_stage(call, Which); }, true, summary};
}

constexpr std::array kCommands = {
    training<Stage::Supervised>("Fine-tune a model, with LoRA or in full"),
    training<Stage::Pretraining>("Train a new model on plain text"),
    training<Stage::Dpo>("Train on preferences, against the starting model"),
    training<Stage::Orpo>("Train on preferences, without a reference"),
    training<Stage::Distillation>("Train towards a teacher's distributions"),
    training<Stage::Grpo>("Train on the model's own samples, by their rewards"),
    Command{"run", run, false, "Run a recipe's stages, and go on where they stopped"},
    Command{"infer", infer, true, "Generate text, or chat if there is no prompt"},
    Command{"serve", serve, true, "Serve models over the OpenAI and Anthropic APIs"},
    Command{"eval", eval, true, "Measure loss and perplexity on a data set"},
    Command{"tokenizer", tokenizer, false, "Encode text, render a chat request, or train a new tokenizer"},
    Command{"dataset", dataset, false, "Validate, measure, preview or split a data set"},
    Command{"download", download, false, "Fetch a model into the Hugging Face cache"},
    Command{"convert", convert, false, "Write a model or adapter in another format, type or quantization"},
    Command{"fuse", fuse, false, "Merge an adapter into its model"},
    Command{"bench", bench, false, "Measure speed beside this machine's limits"},
    Command{"info", info, false, "Show devices, memory and versions; --check tests their kernels"},
    Command{"worker", worker, false, ""},  // which serve starts for each model
};

std::string usage() {
  std::string text = "Usage: ferrule COMMAND [FLAGS]\n\n";
  for (const Command& command : kCommands) {
    if (!command.summary.empty()) text += format_text("  {:<11}{}\n", command.name, command.summary);
  }
  return text +
         "  plan       Put before infer, serve, eval or a stage of training: show the memory and disk it would need\n\n"
         "ferrule COMMAND --help lists a command's flags.\n";
}

// Returns the exit status.
int dispatch(std::span<const std::string> arguments, Member* member) {
  const bool plan_only = !arguments.empty() && arguments.front() == "plan";
  std::vector<std::string> rest(arguments.begin() + (plan_only ? 1 : 0), arguments.end());
  // --json may also come before the command.
  if (rest.size() > 1 && rest[0] == "--json") std::swap(rest[0], rest[1]);
  if (rest.empty()) throw InputError("a command is needed\n\n{}", usage());
  const std::string& name = rest.front();
  if (name == "--help" || name == "-h" || name == "help") {
    print(usage());
    return 0;
  }
  if (name == "--version") {
    print("ferrule " FERRULE_VERSION "\n");
    return 0;
  }

  const auto* command = std::ranges::find(kCommands, name, &Command::name);
  if (command == kCommands.end()) throw InputError("there is no command '{}'\n\n{}", name, usage());
  if (plan_only && !command->can_be_planned)
    throw InputError("plan takes infer, serve, eval or a stage of training, not {}", name);
  Invocation call{.command = (plan_only ? "plan " : "") + name,
                  .summary = std::string(command->summary),
                  .arguments = std::span(rest).subspan(1),
                  .plan_only = plan_only,
                  .line = arguments,
                  .member = member};
  command->run(call);
  return call.stopped ? JobFailure::kStopped : call.failed ? JobFailure::kOther : 0;
}

void show_failure(std::span<const std::string> arguments, const JobFailure& failure) {
  notice("ferrule: {}", failure.message);
  // Looked for directly, since the failure may be that the flags do not parse.
  if (std::ranges::count(arguments, "--json") == 0) return;
  Json details = {{"message", failure.message}};
  if (failure.status == JobFailure::kDoesNotFit && failure.needed_bytes > 0)
    details.update({{"needed_bytes", failure.needed_bytes}, {"available_bytes", failure.available_bytes}});
  std::puts(json_text({{"error", details}}).c_str());
}

void run_as_rank(std::span<const std::string> arguments, LaunchedAs launched, bool supervised) {
  const auto show = [arguments](const JobFailure& failure) {
    route_notices_around_progress();
    show_failure(arguments, failure);
    std::fflush(stdout);
  };
  Member member(launched, supervised, {show, std::_Exit, std::exit});
  try {
    member.join();
    dispatch(supervised ? member.arguments() : arguments, &member);
    clear_progress();
    member.finish({});
  } catch (const GroupEnded&) {
    member.finish({});
  } catch (const std::exception& error) {
    clear_progress();
    member.finish(JobFailure::of(error));
  }
}

// Under a launcher of the user's, these commands are one job unless they say --ranks 1.
bool joins_launched_ranks(std::span<const std::string> arguments) {
  const auto word = std::ranges::find_if(arguments, [](const auto& own) { return own != "plan" && own != "--json"; });
  const auto* command = word == arguments.end() ? kCommands.end() : std::ranges::find(kCommands, *word, &Command::name);
  return command != kCommands.end() && command->can_be_planned && command->name != "eval" &&
         std::ranges::count(arguments, "--ranks=1") == 0 && !std::ranges::search(arguments, std::array{"--ranks", "1"});
}

int run_program(std::span<const std::string> arguments) {
  os::fill_closed_streams();
  os::catch_stop_signals();
  os::ignore_write_signals();
  route_notices_around_progress();
  try {
    const auto launched = LaunchedAs::from_environment();
    if (std::ranges::equal(arguments, std::array{"rank", "--describe"})) {
      print(describe_host() + '\n');
      return 0;
    }
    const bool supervised = std::ranges::equal(arguments, std::array{"rank", "--supervised"});
    if (launched && (supervised || (launched->size > 1 && joins_launched_ranks(arguments))))
      run_as_rank(arguments, *launched, supervised);
    const int status = dispatch(arguments, nullptr);
    clear_progress();
    return status;
  } catch (const std::exception& error) {
    const JobFailure failure = JobFailure::of(error);
    show_failure(arguments, failure);
    return failure.status;
  }
}

}  // namespace
}  // namespace ferrule::cli

int main(int count, char** values) {
  try {
    const int status = ferrule::cli::run_program(std::vector<std::string>(values + 1, values + count));
    ferrule::os::flush_log_relay();
    return status;
  } catch (...) {
    // Even reporting a failure can fail, for lack of memory.
    std::fputs("ferrule: failed, and could not say why\n", stderr);
    return 1;
  }
}
