#pragma once

#include <array>
#include <string_view>

namespace ferrule::data {

// The fields of a record that some layout reads, in lower case. A record may spell them in any case.
constexpr auto kKnownFields = std::to_array<std::string_view>({"text",
                                                               "instruction",
                                                               "input",
                                                               "context",
                                                               "history",
                                                               "output",
                                                               "conversations",
                                                               "conversation",
                                                               "messages",
                                                               "problem",
                                                               "thinking",
                                                               "solution",
                                                               "prompt",
                                                               "completion",
                                                               "question",
                                                               "query",
                                                               "answer",
                                                               "response",
                                                               "chosen",
                                                               "rejected",
                                                               "preferred_output",
                                                               "non_preferred_output",
                                                               "system",
                                                               "system_prompt",
                                                               "tools",
                                                               "functions",
                                                               "label",
                                                               "chat_template_kwargs"});

}  // namespace ferrule::data
