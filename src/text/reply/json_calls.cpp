#include <nlohmann/json.hpp>

#include "text/json_values.h"
#include "text/reply/call_reader.h"

namespace ferrule::text {
namespace {

using Kind = ReplyPiece::Kind;

// Finds the end of a JSON object without judging what is in it.
class ObjectScanner {
 public:
  // Copies what has come, with raw line breaks and tabs in strings escaped. True at the end of the object, or at a
  // marker that shows that it will have none.
  bool scan(Reply& reply, std::string& copy) {
    for (; reply.at < reply.text.size(); ++reply.at) {
      const char letter = reply.text[reply.at];
      if (!in_string_ && letter == '<') return true;
      if (in_string_ && !escaped_ && static_cast<uint8_t>(letter) < ' ') {
        copy += json_escaped({&letter, 1});
        continue;
      }
      copy += letter;
      if (in_string_) {
        in_string_ = escaped_ || letter != '"';
        escaped_ = !escaped_ && letter == '\\';
      } else if (letter == '"') {
        in_string_ = true;
      } else if (letter == '{') {
        ++depth_;
      } else if (letter == '}' && --depth_ == 0) {
        ++reply.at;
        return true;
      }
    }
    return false;
  }

 private:
  size_t depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
};

// Reads {"name": ..., "arguments": {...}}. In that order the arguments stream; any other object is judged when whole.
class JsonCallReader final : public CallReader {
 public:
  JsonCallReader(const Markup& markup, const ToolSchemas& tools)
      : markup_(markup), tools_(tools), unmarked_(markup.block_close.empty()) {}

  std::string_view first_characters() const override { return unmarked_ ? "<{;" : "<"; }

  Match begin(Reply& reply, bool leads) override {
    const Probe here = reply.probe();
    const Probe bare = here.only_if(unmarked_ && leads);
    const Probe start =
        here.literal(markup_.block_open).otherwise(bare.only_if(has_called_).literal(";")).otherwise(bare).blank();
    const Probe brace = start.literal("{");
    const Probe first = key(brace, "type").tag("\"function\"").tag(",").otherwise(brace);

    std::string_view name;
    const Probe named = key(first, "name").tag("\"").word("\"\\\n", name).literal("\"");
    if (named.match() == Match::Yes && !is_callable(name)) return Match::No;
    const Probe arguments = arguments_key(named.tag(",")).blank();
    const Probe streamed = arguments.before(arguments.literal("{"));
    const Probe found = streamed.otherwise(start.before(key(first, "name").otherwise(arguments_key(first))));
    if (found.match() != Match::Yes) return found.match();

    reply.at = found.at();
    scanner_ = {};
    object_.clear();
    state_ = streamed.match() == Match::Yes ? State::Arguments : State::Whole;
    if (state_ == State::Arguments) start_call(reply, name);
    return Match::Yes;
  }

  Outcome read(Reply& reply) override {
    if (state_ == State::Whole) {
      if (!scanner_.scan(reply, object_) && !reply.ended) return Outcome::NeedsText;
      if (!emit_whole(reply)) return Outcome::NotACall;
    } else if (state_ == State::Arguments) {
      std::string piece;
      reply.in_arguments = !scanner_.scan(reply, piece);
      reply.emit(Kind::CallArguments, piece);
      if (reply.in_arguments) return reply.ended ? Outcome::Done : Outcome::NeedsText;
    }
    state_ = State::Closers;
    // Models miscount the last braces.
    Probe after = reply.probe();
    for (const std::string_view closer : {std::string_view("}"), std::string_view("}"), markup_.block_close}) {
      if (!closer.empty()) after = after.tag(closer).otherwise(after);
    }
    if (after.match() == Match::Undecided) return Outcome::NeedsText;
    reply.at = after.at();
    return Outcome::Done;
  }

 private:
  enum class State : uint8_t { Whole, Arguments, Closers };

  static Probe key(const Probe& place, std::string_view name) {
    return place.tag("\"").literal(name).literal("\"").tag(":");
  }
  static Probe arguments_key(const Probe& place) { return key(place, "arguments").otherwise(key(place, "parameters")); }

  // Without markers, only the name tells a call from an answer in JSON.
  bool is_callable(std::string_view name) const { return unmarked_ ? tools_.contains(name) : !name.empty(); }

  void start_call(Reply& reply, std::string_view name) {
    has_called_ = true;
    reply.emit(Kind::CallName, name);
  }

  bool emit_whole(Reply& reply) {
    Json call;
    if (!try_parse_json(object_, call)) return false;
    const Json* name = member(call, "name");
    if (!name || !name->is_string() || !is_callable(name->get_ref<const std::string&>())) return false;
    const Json* given = member(call, call.contains("arguments") ? "arguments" : "parameters");
    if (call.size() > 1 + (given ? 1 : 0) + call.count("type") + call.count("id")) return false;
    Json arguments = given && !given->is_null() ? *given : Json::object();
    if (arguments.is_string() && !try_parse_json(given->get_ref<const std::string&>(), arguments)) return false;
    if (!arguments.is_object()) return false;
    start_call(reply, name->get_ref<const std::string&>());
    reply.emit(Kind::CallArguments, json_text(arguments));
    return true;
  }

  const Markup& markup_;
  const ToolSchemas& tools_;
  bool unmarked_;
  bool has_called_ = false;
  State state_ = State::Whole;
  ObjectScanner scanner_;
  std::string object_;
};

}  // namespace

std::unique_ptr<CallReader> make_json_call_reader(const Markup& markup, const ToolSchemas& tools) {
  return std::make_unique<JsonCallReader>(markup, tools);
}

}  // namespace ferrule::text
