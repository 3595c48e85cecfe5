#include <cstdio>
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>

#include "cli/commands.h"
#include "cli/console.h"
#include "cli/rank_launch.h"
#include "core/files.h"
#include "core/log.h"
#include "jobs/infer_job.h"
#include "jobs/tables/common.h"
#include "settings/sampling.h"
#include "text/unicode.h"

namespace ferrule::cli {
namespace {

using settings::Takes;
using enum settings::PeerFlag::Answer;

void add_sampling_settings(settings::Table& table, SamplingOptions& sampling) {
  table.group("Sampling (defaults come from generation_config.json)");
  settings::for_each_sampling_setting(
      sampling, [&](const auto& setting, auto& field) { add_sampling_setting(table, setting, field); });
  const Sampling fallback;
  settings::for_each_sampling_setting(fallback, [&](const auto& setting, auto value) {
    table.at(settings::flag_of_key(setting.key)).by_default(format_text("{}", value));
  });
  table.choice("--mode", {"auto", "thinking-general", "thinking-coding", "instruct-general", "instruct-reasoning"},
               sampling.preset, "A preset for the above");
}

void add_peer_flags(settings::Table& table) {
  constexpr const char* kOnlyEightBits = "the KV cache has one quantized format; use --kv-quant 8";
  table.action("--no-kv-quant", "Overrides --kv-quant", [] {});
  table.peers({
      {{"--compiled", "--metal-sampler", "--minimal", "--ane", "--ane-real-time"},
       Takes::Nothing,
       Notice,
       "it concerns Apple hardware"},
      {{"--backend", "--ane-max-seq-len"}, Takes::Value, Notice, "it concerns Apple hardware"},
      {{"--stream"}, Takes::Nothing, Notice, "text is always streamed"},
      {{"--show-thinking"}, Takes::Nothing, Notice, "thinking is shown unless --hide-thinking is given"},
      {{"--draft-model"}, Takes::Value, Notice, "there is no speculative decoding"},
      {{"--kv-group-size", "--kv-k-bits", "--kv-v-bits", "--kv-turboquant-preset", "--kv-quant-preset"},
       Takes::Value,
       Refusal,
       kOnlyEightBits,
       {"0"}},
      {{"--kv-turboquant", "--kv-qjl"}, Takes::Nothing, Refusal, kOnlyEightBits},
      {{"--fp8"}, Takes::Nothing, Refusal, "use --quantize mxfp8 or affine8"},
      {{"--experts-dir"}, Takes::Value, Refusal, "experts are read from the checkpoint itself"},
      {{"--benchmark", "--profile-layers"}, Takes::Nothing, Refusal, "use ferrule bench"},
      {{"--benchmark-iters", "--benchmark-prompt-tokens", "--profile-output"},
       Takes::Value,
       Refusal,
       "use ferrule bench"},
  });
}

const char* finish_reason(std::optional<Ending> ending) {
  if (!ending) return "interrupted";
  return ending == Ending::StopToken ? "stop" : ending == Ending::Repetition ? "repetition" : "length";
}

// For each decoded token.
Json expert_figures(const Answer& answer) {
  const auto each = [&](auto total) {
    return static_cast<double>(total) / static_cast<double>(std::max<int64_t>(answer.expert_tokens, 1));
  };
  const ExpertCounts& counts = answer.experts.value();
  return {{"device_hits", each(counts.device_hits)},    {"memory_hits", each(counts.memory_hits)},
          {"disk_misses", each(counts.disk_misses)},    {"prefetched", each(counts.prefetched)},
          {"bytes_read", each(counts.bytes_read)},      {"bytes_uploaded", each(counts.bytes_uploaded)},
          {"stall_seconds", each(counts.stall_seconds)}};
}

Json as_json(const Answer& answer) {
  const Generation& generation = answer.generation;
  Json figures = {{"text", answer.text},
                  {"prompt_ids", answer.prompt_ids},
                  {"token_ids", generation.tokens},
                  {"logprobs", generation.log_probs},
                  {"finish_reason", finish_reason(generation.ending)},
                  {"load_seconds", answer.load_seconds},
                  {"prefill_tokens_per_s", generation.prefill_speed()},
                  {"decode_tokens_per_s", generation.decode_speed()}};
  if (answer.experts) figures["experts_per_token"] = expert_figures(answer);
  return figures;
}

Answer answer_aloud(InferJob& job, const std::string& message, bool json) {
  Answer answer = job.answer(message, json ? InferJob::TextSink() : print);
  if (!json) print("\n");
  const Generation& generation = answer.generation;
  if (generation.ending == Ending::MaxTokens) notice("The answer reached --max-tokens.");
  if (generation.ending == Ending::ContextFull) notice("The answer filled the context; --max-context sets its size.");
  if (generation.ending == Ending::Repetition) notice("The answer was stopped, since it repeats itself.");
  return answer;
}

void converse(InferJob& job, bool json) {
  job.load();
  const bool typed = os::is_terminal(os::Console::Input);
  if (typed)
    notice("Type a message. /reset forgets the conversation, Ctrl-C stops an answer, and Ctrl-D or /exit ends.");
  Json turns = Json::array();
  for (std::string line;;) {
    if (typed) std::fputs("> ", stderr);
    const bool ended = os::stop_requested() || !std::getline(std::cin, line);
    if (os::stop_requested()) throw Interrupted("stopped");
    if (line.ends_with('\r')) line.pop_back();
    if (ended || line == "/exit" || line == "/quit") break;
    if (line == "/reset") job.forget_history();
    if (line == "/reset" || line.empty()) continue;
    try {
      turns.push_back(as_json(answer_aloud(job, line, json)));
    } catch (const InputError& error) {
      if (!typed) throw;
      notice("{}. /reset forgets the conversation.", error.what());
    }
    if (typed) os::clear_stop_request();
  }
  if (json) print_json({{"turns", turns}});
}

// An editor's byte order mark and its kind of line ends are no part of the prompt.
std::string read_prompt(const std::string& path) {
  const std::string bytes = read_file(path == "-" ? "/dev/stdin" : path);
  return text::replaced(text::replaced(text::without_byte_order_mark(bytes), "\r\n", "\n"), "\r", "\n");
}

}  // namespace

void infer(Invocation& call) {
  settings::Table table;
  InferOptions options;
  std::string prompt_file;
  add_model_settings(table, options.model);
  call.prepare(options.model);
  table.at("--seed").by_default("a new one each time");
  RankOptions ranks;
  add_rank_settings(table, ranks, RankUse::Pipeline, call.plan_only);
  table.group("Prompt and answer");
  table.text("-p,--prompt", "TEXT", options.prompt, "Without a prompt, chat on standard input");
  table.text("--prompt-file", "FILE", prompt_file, "Read the prompt from a file; - is standard input");
  table.toggle("--chat", options.chat,
               "Put the prompt through the chat template, as do --chat-template and the next three");
  table.text("--system", "TEXT", options.system, "The system message");
  table.text("--tools", "FILE", options.tools_file, "Tools in OpenAI's JSON format");
  table.toggle("--no-thinking", options.thinking, "Tell the template enable_thinking=false", false);
  table.toggle("--hide-thinking", options.hide_thinking, "Leave the reasoning out of the text");
  table.integer("--max-tokens", options.max_tokens, kAnswerTokensRange, "The longest answer");
  table.toggle("--ignore-eos", options.ignore_eos, "Go on past stop tokens");
  table.toggle("--detect-repetition", options.detect_repetition, "Stop an answer that loops");
  table.toggle("--approximate-experts", options.model.approximate_experts,
               "Changes the output: shared experts that were trained for it stand in for one that is on disk");
  add_cache_setting(table, options.quantize_cache);
  add_sampling_settings(table, options.sampling);
  add_peer_flags(table);
  if (!call.parse(table)) return;
  settings::require(options.model.model, "--model");
  if (options.prompt && !prompt_file.empty()) throw InputError("give either --prompt or --prompt-file, not both");
  if (table.given("--no-kv-quant")) options.quantize_cache = false;
  table.check();
  options.chat = options.chat || !options.model.chat_template.empty();
  if (RankLaunch{call, table, ranks, RankUse::Pipeline, options.model}.run_elsewhere()) return;
  if (!prompt_file.empty()) options.prompt = read_prompt(prompt_file);
  // Random weights come from the seed too, and must be the same in every command.
  if (!table.given("--seed") && !options.model.random_weights) options.model.seed = std::random_device()();

  InferJob job(options);
  if (call.plan_only) {
    const int64_t longest_context = job.longest_fitting_context();
    print_plan(job.plan(), call.json, longest_context);
  } else if (!options.prompt) {
    converse(job, call.json);
  } else {
    const Answer answer = answer_aloud(job, *options.prompt, call.json);
    const Generation& generation = answer.generation;
    if (!generation.ending) throw Interrupted("stopped after {} tokens", generation.tokens.size());
    notice("Prompt: {} tokens at {:.0f} tokens/s. Answer: {} tokens at {:.1f} tokens/s.", answer.prompt_ids.size(),
           generation.prefill_speed(), generation.tokens.size(), generation.decode_speed());
    if (answer.experts) {
      const Json each = expert_figures(answer);
      const auto figure = [&](const char* name) { return each[name].get<double>(); };
      notice(
          "Experts for each token: {:.1f} on the device, {:.1f} in RAM beside it, {:.1f} from disk ({}); {:.1f} ms of "
          "waiting.",
          figure("device_hits"), figure("memory_hits"), figure("disk_misses"),
          format_bytes(static_cast<size_t>(figure("bytes_read"))), 1000 * figure("stall_seconds"));
    }
    if (call.json) print_json(as_json(answer));
  }
}

}  // namespace ferrule::cli
