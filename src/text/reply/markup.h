#pragma once

#include <array>
#include <span>
#include <string_view>

#include "text/reply_parser.h"

namespace ferrule::text {

constexpr std::string_view kThinkOpen = "<think>";
constexpr std::string_view kThinkClose = "</think>";

// The markers of a call format, from the outside in. Those that it lacks are empty.
struct Markup {
  CallFormat format = CallFormat::None;
  std::string_view name;
  std::string_view signature;         // what only its chat templates hold, of those that follow it in markups()
  std::string_view second_signature;  // which they hold too

  std::string_view block_open, block_close;
  std::string_view arguments_key;  // where a call is a JSON object
  std::string_view name_open, name_close, call_close;
  std::string_view key_open, key_close;
  std::string_view value_open, value_close;

  bool trims_content = false;  // its templates strip the text before a call; others add one line break to it
  bool pads_values = false;    // a value has a line to itself, and is spelled by Python's str()

  bool names_outside = false;              // the name stands between markers, and the arguments follow it as JSON
  bool lists_calls = false;                // the calls are the elements of one JSON list
  std::array<std::string_view, 3> tokens;  // special tokens that are only a part of one of the markers above

  bool is_json() const { return !arguments_key.empty() || names_outside; }
};

std::span<const Markup> markups();
const Markup& markup_of(CallFormat format);
// Whether the text is a whole marker of reasoning or of any call format.
bool is_marker(std::string_view text);

}  // namespace ferrule::text
