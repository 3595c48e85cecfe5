#include <cstdio>
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>

#include "cli/console.h"
#include "cli/rank_flags.h"
#include "cli/shared_flags.h"
#include "core/files.h"
#include "core/log.h"
#include "engine/infer_job.h"
#include "text/unicode.h"

namespace ferrule::cli {
namespace {

using Takes = Flags::Takes;

void add_sampling_flags(Flags& flags, SamplingOptions& sampling) {
  constexpr Flags::Range kPenalty = {-1000, 1000};
  flags.group("Sampling (defaults come from generation_config.json)");
  flags.number("--temperature", sampling.temperature, {0}, "0 always takes the likeliest token (0.7)");
  flags.integer("--top-k", sampling.top_k, {0}, "Keep this many tokens; 0 keeps all (20)");
  flags.number("--top-p", sampling.top_p, {0, 1}, "Keep the fewest tokens that have this probability (0.8)");
  flags.number("--min-p", sampling.min_p, {0, 1}, "Drop tokens below this share of the likeliest (0)");
  flags.number("--repetition-penalty", sampling.repetition_penalty, {.above_lowest = true},
               "Divides the logits of tokens seen so far (1)");
  flags.number("--frequency-penalty", sampling.frequency_penalty, kPenalty,
               "Subtracted for each time a token was generated (0)");
  flags.number("--presence-penalty", sampling.presence_penalty, kPenalty, "Subtracted once if it was (0)");
  flags.choice("--mode", {"auto", "thinking-general", "thinking-coding", "instruct-general", "instruct-reasoning"},
               "A preset for the above", [&](const std::string& preset) { sampling.preset = preset; });
}

void add_peer_flags(Flags& flags) {
  for (const char* name : {"--compiled", "--metal-sampler", "--minimal", "--ane", "--ane-real-time"}) {
    flags.without_effect(name, Takes::Nothing, "it concerns Apple hardware");
  }
  for (const char* name : {"--backend", "--ane-max-seq-len"})
    flags.without_effect(name, Takes::Value, "it concerns Apple hardware");
  flags.without_effect("--stream", Takes::Nothing, "text is always streamed");
  flags.without_effect("--show-thinking", Takes::Nothing, "thinking is shown unless --hide-thinking is given");
  flags.without_effect("--draft-model", Takes::Value, "there is no speculative decoding");
  flags.action("--no-kv-quant", "Overrides --kv-quant", [] {});
  constexpr const char* kOnlyEightBits = "the KV cache has one quantized format; use --kv-quant 8";
  for (const char* name :
       {"--kv-group-size", "--kv-k-bits", "--kv-v-bits", "--kv-turboquant-preset", "--kv-quant-preset"})
    flags.unsupported(name, Takes::Value, kOnlyEightBits, {"0"});
  for (const char* name : {"--kv-turboquant", "--kv-qjl"}) flags.unsupported(name, Takes::Nothing, kOnlyEightBits);
  flags.unsupported("--fp8", Takes::Nothing, "use --quantize mxfp8 or affine8");
  flags.unsupported("--experts-dir", Takes::Value, "experts are read from the checkpoint itself");
  for (const char* name : {"--benchmark", "--profile-layers"})
    flags.unsupported(name, Takes::Nothing, "use ferrule bench");
  for (const char* name : {"--benchmark-iters", "--benchmark-prompt-tokens", "--profile-output"}) {
    flags.unsupported(name, Takes::Value, "use ferrule bench");
  }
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
  Flags& flags = call.flags;
  InferOptions options;
  std::string prompt_file;
  add_model_flags(call, options.model);
  RankFlags ranks(call, options.model, RankFlags::Use::Pipeline);
  flags.group("Prompt and answer");
  flags.text("-p,--prompt", "TEXT", options.prompt, "Without a prompt, chat on standard input");
  flags.text("--prompt-file", "FILE", prompt_file, "Read the prompt from a file; - is standard input");
  flags.toggle("--chat", options.chat, "Put the prompt through the chat template, as do the next three");
  flags.text("--system", "TEXT", options.system, "The system message");
  flags.text("--tools", "FILE", options.tools_file, "Tools in OpenAI's JSON format");
  flags.toggle("--no-thinking", options.thinking, "Tell the template enable_thinking=false", false);
  flags.toggle("--hide-thinking", options.hide_thinking, "Leave <think>...</think> out of the text");
  flags.integer("--max-tokens", options.max_tokens, {kMinAnswerTokens}, "The longest answer (256)");
  flags.toggle("--ignore-eos", options.ignore_eos, "Go on past stop tokens");
  flags.toggle("--detect-repetition", options.detect_repetition, "Stop an answer that loops");
  flags.toggle("--approximate-experts", options.model.approximate_experts,
               "Changes the output: Chronos's shared experts stand in for one that is on disk");
  add_cache_flag(flags, options.quantize_cache);
  add_sampling_flags(flags, options.sampling);
  add_peer_flags(flags);
  if (!call.parse()) return;
  require(options.model.model, "--model");
  if (options.prompt && !prompt_file.empty()) throw InputError("give either --prompt or --prompt-file, not both");
  if (flags.given("--no-kv-quant")) options.quantize_cache = false;
  if (ranks.run_elsewhere()) return;
  if (!prompt_file.empty()) options.prompt = read_prompt(prompt_file);
  // Random weights come from the seed too, and must be the same in every command.
  if (!flags.given("--seed") && !options.model.random_weights) options.model.seed = std::random_device()();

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
