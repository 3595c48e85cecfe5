#include "server/chat.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/api_error.h"
#include "server/http/http_limits.h"
#include "server/prompt.h"
#include "server/prompt_ids.h"
#include "text/constraints.h"
#include "text/reply/harmony.h"

namespace ferrule::server {
namespace {

GrammarSource chat_grammar(const Chat& chat, const Json& tools, const Constraint& constraint, const ReplyShape& shape) {
  if (chat.tools.empty()) return grammar_of(constraint, shape);
  CallChoice choice{.name = chat.required_tool, .required = chat.call_required, .parallel = chat.parallel_calls};
  if (chat.call_required) return constrain_to_calls(tools, choice, shape);
  if (constraint.kind == Constraint::Kind::None) {
    return std::ranges::any_of(chat.tools, &Tool::strict) ? constrain_to_calls(tools, choice, shape) : GrammarSource();
  }
  if (constraint.kind != Constraint::Kind::Schema) {
    throw InputError("a regex, grammar or choice cannot be used with tools; use a JSON schema, or tool_choice none");
  }
  const Json schema = parse_json(constraint.text, "the schema");
  choice.answer_schema = &schema;
  return constrain_to_calls(tools, choice, shape);
}

// No stop token ends Harmony's system and developer messages, so the part that conversations share is found by the
// user's first header.
void mark_shared_start(Job& job) {
  const Prompt header = job.model->tokenizer->encode_continuation(text::harmony::kUser);
  for (Order& order : job.orders) {
    const auto& prompt = order.request.prompt;
    if (const auto found = std::ranges::search(prompt, header); !found.empty())
      order.request.shared_length = found.begin() - prompt.begin();
  }
}

}  // namespace

Chat start_chat(const Fields& body, const ServedModel& model) {
  Chat chat{.template_arguments = &body.object("chat_template_kwargs").json(),
            .thinking = body.flag("enable_thinking"),
            .thinking_budget = model.thinking_budget_tokens,
            .max_tool_result_tokens = model.max_tool_result_tokens};
  if (chat.template_arguments->size() > kMaxTemplateArguments) {
    body.refuse("chat_template_kwargs", format_text("may have at most {} entries", kMaxTemplateArguments));
  }
  for (const char* name : {"thinking_budget", "thinking_budget_tokens"}) {
    if (body.has(name)) chat.thinking_budget = body.integer(name, 0);
  }
  if (body.has("max_tool_result_tokens")) chat.max_tool_result_tokens = body.integer("max_tool_result_tokens", 1);
  return chat;
}

std::string read_content(const Fields& holder, const char* name, std::initializer_list<std::string_view> text_types,
                         Unseen unseen) {
  if (holder.is_text(name)) return holder.text(name);
  if (holder.has(name) && !holder.required(name).is_array()) holder.refuse(name, "must be a string or a list of parts");
  std::string content;
  for (const Fields& part : holder.objects(name)) append_line(content, read_part(part, text_types, unseen));
  return content;
}

std::string read_part(const Fields& part, std::initializer_list<std::string_view> text_types, Unseen unseen) {
  const std::string type = part.text_or("type", std::string(*text_types.begin()));
  if (std::ranges::count(text_types, type) > 0) return part.text(type == "refusal" ? "refusal" : "text");
  if (type == "tool_reference") return format_text("[The tool {} can now be used.]", part.text("tool_name"));
  const Fields source = type == "document" ? part.object("source") : part;
  if (type == "search_result" || (type == "document" && (source.has("content") || source.text_or("type") == "text"))) {
    std::string text;
    for (const char* label : {"title", "source", "context"}) {
      if (part.is_text(label)) append_line(text, part.text(label));
    }
    append_line(text, source.has("content") ? read_content(source, "content", {"text"}, unseen) : source.text("data"));
    return text;
  }
  if (unseen == Unseen::Refused) part.one_of("type", text_types);
  const bool is_image = type.find("image") != std::string::npos || type.find("screenshot") != std::string::npos;
  return format_text("[{} was here, which the model cannot see.]",
                     is_image ? "An image" : "Content of the type " + excerpt(type));
}

void allow_tools(Chat& chat, const std::vector<std::string>& names) {
  std::erase_if(chat.tools, [&](const Tool& tool) { return std::ranges::count(names, tool.name) == 0; });
}

Tool read_tool(const Fields& definition, const char* schema) {
  if (definition.text("name").empty()) definition.refuse("name", "must not be empty");
  return {.name = definition.text("name"),
          .description = definition.text_or("description"),
          .parameters = definition.has(schema) ? &definition.object(schema).json() : nullptr,
          .strict = definition.flag("strict").value_or(false)};
}

void set_tool_mode(Chat& chat, std::string_view mode) {
  if (mode == "none") chat.tools.clear();
  chat.call_required = mode == "required";
}

void require_tool(Chat& chat, const std::string& name) {
  if (std::ranges::find(chat.tools, name, &Tool::name) == chat.tools.end()) {
    throw InputError("'tool_choice' names {}, which is not among the tools", excerpt(name));
  }
  chat.call_required = true;
  chat.required_tool = name;
  chat.parallel_calls = false;
}

void set_effort(Chat& chat, const std::string& effort) {
  if (effort == "none") {
    chat.thinking = false;
  } else if (!effort.empty()) {
    chat.thinking_by_default = true;
    chat.effort = effort;
  }
}

std::vector<std::string_view> shown_texts(const Chat& chat) {
  std::vector<std::string_view> texts;
  for (const ChatMessage& message : chat.messages) {
    const bool may_be_cut = message.role == "assistant" || (message.role == "tool" && chat.max_tool_result_tokens);
    if (!may_be_cut) texts.push_back(message.content);
  }
  return texts;
}

Job make_chat_job(const ModelPool& pool, std::shared_ptr<const ServedModel> model, Chat chat, AnswerOptions options) {
  if (chat.call_required && chat.tools.empty())
    throw InputError("'tool_choice' requires a call, but there are no tools");
  refuse_if_plainly_too_long(pool, *model, shown_texts(chat));
  const auto tools = std::make_shared<const Json>(tools_json(chat.tools));
  ChatPrompt prompt = render_prompt(*model, chat, tools);
  prompt.shape.answer_is_constrained = options.constraint.kind != Constraint::Kind::None && !chat.call_required;
  const GrammarSource grammar = chat_grammar(chat, *tools, options.constraint, prompt.shape);
  if (chat.is_prefilled && !prompt.shape.starts_in_reasoning && !grammar.empty()) {
    throw InputError("an assistant prefill cannot be used with a schema, a grammar, or forced or strict tools");
  }
  refuse_if_plainly_too_long(pool, *model, std::array<std::string_view, 1>{prompt.text});
  const std::vector<Prompt> prompts = {model->chat->encode(prompt.text)};
  Job job = make_job(std::move(model), std::move(options), prompts, grammar);
  if (prompt.shape.reasoning == ReasoningFormat::Harmony) mark_shared_start(job);
  const bool has_channels = prompt.shape.reasoning != ReasoningFormat::Think;  // whose marks are never text
  if (prompt.shape.may_reason || has_channels || !tools->empty()) job.shape = prompt.shape;
  job.tools = tools;
  job.parallel_calls = chat.parallel_calls;
  job.continues_text = chat.is_prefilled;
  if (prompt.shape.may_reason) job.thinking_budget = chat.thinking_budget;
  return job;
}

}  // namespace ferrule::server
