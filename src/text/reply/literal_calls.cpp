#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "text/json_values.h"
#include "text/reply/call_reader.h"
#include "text/reply/literals.h"
#include "text/unicode.h"

namespace ferrule::text {
namespace {

using Kind = ReplyPiece::Kind;

Probe any_of(const Probe& place, std::initializer_list<std::string_view> literals) {
  Probe found = place.only_if(false);
  for (const std::string_view literal : literals) found = found.otherwise(place.literal(literal));
  return found;
}

// A number or a constant in either spelling. Any other word is a string that lacks its quotes.
std::string scalar_json(std::string_view word) {
  for (const auto& [python, json] : {std::pair("True", "true"), {"False", "false"}, {"None", "null"}}) {
    if (word == python) return json;
  }
  std::string number(word);  // Python also has +1, .5 and 5.
  if (number.starts_with('+')) number.erase(0, 1);
  if (number.size() > 1 && number.ends_with('.')) number += '0';
  if (number.starts_with('.') || number.starts_with("-.")) number.insert(number.find('.'), "0");
  Json value;
  return try_parse_json(number, value) ? number : json_text(word);
}

// Python's escape at the start of `text`, which is a backslash, as JSON. Returns its length, or 0 if it is unfinished.
size_t copy_escape(std::string_view text, std::string& json) {
  if (text.size() < 2) return 0;
  const char letter = text[1];
  if (letter == '\n') return 2;
  constexpr std::string_view kLetters = "\\'\"abfnrtv";
  constexpr std::string_view kMeanings = "\\'\"\a\b\f\n\r\t\v";
  if (const size_t index = kLetters.find(letter); index != std::string_view::npos)
    return json += json_escaped(kMeanings.substr(index, 1)), 2;

  const bool is_octal = letter >= '0' && letter <= '7';
  const size_t wanted = is_octal ? 3 : letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
  const size_t first = is_octal ? 1 : 2;
  const std::string_view digits = text.substr(first, wanted);
  uint32_t code = 0;
  const auto count = static_cast<size_t>(
      std::from_chars(digits.data(), digits.data() + digits.size(), code, is_octal ? 8 : 16).ptr - digits.data());
  if (count == digits.size() && count < wanted) return 0;
  const bool is_surrogate = code >= 0xD800 && code <= 0xDFFF;
  if (wanted == 0 || (count < wanted && !is_octal) || code > 0x10FFFF || (is_surrogate && letter != 'u'))
    return json += "\\\\", 1;
  if (letter == 'u') return json += text.substr(0, 6), 6;  // it may be half of a pair, as in JSON
  std::string character;
  append_code_point(character, code);
  return json += json_escaped(character), first + count;
}

// Reads the formats whose arguments are literals, and turns them into JSON as they arrive: Gemma 4's
// call:f{k:<|"|>v<|"|>} and LFM2's [f(k='v')]. Nothing is evaluated.
class LiteralCallReader final : public CallReader {
 public:
  LiteralCallReader(const Markup& markup, const ToolSchemas& tools)
      : markup_(markup), tools_(tools), is_python_(markup.syntax == Syntax::Python) {}

  std::string_view first_characters() const override { return "<"; }

  Match begin(Reply& reply, bool /*leads*/) override {
    const Probe opened = reply.probe().literal(markup_.block_open).blank();
    return start_call(reply, is_python_ ? opened.optional("[") : opened.literal(markup_.name_open));
  }

  Outcome read(Reply& reply) override {
    while (true) {
      if (!reply.in_arguments) {
        const Match another = read_closers(reply);
        if (another != Match::Yes) return another == Match::No ? Outcome::Done : Outcome::NeedsText;
      }
      // Whole arguments need no look past their closing bracket, so what is undecided at the end was cut off.
      const Probe here(reply.text, reply.at, false);
      const Match goes_on = !quote_.empty()                ? read_string(reply)
                            : next_ == Next::Entry         ? read_entry(reply, here.blank())
                            : next_ == Next::Value         ? read_value(reply, here.blank())
                            : next_ == Next::ColonAfterKey ? take(reply, here.tag(":"), ": ", Next::Value)
                                                           : read_separator(reply, here.blank());
      if (goes_on == Match::Yes) continue;
      if (goes_on == Match::No) return reply.in_arguments = false, Outcome::Done;
      if (!reply.ended) return Outcome::NeedsText;
      const std::string_view rest = reply.between(reply.at, reply.text.size());
      reply.emit(Kind::CallArguments, quote_.empty() ? std::string(rest) : json_escaped(rest));
      reply.at = reply.text.size();
      return Outcome::Done;
    }
  }

