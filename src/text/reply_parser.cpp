#include "text/reply_parser.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <utility>

#include "core/error.h"
#include "text/reply/call_reader.h"
#include "text/reply/harmony.h"
#include "text/reply/tools.h"
#include "text/unicode.h"

namespace ferrule {

using text::CallReader;
using text::Match;
using text::Probe;
using Kind = ReplyPiece::Kind;

CallFormat parse_call_format(std::string_view name) {
  std::string names;
  for (const text::Markup& markup : text::markups()) {
    if (markup.name == name) return markup.format;
    names += format_text("{}{}", names.empty() ? "" : ", ", markup.name);
  }
  throw InputError("'{}' is not a tool-call format; use one of {}", name, names);
}

std::string_view call_format_name(CallFormat format) { return text::markup_of(format).name; }

bool ends_in_open_reasoning(std::string_view prompt, ReasoningFormat format) {
  return text::without_trailing_blank(prompt).ends_with(text::marks_of(format).open);
}

std::string reasoning_end(ReasoningFormat format, bool may_call) {
  const bool needs_header = format == ReasoningFormat::Harmony && !may_call;
  return format_text("{}{}", text::marks_of(format).ending, needs_header ? text::harmony::kFinal : "");
}

struct ReplyParser::State {
  enum class Phase : uint8_t { Start, Reasoning, Content, Call };

  State(const ReplyShape& shape, const Json& offered)
      : markup(text::markup_of(shape.format)),
        marks(text::marks_of(shape.reasoning)),
        has_stray_marks(shape.reasoning == ReasoningFormat::Gemma4 && !shape.answer_is_constrained) {
    if (shape.starts_in_reasoning) {
      enter(Phase::Reasoning, "\n");
    } else if (!shape.may_reason && !has_stray_marks) {
      enter(Phase::Content, "");
    }
    if (shape.format != CallFormat::None) tools = offered;
    for (const text::Tool& tool : text::list_tools(tools)) schemas.emplace(tool.name, tool.parameters);
    if (shape.reasoning == ReasoningFormat::Harmony) {
      const bool is_native = shape.format == CallFormat::Harmony;
      harmony.emplace(shape, is_native && !schemas.empty());
      if (!is_native) content = std::make_unique<State>(content_shape(), tools);
    } else if (!schemas.empty() && shape.format != CallFormat::Harmony) {
      calls = markup.syntax != text::Syntax::Json ? make_literal_call_reader(markup, schemas)
              : markup.names_outside              ? make_named_call_reader(markup)
              : markup.is_json()                  ? make_json_call_reader(markup, schemas)
                                                  : make_xml_call_reader(markup, schemas);
    }
  }

  // Of a text that holds only content and calls.
  ReplyShape content_shape() const {
    return {.format = markup.format, .may_reason = false, .reasoning = ReasoningFormat::Think};
  }

  std::vector<ReplyPiece> read() {
    if (harmony) {
      harmony->read(reply);
      if (content) find_calls_in_content();
    } else {
      while (step()) {
      }
    }
    return std::exchange(reply.pieces, {});
  }

  void find_calls_in_content() {
    const auto pass_on = [&] { std::ranges::move(content->read(), std::back_inserter(reply.pieces)); };
    for (ReplyPiece& piece : std::exchange(reply.pieces, {})) {
      if (piece.kind == Kind::Content) {
        content->reply.text += piece.text;
        pass_on();
      } else {
        reply.pieces.push_back(std::move(piece));
      }
    }
    content->reply.ended = reply.ended;
    pass_on();
    reply.in_arguments = content->reply.in_arguments;
  }

  // Each step returns false when it has used all the text that it can.
  bool step() {
    if (phase == Phase::Start) return read_start();
    if (phase == Phase::Call) return read_call();
    if (!padding.empty()) {
      reply.at = stretch = emitted = std::min(reply.text.find_first_not_of(padding, reply.at), reply.text.size());
      if (reply.at == reply.text.size()) return false;
      padding = "";
    }
    return phase == Phase::Reasoning ? read_reasoning() : read_content();
  }

  void enter(Phase next, std::string_view leading_padding) {
    phase = next;
    padding = leading_padding;
    stretch = emitted = reply.at;
  }

  bool read_start() {
    const Probe opened = reply.probe().tag(marks.open);
    const Probe start = opened.otherwise(reply.probe().only_if(has_stray_marks).tag(marks.close));
    if (start.match() == Match::Undecided) return false;
    if (start.match() == Match::Yes) reply.at = start.at();
    if (opened.match() == Match::Yes) {
      enter(Phase::Reasoning, "\n");
    } else {
      enter(Phase::Content, "");
    }
    return true;
  }

  // From the first call on, reasoning is held back. A call before its end was only drafted, but a model may also end
  // its turn with calls and never close the reasoning, and an agent would halt without them.
  bool read_reasoning() {
    const std::string_view opener = markup.block_open.empty() ? markup.name_open : markup.block_open;
    Probe closed = reply.probe().only_if(false);
    for (; seek("<["); ++reply.at) {
      closed = reply.probe().literal(marks.close);
      if (closed.match() != Match::No) break;
      const Match opens = reply.probe().only_if(calls != nullptr).literal(opener).match();
      if (opens == Match::Undecided) break;
      if (opens == Match::Yes) drafts.push_back(reply.at);
    }
    const bool is_closed = closed.match() == Match::Yes;
    if (!is_closed && reply.ended && take_drafts()) return false;
    const bool holds_back = !is_closed && !reply.ended && !drafts.empty();
    emit_up_to(Kind::Reasoning, start_of_run(holds_back ? drafts.front() : reply.at, "\n"));
    if (!is_closed) return false;
    reply.at = closed.at();
    enter(Phase::Content, "\r\n");
    return true;
  }

