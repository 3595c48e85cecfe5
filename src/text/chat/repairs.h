#pragma once

#include <vector>

#include "text/chat/conversation.h"
#include "text/reply_parser.h"

// Ways to reshape a conversation for a template that would reject it, or leave a part of it out. None loses any text.
namespace ferrule::text {

// Moves reasoning that opens an answer's content, in the marks of any format, to the message's own field. That is the
// only place where the templates of Gemma 4 and Harmony look for it.
void separate_reasoning(ChatMessage& message);

// Gives each call an id, and each result the id and name of its call.
void link_results(std::vector<ChatMessage>& messages);

// The tools become a part of the opening system message, which shows how to call one in that format.
void describe_tools(Conversation& conversation, CallFormat format);
// Tools, calls and results become plain text in Qwen3's format.
void spell_out_tools(Conversation& conversation);

// Each call gets a message of its own, followed by its result.
void separate_calls(std::vector<ChatMessage>& messages);
// The text before a call becomes a message of its own. Throws InputError for one that is trained, since the model would
// learn to stop before the call.
void separate_text_from_calls(std::vector<ChatMessage>& messages);

// Most templates look at only one.
void join_opening_instructions(std::vector<ChatMessage>& messages);
// The user says each system message that comes after the first turn.
void give_late_instructions_to_user(std::vector<ChatMessage>& messages);
// The opening system message goes before the text of the user's first.
void give_opening_instructions_to_user(std::vector<ChatMessage>& messages);

// Joins neighbours of one role, and lets the user have the first turn.
void alternate_roles(std::vector<ChatMessage>& messages);

}  // namespace ferrule::text
