#pragma once

#include <array>
#include <span>
#include <string_view>

#include "text/reply_parser.h"

namespace ferrule::text {

constexpr std::string_view kThinkOpen = "<think>";
constexpr std::string_view kThinkClose = "</think>";

struct ReasoningMarks {
  std::string_view open, close;
  std::string_view opening, ending;  // the same with all that templates write before and after the reasoning
};

const ReasoningMarks& marks_of(ReasoningFormat format);
// What follows the reasoning in a whole reply of any format, or all of a reply that has none.
std::string_view after_reasoning(std::string_view reply);

// How the values of arguments are spelled, where they have no tags of their own.
enum class Syntax : uint8_t { Json, Gemma, Python };

// The markers of a call format, from the outside in. Those that it lacks are empty.
struct Markup {
  CallFormat format = CallFormat::None;
  std::string_view name;
  std::string_view signature;         // what only its chat templates hold, of those that follow it in markups()
  std::string_view second_signature;  // which they hold too
  std::string_view other_signature;   // of templates that list tools for this format, but print no calls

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

  Syntax syntax = Syntax::Json;
  bool adjoins_content = false;           // nothing stands between the text and a call, so its blank space is kept
  std::array<std::string_view, 2> stops;  // tokens that end a reply, although a model's configs may not list them
  // Where templates misplace the text beside a call: what they write before a call's name, and what frames that text.
  std::string_view call_start, preamble_open, preamble_close;

  bool is_json() const { return !arguments_key.empty() || names_outside || format == CallFormat::Harmony; }
};

std::span<const Markup> markups();
const Markup& markup_of(CallFormat format);
// Whether the text is a whole marker of reasoning or of any call format. Harmony's tokens are not, since they frame
// every message, and other models end their turns with <|end|>.
bool is_marker(std::string_view text);

}  // namespace ferrule::text
