#pragma once

#include <cstddef>
#include <string>

#include "text/chat/conversation.h"
#include "text/chat_template.h"

namespace ferrule::text {

// What a template can take. Templates do not declare this, so it is found by trying them.
struct TemplateTraits {
  bool content_as_parts = false;  // it prints only content that is a list, as those of some vision models do
  bool alternates = false;        // it rejects two neighbours of one role

  // It shows calls and results, in a format that we can parse in a reply. The rest holds only then.
  bool native_tools = false;
  bool lists_tools = true;  // DeepSeek's leave that to the system message
  std::string result_role = "tool";
  bool arguments_as_text = false;
  bool short_ids = false;         // of nine letters and digits, as Mistral's demand
  bool calls_in_content = false;  // it prints none, so they are written into the message's text
  bool several_calls = true;
  bool text_beside_calls = true;
};

// Gives a conversation to a template in the form that it takes, and tells what it would leave out.
class Renderer {
 public:
  explicit Renderer(ChatTemplate chat_template);

  // Both throw InputError if the template rejects the conversation.
  std::string render(const Conversation& conversation, bool add_generation_prompt) const;
  // Names the first message, call or tool that the rendering would lack; empty if there is none. With `only_last`, only
  // the last message counts.
  std::string find_missing(const Conversation& conversation, bool add_generation_prompt, bool only_last = false) const;

  const ChatTemplate& chat_template() const { return template_; }
  const TemplateTraits& traits() const { return traits_; }

 private:
  bool shows_all(const Conversation& conversation) const;
  void find_traits();
  void find_tool_traits();

  ChatTemplate template_;
  TemplateTraits traits_;
};

}  // namespace ferrule::text
