// POST /v1/responses.
#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/apis/openai.h"
#include "server/apis/responses_input.h"
#include "server/apis/truncation.h"
#include "server/ids.h"
#include "server/routes.h"

namespace ferrule::server {
namespace {

// The settings that a response repeats.
Json echo_of(const Query& query, const ServedModel& model, const AnswerOptions& options) {
  constexpr size_t kMaxEchoBytes = size_t{256} << 10;
  Json echo = {{"id", new_id("resp_")},
               {"object", "response"},
               {"created_at", unix_seconds()},
               {"model", query.name_of(model)},
               {"temperature", options.sampling.temperature},
               {"top_p", options.sampling.top_p},
               {"store", query.body.flag("store").value_or(true)},
               {"parallel_tool_calls", true},
               {"tool_choice", "auto"},
               {"tools", Json::array()}};
  for (const char* name : {"parallel_tool_calls", "tool_choice", "tools", "instructions", "max_output_tokens",
                           "metadata", "reasoning", "text", "previous_response_id", "truncation"}) {
    const Json* value = query.body.find(name);
    if (value != nullptr && json_text(*value).size() <= kMaxEchoBytes) echo[name] = *value;
  }
  return echo;
}

Json usage_json(const Usage& usage) {
  return {{"input_tokens", usage.prompt_tokens},
          {"input_tokens_details", {{"cached_tokens", usage.cached_tokens}, {"cache_write_tokens", 0}}},
          {"output_tokens", usage.completion_tokens},
          {"output_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens}}},
          {"total_tokens", usage.prompt_tokens + usage.completion_tokens}};
}

std::string custom_input(const Block& call) {
  if (call.cut_off) return "";
  const Json arguments = parse_arguments(call.text);
  const Fields fields(arguments);
  return fields.is_text("input") ? fields.text("input") : call.text;
}

std::string item_id(const Block& block) {
  return (block.kind == Block::Kind::Reasoning ? "rs_"
          : block.kind == Block::Kind::Content ? "msg_"
                                               : "fc_") +
         block.id;
}

class ResponseWriter final : public Writer {
 public:
  ResponseWriter(Json echo, std::map<std::string, DeclaredTool> tools, std::shared_ptr<const Tokenizer> tokenizer)
      : echo_(std::move(echo)), tools_(std::move(tools)), tokenizer_(std::move(tokenizer)) {}

  // The response is stored once it is finished, after the input that `turn` holds.
  void keep_in(ResponseStore& store, StoredResponse turn) {
    store_ = &store;
    turn_ = std::move(turn);
  }

  std::string whole(const std::vector<Reply>& replies, const Usage& usage) override {
    return json_text(finished(replies.front(), usage));
  }

  void begin(std::string& out) override {
    write(out, "created", {{"response", response("in_progress")}});
    keep_alive(out);
  }

  void keep_alive(std::string& out) override { write(out, "in_progress", {{"response", response("in_progress")}}); }

  void add(const Event& event, const Reply& reply, std::string& out) override {
    if (event.kind == Event::Kind::End) return;
    const Block& block = reply.blocks[event.block];
    const auto write_item = [&](const char* type, bool whole) {
      write(out, type, {{"output_index", event.block}, {"item", item_json(block, whole)}});
    };
    if (event.kind == Event::Kind::Open) write_item("output_item.added", false);
    if (block.kind == Block::Kind::Call) {
      add_to_call(event, block, out);
    } else {
      add_to_text(event, block, out);
    }
    if (event.kind == Event::Kind::Close) write_item("output_item.done", true);
  }

  void end(const std::vector<Reply>& replies, const Usage& usage, std::string& out) override {
    write(out, status_of(replies.front()), {{"response", finished(replies.front(), usage)}});
  }

  void fail(const ApiError& error, std::string& out) override {
    // Codex tries again after any code but these two.
    const std::string code = error.is_overflow() ? error.code : error.status < 500 ? "invalid_prompt" : "server_error";
    Json failed = response("failed");
    failed["error"] = {{"code", code}, {"message", error.what()}};
    write(out, "failed", {{"response", std::move(failed)}});
  }

  bool streams_refusal(const ApiError& error) const override { return error.is_overflow(); }

 private:
  static const char* status_of(const Reply& reply) {
    return reply.finish == Finish::Length ? "incomplete" : "completed";
  }

  void write(std::string& out, const std::string& name, Json data) {
    const std::string type = "response." + name;
    data["type"] = type;
    data["sequence_number"] = sequence_++;
    write_event(out, type, json_text(data));
  }

  void write_in_item(std::string& out, const Event& event, const Block& block, const std::string& name, Json data) {
    data["item_id"] = item_id(block);
    data["output_index"] = event.block;
    write(out, name, std::move(data));
  }

  void add_to_text(const Event& event, const Block& block, std::string& out) {
    const bool is_content = block.kind == Block::Kind::Content;
    const std::string part = is_content ? "content_part" : "reasoning_summary_part";
    const std::string text = is_content ? "output_text" : "reasoning_summary_text";
    const auto write_in_part = [&](const std::string& name, Json data, const std::vector<TokenScore>* scores) {
      data[is_content ? "content_index" : "summary_index"] = 0;
      if (is_content && scores != nullptr) data["logprobs"] = logprobs(*scores);
      write_in_item(out, event, block, name, std::move(data));
    };
    if (event.kind == Event::Kind::Open) {
      write_in_part(part + ".added", {{"part", part_json({.kind = block.kind})}}, nullptr);
    } else if (event.kind == Event::Kind::Text) {
      write_in_part(text + ".delta", {{"delta", event.text}}, &event.scores);
    } else {
      write_in_part(text + ".done", {{"text", block.text}}, &block.scores);
      write_in_part(part + ".done", {{"part", part_json(block)}}, nullptr);
    }
  }

  void add_to_call(const Event& event, const Block& block, std::string& out) {
    const auto write_in_call = [&](const char* name, const char* key, const std::string& value) {
      write_in_item(out, event, block, name, {{key, value}});
    };
    if (!declared(block).is_custom) {
      if (event.kind == Event::Kind::Text) write_in_call("function_call_arguments.delta", "delta", event.text);
      if (event.kind == Event::Kind::Close) write_in_call("function_call_arguments.done", "arguments", block.text);
    } else if (event.kind == Event::Kind::Close) {
      write_in_call("custom_tool_call_input.delta", "delta", custom_input(block));
      write_in_call("custom_tool_call_input.done", "input", custom_input(block));
    }
  }

  DeclaredTool declared(const Block& call) const {
    const auto found = tools_.find(call.name);
    return found == tools_.end() ? DeclaredTool{call.name} : found->second;
  }

  Json logprobs(const std::vector<TokenScore>& scores) const {
    Json list = Json::array();
    append_logprobs(list, *tokenizer_, scores);
    return list;
  }

  Json part_json(const Block& block) const {
    if (block.kind == Block::Kind::Reasoning) return {{"type", "summary_text"}, {"text", block.text}};
    return {{"type", "output_text"},
            {"text", block.text},
            {"annotations", Json::array()},
            {"logprobs", logprobs(block.scores)}};
  }

  Json item_json(const Block& block, bool whole) const {
    Json item = {{"id", item_id(block)},
                 {"status", !whole          ? "in_progress"
                            : block.cut_off ? "incomplete"
                                            : "completed"}};
    if (block.kind != Block::Kind::Call) {
      const bool is_content = block.kind == Block::Kind::Content;
      item["type"] = is_content ? "message" : "reasoning";
      if (is_content) item["role"] = "assistant";
      Json& parts = item[is_content ? "content" : "summary"] = Json::array();
      if (whole) parts.push_back(part_json(block));
      return item;
    }
    const DeclaredTool tool = declared(block);
    item["type"] = tool.is_custom ? "custom_tool_call" : "function_call";
    item["call_id"] = "call_" + block.id;
    item["name"] = tool.name;
    if (!tool.space.empty()) item["namespace"] = tool.space;
    item[tool.is_custom ? "input" : "arguments"] = !whole ? "" : tool.is_custom ? custom_input(block) : block.text;
    return item;
  }

  Json response(const char* status) const {
    Json json = echo_;
    json["status"] = status;
    json["output"] = Json::array();
    for (const char* name : {"error", "incomplete_details", "usage"}) json[name] = nullptr;
    return json;
  }

  Json finished(const Reply& reply, const Usage& usage) {
    Json json = response(status_of(reply));
    for (const Block& block : reply.blocks) json["output"].push_back(item_json(block, true));
    if (reply.finish == Finish::Length) json["incomplete_details"]["reason"] = "max_output_tokens";
    json["usage"] = usage_json(usage);
    if (store_ != nullptr) keep(json["output"]);
    return json;
  }

  void keep(const Json& output) {
    turn_.id = echo_["id"].get<std::string>();
    for (const Json& item : output) turn_.items.push_back({item["id"].get<std::string>(), json_text(item)});
    store_->add(std::move(turn_));
  }

  Json echo_;
  std::map<std::string, DeclaredTool> tools_;
  std::shared_ptr<const Tokenizer> tokenizer_;
  ResponseStore* store_ = nullptr;
  StoredResponse turn_;
  int64_t sequence_ = 0;
};

}  // namespace

Step responses(const Query& query) {
  const Fields& body = query.body;
  const auto model = query.model();
  ResponsesInput input = read_responses_input(body, *model, query.service.responses);
  AnswerOptions options = read_options(body, *model, "max_output_tokens", "stop");
  const Fields format = body.object("text").object("format");
  read_format(format, format, options);
  const auto alternatives = body.integer("top_logprobs", 0, GenerationRequest::kMaxAlternatives).value_or(0);
  if (alternatives > 0 || std::ranges::count(body.texts("include"), "message.output_text.logprobs") > 0) {
    options.logprobs = alternatives;
  }
  const auto writer =
      std::make_shared<ResponseWriter>(echo_of(query, *model, options), std::move(input.tools), model->tokenizer);
  if (input.turn) writer->keep_in(query.service.responses, *std::move(input.turn));
  try {
    if (body.one_of("truncation", {"disabled", "auto"}) == "auto")
      truncate_to_fit(query, *model, input.chat, options.max_tokens);
    Job job = make_chat_job(query.service.pool, model, std::move(input.chat), std::move(options));
    return answer(query.service, std::move(job), writer, query.streams());
  } catch (const ApiError& error) {
    if (!writer->streams_refusal(error) || !query.streams()) throw;
    return at_once(failed_stream(*writer, error));
  }
}

}  // namespace ferrule::server