  // Takes the longest ending of the reasoning that is nothing but whole calls.
  bool take_drafts() {
    constexpr size_t kMostTried = 64;  // each try reads the rest of the text
    for (const size_t start : std::span(drafts).last(std::min(drafts.size(), kMostTried))) {
      State ending(content_shape(), tools);
      ending.reply.text = reply.text.substr(start);
      ending.reply.ended = true;
      const std::vector<ReplyPiece> pieces = ending.read();
      const auto is_whole = [](const ReplyPiece& piece) {
        Json arguments;
        return piece.kind == Kind::CallName ||
               (piece.kind == Kind::CallArguments && text::try_parse_json(piece.text, arguments));
      };
      if (pieces.empty() || ending.reply.in_arguments || !std::ranges::all_of(pieces, is_whole)) continue;
      emit_up_to(Kind::Reasoning, start_of_run(start, "\n"));
      reply.pieces.insert(reply.pieces.end(), pieces.begin(), pieces.end());
      enter(Phase::Content, "");
      return true;
    }
    return false;
  }

  bool read_content() {
    if (!calls) {
      emit_up_to(Kind::Content, reply.text.size());
      return false;
    }
    for (; seek(calls->first_characters()); ++reply.at) {
      emit_up_to(Kind::Content, start_of_separator(reply.at));
      const Match match = calls->begin(reply, start_of_run(reply.at, text::kBlank) == stretch);
      if (match == Match::No) continue;
      if (match == Match::Yes) phase = Phase::Call;
      return match == Match::Yes;
    }
    const bool only_follows_a_call = has_called && start_of_run(reply.at, text::kBlank) == stretch;
    emit_up_to(Kind::Content, reply.ended && !only_follows_a_call ? reply.at : start_of_separator(reply.at));
    return false;
  }

  bool read_call() {
    const CallReader::Outcome outcome = calls->read(reply);
    if (outcome == CallReader::Outcome::NeedsText) return false;
    phase = Phase::Content;
    if (outcome == CallReader::Outcome::Done) {
      has_called = true;
      enter(Phase::Content, has_content ? "" : text::kBlank);  // between two texts, blank space keeps them apart
    }
    return true;
  }

  bool seek(std::string_view characters) {
    reply.at = std::min(reply.text.find_first_of(characters, reply.at), reply.text.size());
    return reply.at < reply.text.size();
  }

  size_t start_of_run(size_t end, std::string_view characters) const {
    const size_t first = end - std::min(end - stretch, text::kMaxRun);
    return first + (reply.between(first, end).find_last_not_of(characters) + 1);
  }

  // Of the blank space before a call, what the template will put there again.
  size_t start_of_separator(size_t call) const {
    const size_t blank = start_of_run(call, text::kBlank);
    if (markup.trims_content || blank == stretch) return blank;
    return !markup.adjoins_content && reply.text[call - 1] == '\n' ? call - 1 : call;
  }

  void emit_up_to(Kind kind, size_t end) {
    if (end <= emitted) return;
    reply.emit(kind, reply.between(emitted, end));
    emitted = end;
    has_content |= kind == Kind::Content;
  }

  const text::Markup& markup;
  const text::ReasoningMarks& marks;
  bool has_stray_marks;  // with thinking off, Gemma 4 may still open a thought, or close one that is not open
  Json tools;
  text::ToolSchemas schemas;
  std::unique_ptr<CallReader> calls;
  std::optional<text::harmony::Reader> harmony;  // if set, it reads the reply in place of the steps above
  std::unique_ptr<State> content;                // reads Harmony's content, if calls come there in another format

  text::Reply reply;
  std::string incomplete_character;
  Phase phase = Phase::Start;
  std::string_view padding;  // characters still to drop at the start of the stretch
  size_t stretch = 0;        // where the current reasoning or content began
  size_t emitted = 0;
  std::vector<size_t> drafts;  // where calls start in the reasoning
  bool has_content = false;
  bool has_called = false;
};

ReplyParser::ReplyParser(const ReplyShape& shape, const Json& tools) : state_(std::make_unique<State>(shape, tools)) {}
ReplyParser::ReplyParser(ReplyParser&&) noexcept = default;
ReplyParser& ReplyParser::operator=(ReplyParser&&) noexcept = default;
ReplyParser::~ReplyParser() = default;

std::vector<ReplyPiece> ReplyParser::push(std::string_view text) {
  std::string& bytes = state_->incomplete_character;
  bytes += text;
  bytes.erase(0, text::append_repaired(state_->reply.text, bytes));
  return state_->read();
}

std::vector<ReplyPiece> ReplyParser::finish() {
  if (!std::exchange(state_->incomplete_character, "").empty()) state_->reply.text += text::kReplacementCharacter;
  state_->reply.ended = true;
  return state_->read();
}

bool ReplyParser::in_reasoning() const {
  return state_->harmony ? state_->harmony->in_reasoning(state_->reply) : state_->phase == State::Phase::Reasoning;
}

bool ReplyParser::cut_off() const { return state_->reply.ended && state_->reply.in_arguments; }

}  // namespace ferrule