 private:
  enum class Next : uint8_t { Entry, ColonAfterKey, Value, Separator };
  struct Container {
    std::string_view closer;
    bool has_keys = false;
    size_t entries = 0;
  };

  std::string_view end_marker() const { return is_python_ ? markup_.block_close : markup_.call_close; }

  Match start_call(Reply& reply, const Probe& place) {
    std::string_view name;
    const Probe opened = place.blank().word("{}[]()<,\"' \t\r\n", name).tag(is_python_ ? "(" : "{");
    if (opened.match() != Match::Yes) return opened.match();
    reply.emit(Kind::CallName, name);
    reply.in_arguments = true;
    const auto tool = tools_.find(name);
    properties_ = tool != tools_.end() && tool->second ? member(*tool->second, "properties") : nullptr;
    open_ = {{is_python_ ? ")" : "}", true}};
    quote_ = "";
    return take(reply, opened, "{", Next::Entry);
  }

  Match read_closers(Reply& reply) {
    Probe after = reply.probe();
    if (is_python_) {
      const Match another = start_call(reply, after.tag(","));
      if (another != Match::No) return another;
      after = after.tag(",").tag("]").otherwise(after.tag("]")).otherwise(after);
    } else {
      after = after.tag("}").otherwise(after);  // models miscount the last braces
    }
    after = after.tag(end_marker()).otherwise(after);
    if (after.match() == Match::Undecided) return Match::Undecided;
    reply.at = after.at();
    return Match::No;
  }

  // Goes on from `place` if it matched.
  Match take(Reply& reply, const Probe& place, std::string_view json, Next next) {
    if (place.match() != Match::Yes) return place.match();
    reply.emit(Kind::CallArguments, json);
    reply.at = place.at();
    next_ = next;
    return Match::Yes;
  }

  // The end marker closes whatever the model left open.
  Match close(Reply& reply, const Probe& place) {
    const Probe forgotten =
        place.literal(end_marker()).otherwise(place.only_if(is_python_).literal("]").tag(end_marker()));
    const Probe closed = place.literal(open_.back().closer).otherwise(place.before(forgotten));
    const Match match = take(reply, closed, open_.back().has_keys ? "}" : "]", Next::Separator);
    if (match == Match::Yes) open_.pop_back();
    reply.in_arguments = !open_.empty();
    return match;
  }

  Match read_separator(Reply& reply, const Probe& place) {
    const Match closed = close(reply, place);
    return closed != Match::No ? closed : take(reply, place.literal(","), "", Next::Entry);
  }

  Match read_entry(Reply& reply, const Probe& place) {
    if (const Match closed = close(reply, place); closed != Match::No) return closed;
    Container& container = open_.back();
    const std::string separator = container.entries > 0 ? ", " : "";
    const Match match = !container.has_keys               ? take(reply, place, separator, Next::Value)
                        : is_python_ && open_.size() == 1 ? read_keyword(reply, place, separator)
                                                          : read_key(reply, place, separator);
    if (match == Match::Yes) ++container.entries;
    return match;
  }

  Match read_keyword(Reply& reply, const Probe& place, const std::string& separator) {
    std::string_view name;
    Probe value = place.word("=,{}[]()<\"'\n", name).literal("=");
    // An argument without a keyword is the parameter at its position in the schema.
    const size_t position = open_.back().entries;
    if (value.match() == Match::No && properties_ && properties_->is_object() && position < properties_->size()) {
      name = std::next(properties_->begin(), static_cast<ptrdiff_t>(position)).key();
      value = place;
    }
    if (value.match() != Match::Yes) return value.match();
    return take(reply, value, separator + json_text(without_trailing_blank(name)) + ": ", Next::Value);
  }

