#include "text/chat_template.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "core/files.h"
#include "text/jinja/budget.h"
#include "text/jinja/evaluator.h"
#include "text/jinja/parser.h"
#include "text/reply/harmony.h"
#include "text/reply/markup.h"
#include "text/tokenizer_config.h"
#include "text/unicode.h"

namespace ferrule {
namespace {

using text::TemplateSource;

class Program {
 public:
  explicit Program(const TemplateSource& source) : origin_(source.origin) {
    try {
      block_ = jinja::parse(source.text);
    } catch (const InputError& error) {
      throw InputError("{} {}", origin_, error.what());
    }
  }

  std::string render(const Json& variables) const {
    try {
      return jinja::render(block_, variables);
    } catch (const InputError& error) {
      throw InputError("{} {}", origin_, error.what());
    }
  }

 private:
  std::string origin_;
  jinja::Block block_;
};

std::map<std::string, TemplateSource> find_sources(const std::filesystem::path& folder,
                                                   const text::TokenizerConfig& config) {
  auto sources = text::read_template_files(folder);
  for (const auto& [name, source] : sources) {
    if (source.text.empty()) throw InputError("{} is empty; restore it or remove it", source.origin);
  }
  if (!sources.empty()) return sources;
  for (const auto& [name, text] : config.chat_templates) {
    sources[name] = {(folder / "tokenizer_config.json").string() + ": chat_template", text};
  }
  return sources;
}

// As transformers does: null fields go, since templates allow for a missing one more often, and reasoning is
// put under both of the names that templates read.
void prepare_messages(Json& messages) {
  if (!messages.is_array()) throw InputError("a chat request needs 'messages', a list");
  for (Json& message : messages) {
    if (!message.is_object()) throw InputError("each message must be an object, not {}", message.type_name());
    for (auto field = message.begin(); field != message.end();) {
      field = field->is_null() ? message.erase(field) : std::next(field);
    }
    for (const char* name : ChatTemplate::kReasoningFields) {
      if (!message.contains(name)) continue;
      Json aliased = {{"thinking", message[name]}};
      aliased.update(message);
      aliased["reasoning_content"] = message[name];
      message = std::move(aliased);
      break;
    }
  }
}

// OpenAI's API holds a tool call's arguments as JSON in a string. Returns whether it found any.
bool parse_tool_arguments(Json& messages) {
  bool found = false;
  for (Json& message : messages) {
    if (!message.contains("tool_calls")) continue;
    for (Json& call : message["tool_calls"]) {
      Json& function = call.contains("function") ? call["function"] : call;
      if (!function.contains("arguments") || !function["arguments"].is_string()) continue;
      const auto text = function["arguments"].get<std::string>();
      function["arguments"] = text.empty() ? Json::object() : parse_json(text, "the arguments of a tool call");
      found = true;
    }
  }
  return found;
}

bool mentions(const std::map<std::string, TemplateSource>& sources, std::string_view marker) {
  return std::ranges::any_of(sources,
                             [&](const auto& entry) { return entry.second.text.find(marker) != std::string::npos; });
}

}  // namespace

struct ChatTemplate::Parts {
  Parts(const std::map<std::string, TemplateSource>& found, const std::filesystem::path& config_folder)
      : standard(found.at("default")), named_tokens(text::TokenizerConfig::read(config_folder).named_tokens) {
    if (found.contains("tool_use")) with_tools.emplace(found.at("tool_use"));
    const auto fits = [&](const text::Markup& markup) {
      if (!markup.other_signature.empty() && mentions(found, markup.other_signature)) return true;
      return mentions(found, markup.signature) && mentions(found, markup.second_signature);
    };
    call_format = std::ranges::find_if(text::markups(), fits)->format;  // the last has an empty signature
    const text::ReasoningMarks& marks = text::marks_of(reasoning_format_of(call_format));
    reasons = mentions(found, marks.open) || mentions(found, marks.close);
    for (const char* name : {"default", "tool_use"}) {
      if (found.contains(name)) sources[name] = found.at(name).text;
    }
  }

  Program standard;
  std::optional<Program> with_tools;
  std::map<std::string, std::string> sources;
  std::map<std::string, std::string> named_tokens;
  CallFormat call_format = CallFormat::None;
  bool reasons = false;
};

std::optional<ChatTemplate> ChatTemplate::load(const std::filesystem::path& folder,
                                               const std::filesystem::path& config_folder) {
  const auto sources = find_sources(folder, text::TokenizerConfig::read(folder));
  if (sources.empty()) return std::nullopt;
  if (!sources.contains("default")) {
    throw InputError("{} has no chat template named 'default'; put one in chat_template.jinja", folder.string());
  }
  if (sources.at("default").text.empty()) return std::nullopt;
  return ChatTemplate(std::make_unique<Parts>(sources, config_folder));
}

ChatTemplate ChatTemplate::from_file(const std::filesystem::path& file, const std::filesystem::path& config_folder) {
  const std::string source(text::without_byte_order_mark(read_regular_file(file, jinja::kMaxSourceBytes)));
  if (source.find("messages") == std::string::npos)
    throw InputError("{} is no chat template: it never reads 'messages'", file.string());
  const std::map<std::string, TemplateSource> sources = {{"default", {file.string(), source}}};
  return ChatTemplate(std::make_unique<Parts>(sources, config_folder));
}

ChatTemplate::ChatTemplate(std::unique_ptr<const Parts> parts) : parts_(std::move(parts)) {}
ChatTemplate::ChatTemplate(ChatTemplate&&) noexcept = default;
ChatTemplate& ChatTemplate::operator=(ChatTemplate&&) noexcept = default;
ChatTemplate::~ChatTemplate() = default;

std::string ChatTemplate::render(Json request) const {
  if (!request.is_object()) throw InputError("a chat request must be an object with 'messages'");
  Json variables = {{"tools", nullptr}, {"documents", nullptr}, {"add_generation_prompt", false}};
  for (const auto& [name, token] : parts_->named_tokens) variables[name] = token;
  for (auto field = request.begin(); field != request.end(); ++field) variables[field.key()] = std::move(*field);
  prepare_messages(variables["messages"]);

  const bool has_tools = !variables["tools"].is_null();
  const Program& program = has_tools && parts_->with_tools ? *parts_->with_tools : parts_->standard;
  try {
    return program.render(variables);
  } catch (const InputError&) {
    // Some templates print arguments that come as a string, and others can only iterate over an object.
    if (!parse_tool_arguments(variables["messages"])) throw;
  }
  return program.render(variables);
}

const std::map<std::string, std::string>& ChatTemplate::sources() const { return parts_->sources; }

CallFormat ChatTemplate::call_format() const { return parts_->call_format; }

ReplyShape ChatTemplate::reply_shape(std::string_view prompt) const {
  ReplyShape shape{.format = call_format()};
  const bool has_reasoned = text::without_trailing_blank(prompt).ends_with(text::marks_of(shape.reasoning).close);
  shape.starts_in_answer = shape.reasoning == ReasoningFormat::Harmony && prompt.ends_with(text::harmony::kFinal);
  shape.starts_in_reasoning = parts_->reasons && ends_in_open_reasoning(prompt, shape.reasoning);
  shape.may_reason = parts_->reasons && !has_reasoned && !shape.starts_in_answer;
  return shape;
}

}  // namespace ferrule
