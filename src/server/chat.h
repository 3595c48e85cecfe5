#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/fields.h"
#include "server/job.h"
#include "server/options.h"
#include "text/chat/conversation.h"
#include "workers/model_pool.h"

namespace ferrule::server {

struct Tool {
  std::string name;
  std::string description;
  const Json* parameters = nullptr;
  bool strict = false;
};

// A conversation, whichever API it came through. It points into the request's JSON.
struct Chat {
  std::vector<ChatMessage> messages;
  bool continues_last = false;  // message, which is the start of the answer
  bool is_prefilled = false;    // that start was not empty; set by render_prompt()
  bool add_generation_prompt = true;

  std::vector<Tool> tools;
  bool call_required = false;
  std::string required_tool;
  bool parallel_calls = true;

  const Json* template_arguments = nullptr;
  std::optional<bool> thinking;             // overrides the model's settings
  std::optional<bool> thinking_by_default;  // yields to them
  std::string effort;
  std::optional<int64_t> thinking_budget;
  std::optional<int64_t> max_tool_result_tokens;
};

// A chat with only the fields that all APIs share.
Chat start_chat(const Fields& body, const ServedModel& model);
// What becomes of a part that the model cannot take, such as an image. A client sends its history again in each turn,
// so to refuse an old part would end the conversation for good; it becomes a note instead.
enum class Unseen : uint8_t { Refused, Noted };
// The field is a string, or a list of parts.
std::string read_content(const Fields& holder, const char* name, std::initializer_list<std::string_view> text_types,
                         Unseen unseen = Unseen::Noted);
std::string read_part(const Fields& part, std::initializer_list<std::string_view> text_types, Unseen unseen);
// Keeps only these tools.
void allow_tools(Chat& chat, const std::vector<std::string>& names);
// `schema` is this API's name for the parameters.
Tool read_tool(const Fields& definition, const char* schema);
// "none" hides the tools, which is the only sure way to have none called; "required" forces a call.
void set_tool_mode(Chat& chat, std::string_view mode);
// Forces exactly one call, of this tool.
void require_tool(Chat& chat, const std::string& name);
void set_effort(Chat& chat, const std::string& effort);

// What any template shows whole. To look at it first spares a huge chat all the copies that rendering makes.
std::vector<std::string_view> shown_texts(const Chat& chat);

Job make_chat_job(const ModelPool& pool, std::shared_ptr<const ServedModel> model, Chat chat, AnswerOptions options);

}  // namespace ferrule::server
