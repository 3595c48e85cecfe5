#include "text/reply/markup.h"

#include <algorithm>
#include <array>

#include "text/reply/harmony.h"
#include "text/reply/literals.h"

namespace ferrule::text {
namespace {

// In the order of ReasoningFormat.
constexpr std::array kReasoningMarks = {
    ReasoningMarks{kThinkOpen, kThinkClose, "<think>\n", "\n</think>\n\n"},
    ReasoningMarks{"<|channel>thought", "<channel|>", "<|channel>thought\n", "\n<channel|>"},
    ReasoningMarks{harmony::kAnalysis, harmony::kEnd, harmony::kAnalysis, harmony::kNextMessage},
};

constexpr std::array kMarkups = {
    Markup{.format = CallFormat::Gemma4,
           .name = "gemma4",
           .signature = "<|tool_call>",
           .block_open = "<|tool_call>",
           .name_open = "call:",
           .call_close = "<tool_call|>",
           .tokens = {kGemmaQuote, "<|channel>", "<channel|>"},
           .syntax = Syntax::Gemma,
           .adjoins_content = true,
           .stops = {"<turn|>", "<|tool_response>"},
           .call_start = "<|tool_call>call:"},
    Markup{.format = CallFormat::Harmony,
           .name = "harmony",
           .signature = "<|channel|>",
           .second_signature = "<|message|>",
           .stops = {"<|return|>", "<|call|>"},
           .call_start = "<|start|>assistant to=functions.",
           .preamble_open = "<|start|>assistant<|channel|>commentary<|message|>",
           .preamble_close = harmony::kEnd},
    Markup{.format = CallFormat::MiniMax,
           .name = "minimax",
           .signature = "<minimax:tool_call>",
           .block_open = "<minimax:tool_call>",
           .block_close = "</minimax:tool_call>",
           .name_open = "<invoke name=\"",
           .name_close = "\">",
           .call_close = "</invoke>",
           .key_open = "<parameter name=\"",
           .key_close = "\">",
           .value_close = "</parameter>"},
    Markup{.format = CallFormat::Glm,
           .name = "glm",
           .signature = "<arg_key>",
           .block_open = "<tool_call>",
           .call_close = "</tool_call>",
           .key_open = "<arg_key>",
           .key_close = "</arg_key>",
           .value_open = "<arg_value>",
           .value_close = "</arg_value>",
           .trims_content = true},
    Markup{.format = CallFormat::Qwen3Coder,
           .name = "qwen3_coder",
           .signature = "<parameter=",
           .block_open = "<tool_call>",
           .block_close = "</tool_call>",
           .name_open = "<function=",
           .name_close = ">",
           .call_close = "</function>",
           .key_open = "<parameter=",
           .key_close = ">",
           .value_close = "</parameter>",
           .trims_content = true,
           .pads_values = true},
    Markup{.format = CallFormat::Qwen3,
           .name = "qwen3",
           .signature = "<tool_call>",
           .block_open = "<tool_call>",
           .block_close = "</tool_call>",
           .arguments_key = "arguments"},
    Markup{.format = CallFormat::Llama3,
           .name = "llama3",
           .signature = "<|start_header_id|>ipython",
           .block_open = "<|python_tag|>",
           .arguments_key = "parameters",
           .trims_content = true},
    Markup{.format = CallFormat::Mistral,
           .name = "mistral",
           .signature = "[TOOL_CALLS]",
           .second_signature = "[ARGS]",
           .name_open = "[TOOL_CALLS]",
           .name_close = "[ARGS]",
           .names_outside = true,
           .tokens = {"[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"}},
    Markup{.format = CallFormat::MistralList,
           .name = "mistral_list",
           .signature = "[TOOL_CALLS]",
           .block_open = "[TOOL_CALLS]",
           .arguments_key = "arguments",
           .lists_calls = true},
    Markup{.format = CallFormat::DeepSeek3,
           .name = "deepseek_v3",
           .signature = "<｜tool▁sep｜>",
           .second_signature = "```json",
           .block_open = "<｜tool▁calls▁begin｜>",
           .block_close = "<｜tool▁calls▁end｜>",
           .name_open = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
           .name_close = "\n```json\n",
           .call_close = "\n```<｜tool▁call▁end｜>",
           .names_outside = true},
    Markup{.format = CallFormat::DeepSeek31,
           .name = "deepseek_v31",
           .signature = "<｜tool▁sep｜>",
           .block_open = "<｜tool▁calls▁begin｜>",
           .block_close = "<｜tool▁calls▁end｜>",
           .name_open = "<｜tool▁call▁begin｜>",
           .name_close = "<｜tool▁sep｜>",
           .call_close = "<｜tool▁call▁end｜>",
           .names_outside = true,
           .tokens = {"<｜tool▁call▁begin｜>", "<｜tool▁sep｜>"}},
    Markup{.format = CallFormat::Lfm2,
           .name = "lfm2",
           .signature = "<|tool_call_start|>",
           .other_signature = R"(else "") + "List of tools: )",
           .block_open = "<|tool_call_start|>",
           .block_close = "<|tool_call_end|>",
           .syntax = Syntax::Python,
           .adjoins_content = true},
    Markup{.format = CallFormat::None, .name = "none"},
};

}  // namespace

const ReasoningMarks& marks_of(ReasoningFormat format) { return kReasoningMarks.at(static_cast<size_t>(format)); }

std::string_view after_reasoning(std::string_view reply) {
  constexpr std::string_view kBody = "<|message|>";
  if (const size_t header = reply.rfind("<|channel|>final"); header != std::string_view::npos) {
    if (const size_t body = reply.find(kBody, header); body != std::string_view::npos)
      return reply.substr(body + kBody.size());
  }
  for (const std::string_view close : {marks_of(ReasoningFormat::Gemma4).close, kThinkClose}) {
    if (const size_t end = reply.rfind(close); end != std::string_view::npos) return reply.substr(end + close.size());
  }
  return reply;
}

std::span<const Markup> markups() { return kMarkups; }

const Markup& markup_of(CallFormat format) { return *std::ranges::find(kMarkups, format, &Markup::format); }

bool is_marker(std::string_view text) {
  const auto has_it = [&](const Markup& markup) {
    const std::array markers = {markup.block_open, markup.block_close, markup.call_close, markup.key_open,
                                markup.key_close,  markup.value_open,  markup.value_close};
    return std::ranges::count(markers, text) + std::ranges::count(markup.tokens, text) > 0;
  };
  return text == kThinkOpen || text == kThinkClose || (!text.empty() && std::ranges::any_of(kMarkups, has_it));
}

}  // namespace ferrule::text
