#include "text/reply/harmony.h"

#include <algorithm>
#include <string>
#include <utility>

namespace ferrule::text::harmony {
namespace {

using Kind = ReplyPiece::Kind;

struct Header {
  std::string_view channel;
  std::string_view recipient;
};

// A word of a header, which may be missing.
Probe word(const Probe& place, std::string_view& found) { return place.word(" \t\r\n<{", found).otherwise(place); }

// The parts of a header come in any order. Where <|message|> is missing, the body starts after the last of them.
Probe header_at(const Probe& start, Header& header) {
  constexpr int kMostParts = 8;
  Probe place = start;
  for (int parts = 0; parts < kMostParts; ++parts) {
    const Probe next = place.blank();
    if (const Probe body = next.literal("<|message|>"); body.match() != Match::No) return body;
    std::string_view text;
    Probe part = word(next.literal("<|channel|>").blank(), text);
    if (part.match() == Match::Yes && header.channel.empty()) header.channel = text;
    if (part.match() == Match::No) {
      part = word(next.literal("to="), text);
      if (part.match() == Match::Yes) header.recipient = text;
    }
    if (part.match() == Match::No)
      part = word(next.literal("<|start|>").otherwise(next.literal("<|constrain|>").blank()), text);
    if (part.match() == Match::No) {
      // A bare content type such as "json", or the first word of a part that the length limit cut short.
      const Probe type = next.only_if(parts > 0).word(" \t\r\n<{", text).blank();
      const Probe goes_on = type.literal("<|message|>").otherwise(type.literal("<|channel|>"));
      part =
          type.before(goes_on.otherwise(type.literal("to=")).otherwise(type.only_if(header.channel != "final").end()));
    }
    if (part.match() == Match::Undecided) return part;
    if (part.match() == Match::No) return parts > 0 ? next.otherwise(place) : place;
    place = part;
  }
  return place;
}

Probe closer_at(const Probe& place) {
  Probe closed = place.only_if(false);
  for (const std::string_view closer : kClosers) closed = closed.otherwise(place.literal(closer));
  return closed;
}

// A closer counts only before another header or the end of the reply, so that a text may mention one.
Probe message_end(const Probe& place) {
  const Probe closed = closer_at(place);
  const Probe next = closed.blank();
  return next.before(next.literal("<|start|>").otherwise(next.literal("<|channel|>")).otherwise(next.end()))
      .otherwise(place.before(place.literal(kAssistant)));
}

}  // namespace

Reader::Reader(const ReplyShape& shape, bool reads_calls)
    : reads_calls_(reads_calls), answer_is_constrained_(shape.answer_is_constrained) {
  if (shape.starts_in_reasoning) {
    start_body(Kind::Reasoning);
  } else if (shape.starts_in_answer) {
    start_body(Kind::Content);
    runs_to_end_ = answer_is_constrained_;
  }
}

void Reader::read(Reply& reply) {
  for (bool goes_on = true; goes_on;) {
    goes_on = phase_ == Phase::Header       ? read_header(reply)
              : phase_ == Phase::CallStart  ? read_call_start(reply)
              : phase_ == Phase::CallObject ? read_call_object(reply)
              : phase_ == Phase::CallEnd    ? read_call_end(reply)
                                            : read_body(reply);
  }
}

bool Reader::in_reasoning(const Reply& reply) const {
  return phase_ == Phase::Body && kind_ == Kind::Reasoning && closer_at(reply.probe()).match() != Match::Yes;
}

bool Reader::read_header(Reply& reply) {
  Header header;
  const Probe body = header_at(reply.probe(), header);
  if (body.match() == Match::Undecided) return false;
  const bool is_cut = body.at() == reply.text.size() && !reply.text.ends_with("<|message|>");
  reply.at = body.at();
  if (is_cut) return false;
  if (header.recipient.empty() || header.recipient == "assistant" || header.recipient == "all") {
    start_body(header.channel.starts_with("analysis") ? Kind::Reasoning : Kind::Content);
    runs_to_end_ = answer_is_constrained_ && header.channel == "final";
  } else if (reads_calls_) {
    const bool is_function = header.recipient.starts_with(kFunctions) && header.recipient != kFunctions;
    reply.emit(Kind::CallName, header.recipient.substr(is_function ? kFunctions.size() : 0));
    phase_ = Phase::CallStart;
  } else {
    start_body(Kind::Content);
    emit(reply, "to=" + std::string(header.recipient) + ' ');
  }
  return true;
}

bool Reader::read_call_start(Reply& reply) {
  const Probe start = reply.probe().blank();
  const Match is_object = start.literal("{").match();
  const Match is_empty = is_object == Match::No ? start.end().otherwise(message_end(start)).match() : Match::No;
  if (is_object == Match::Undecided || is_empty == Match::Undecided) return false;
  if (is_object == Match::Yes) {
    reply.at = start.at();
    json_ = {};
    phase_ = Phase::CallObject;
  } else if (is_empty == Match::Yes) {
    reply.emit(Kind::CallArguments, "{}");
    phase_ = Phase::CallEnd;
  } else {
    start_body(Kind::CallArguments);  // such as the code for a tool named python
  }
  return true;
}

bool Reader::read_call_object(Reply& reply) {
  std::string piece;
  reply.in_arguments = !json_.copy_object(reply, piece);
  reply.emit(Kind::CallArguments, piece);
  if (!reply.in_arguments) phase_ = Phase::CallEnd;
  return !reply.in_arguments;
}

bool Reader::read_call_end(Reply& reply) {
  const Probe here = reply.probe();
  const Probe closed = here.tag("}").otherwise(here);  // models miscount the last braces
  const Probe after = closed.blank().otherwise(closed);
  if (after.match() == Match::Undecided) return false;
  reply.at = after.at();
  start_body(Kind::Content);
  return true;
}

bool Reader::read_body(Reply& reply) {
  const size_t first = reply.at;
  Probe end = reply.probe().only_if(false);
  for (;; ++reply.at) {
    reply.at = runs_to_end_ ? reply.text.size() : std::min(reply.text.find('<', reply.at), reply.text.size());
    if (reply.at == reply.text.size()) break;
    end = message_end(reply.probe());
    if (end.match() != Match::No) break;
  }
  emit(reply, reply.between(first, reply.at));
  if (end.match() != Match::Yes) return false;
  reply.at = end.at();
  phase_ = Phase::Header;
  return true;
}

void Reader::start_body(Kind kind) {
  phase_ = Phase::Body;
  kind_ = kind;
  is_new_message_ = true;
}

// Messages of one kind are joined by a line break.
void Reader::emit(Reply& reply, std::string_view text) {
  if (text.empty()) return;
  if (std::exchange(is_new_message_, false) && kind_ != Kind::CallArguments &&
      std::exchange(kind_ == Kind::Reasoning ? has_reasoning_ : has_content_, true)) {
    reply.emit(kind_, "\n");
  }
  reply.emit(kind_, text);
}

}  // namespace ferrule::text::harmony