  Match read_key(Reply& reply, const Probe& place, const std::string& separator) {
    if (const Match quoted = open_string(reply, place, separator, Next::ColonAfterKey); quoted != Match::No)
      return quoted;
    // A bare key may hold colons, as xml:lang does. It ends at the first that a value follows.
    constexpr int kMostColons = 4;
    constexpr std::string_view kStops = ":,{}[]<\n";
    std::string_view part;
    Probe value = place.word(kStops, part).literal(":");
    Probe longer = value;
    for (int colons = 0; colons < kMostColons && longer.match() == Match::Yes; ++colons) {
      const Probe found = longer.before(value_start(longer.blank()));
      value = found.otherwise(value);
      if (found.match() != Match::No) break;
      longer = longer.word(kStops, part).literal(":");
      if (longer.match() == Match::Undecided) return Match::Undecided;
    }
    if (value.match() != Match::Yes) return value.match();
    const std::string_view key = without_trailing_blank(reply.between(place.at(), value.at() - 1));
    return take(reply, value, separator + json_text(key) + ": ", Next::Value);
  }

  static Probe value_start(const Probe& place) {
    return any_of(place, {kGemmaQuote, "\"", "'", "{", "[", "-", "0", "1", "2", "3", "4", "5", "6", "7", "8", "9",
                          "true", "false", "null"});
  }

  Match read_value(Reply& reply, const Probe& place) {
    if (const Match quoted = open_string(reply, place, "", Next::Separator); quoted != Match::No) return quoted;
    for (const std::string_view brackets : {"{}", "[]", "()"}) {
      const bool has_keys = brackets == "{}";
      const Match opened = take(reply, place.literal(brackets.substr(0, 1)), has_keys ? "{" : "[", Next::Entry);
      if (opened == Match::Yes) open_.push_back({brackets.substr(1), has_keys});
      if (opened != Match::No) return opened;
    }
    std::string_view word;
    const Probe after = place.word(",{}[]()<\"'\n", word);
    if (after.match() != Match::Yes) return after.match();
    return take(reply, after, scalar_json(without_trailing_blank(word)), Next::Separator);
  }

  Match open_string(Reply& reply, const Probe& place, const std::string& separator, Next after) {
    for (const std::string_view quote :
         std::initializer_list<std::string_view>{kGemmaQuote, "'''", R"(""")", "'", "\""}) {
      const Match opened = take(reply, place.literal(quote), separator + '"', after);
      if (opened == Match::Yes) quote_ = quote;
      if (opened != Match::No) return opened;
    }
    return Match::No;
  }

  // Some of LFM2's templates escape nothing, so a quote closes a string only where the call goes on after it.
  Probe string_end(const Probe& place) const {
    const Probe closed = place.literal(quote_);
    return quote_ == kGemmaQuote ? closed
                                 : closed.before(any_of(closed.blank(), {",", ")", "]", "}", ":", end_marker()}));
  }

  Match read_string(Reply& reply) {
    const std::string stops = {quote_.front(), quote_ == kGemmaQuote ? quote_.front() : '\\'};
    const size_t stop = std::min(reply.text.find_first_of(stops, reply.at), reply.text.size());
    reply.emit(Kind::CallArguments, json_escaped(reply.between(reply.at, stop)));
    reply.at = stop;
    if (stop == reply.text.size()) return Match::Undecided;
    std::string json;
    size_t length = 1;
    if (reply.text[stop] == '\\') {
      length = copy_escape(reply.between(stop, reply.text.size()), json);
      if (length == 0) return Match::Undecided;
    } else {
      const Match closed = take(reply, string_end({reply.text, stop, false}), "\"", next_);
      if (closed == Match::Yes) quote_ = "";
      if (closed != Match::No) return closed;
      json = json_escaped(reply.between(stop, stop + 1));
    }
    reply.emit(Kind::CallArguments, json);
    reply.at += length;
    return Match::Yes;
  }

  const Markup& markup_;
  const ToolSchemas& tools_;
  bool is_python_;
  const Json* properties_ = nullptr;  // of the tool that is being called
  std::vector<Container> open_;
  Next next_ = Next::Entry;
  std::string_view quote_;  // that opened the string which is being read
};

}  // namespace

std::unique_ptr<CallReader> make_literal_call_reader(const Markup& markup, const ToolSchemas& tools) {
  return std::make_unique<LiteralCallReader>(markup, tools);
}

}  // namespace ferrule::text
