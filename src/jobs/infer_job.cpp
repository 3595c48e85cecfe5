#include "jobs/infer_job.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "convert/text_files.h"
#include "core/files.h"
#include "core/log.h"
#include "core/stopwatch.h"
#include "text/chat/encoder.h"
#include "text/chat/tool_list.h"

namespace ferrule {
namespace {

std::shared_ptr<const Json> read_tools(const std::string& path) {
  const Json file = parse_json(read_file(path), path);  // it may be a pipe
  if (!file.is_structured()) throw InputError("{} must hold a list of tools in OpenAI's format", path);
  try {
    return std::make_shared<const Json>(text::standard_tools(file.is_object() ? file.value("tools", file) : file));
  } catch (const InputError& error) {
    throw InputError("{}: {}", path, error.what());
  }
}

}  // namespace

InferJob::InferJob(InferOptions options)
    : options_(std::move(options)),
      runtime_(options_.model),
      text_(ModelText::load(runtime_.text_options())),
      is_chat_(options_.chat || !options_.prompt || !options_.system.empty() || !options_.tools_file.empty() ||
               !options_.thinking || !options_.model.chat_template.empty()) {
  runtime_.open_adapter();
  if (options_.model.approximate_experts) {
    if (!runtime_.model().routing().has_stand_in)
      throw InputError("--approximate-experts needs a model whose shared experts were trained to stand in for others");
    notice("--approximate-experts changes the output: an expert that is on disk is not waited for");
  }
  if (is_chat_ && !text_.has_template()) {
    throw InputError("{} has no chat template; give it a plain --prompt without chat flags, or a --chat-template",
                     options_.model.model);
  }
  if (is_chat_) text_.require_chat();
  if (!options_.tools_file.empty()) tools_ = read_tools(options_.tools_file);
  request_ = {.sampling = resolve_sampling(options_.sampling, read_generation_config(runtime_.text_options()),
                                           options_.model.seed),
              .max_tokens = options_.max_tokens,
              .stop_on_repetition = options_.detect_repetition,
              .adapter = runtime_.request_adapter().path};
  if (!options_.ignore_eos) request_.stop_ids = text_.stop_ids;
  if (runtime_.max_context() > runtime_.model().max_context()) {
    notice("--max-context {} is past the {} tokens that the model was made for", runtime_.max_context(),
           runtime_.model().max_context());
  }
  plan_context();
}

void InferJob::plan_context() {
  if (!options_.prompt) {
    planned_ = plan_conversation(runtime_, options_.quantize_cache);
    return;
  }
  const int64_t limit = runtime_.max_context();
  const int64_t length = std::ssize(encode(*options_.prompt).ids);
  planned_ =
      plan_generation(runtime_, std::min(limit, length + options_.max_tokens), length, 1, options_.quantize_cache);
}

int64_t InferJob::longest_fitting_context() {
  const int64_t longest = longest_context(runtime_, plan().spreads(), options_.quantize_cache,
                                          options_.prompt ? 0 : kConversationResumePoints);
  plan_context();
  return longest;
}

void InferJob::load() {
  if (!scheduler_) scheduler_ = start_scheduler(runtime_, planned_);
}

InferJob::Prompt InferJob::encode(const std::string& message) {
  const auto context = static_cast<size_t>(runtime_.max_context());
  const size_t counted = 4 * context;  // the rest of a longer text is not worth tokenizing
  Prompt prompt{text_.tokenizer->encode_as(message, {.add_special_tokens = true, .limit = counted})};
  if (is_chat_ && prompt.ids.size() < counted) {
    Conversation conversation{history_, tools_};
    std::vector<ChatMessage>& messages = conversation.messages;
    if (!options_.system.empty()) messages.insert(messages.begin(), {.role = "system", .content = options_.system});
    messages.push_back({.role = "user", .content = message});
    if (!options_.thinking) conversation.variables = std::make_shared<const Json>(Json{{"enable_thinking", false}});
    ChatPrompt rendered = text_.chat->prompt(std::move(conversation));
    if (!options_.thinking) rendered.skip_reasoning(tools_ != nullptr);
    prompt = {text_.chat->encode(rendered.text, counted), rendered.shape};
    prompt.shape.may_reason = true;  // --hide-thinking holds for a model that reasons unasked, too
  }
  if (prompt.ids.size() < context) return prompt;
  throw InputError(
      "the prompt has {} tokens{}, but the context holds {} with the answer; shorten the prompt or raise --max-context",
      prompt.ids.size(), prompt.ids.size() == counted ? " or more" : "", context);
}

Answer InferJob::answer(const std::string& message, const TextSink& on_text) {
  const Stopwatch watch;
  load();
  Answer answer{.load_seconds = watch.seconds()};
  const Prompt prompt = encode(message);
  answer.prompt_ids = request_.prompt = prompt.ids;

  ReplyParser parser(prompt.shape, Json::array());
  std::string whole;
  const auto show = [&](const std::string& piece) {
    answer.text += piece;
    if (on_text && !piece.empty()) on_text(piece);
  };
  const auto show_content = [&](const std::vector<ReplyPiece>& pieces) {
    for (const ReplyPiece& piece : pieces) {
      if (piece.kind == ReplyPiece::Kind::Content) show(piece.text);
    }
  };
  std::optional<ExpertCounts> after_prompt;
  answer.generation = generate_text(*scheduler_, *text_.tokenizer, request_, !is_chat_, [&](const std::string& piece) {
    if (!after_prompt) after_prompt = runtime_.expert_counts();
    whole += piece;
    options_.hide_thinking ? show_content(parser.push(piece)) : show(piece);
  });
  if (after_prompt) answer.experts = runtime_.expert_counts()->since(*after_prompt);
  // A GPU has begun the second token by the time that the first is seen.
  answer.expert_tokens = std::ssize(answer.generation.tokens) - (runtime_.device().info().accelerator ? 2 : 1);
  show_content(parser.finish());
  if (is_chat_) history_.insert(history_.end(), {{"user", message}, {"assistant", whole}});
  return answer;
}

}  // namespace ferrule
