#include <nlohmann/json.hpp>

#include "text/json_values.h"
#include "text/reply/call_reader.h"
#include "text/reply/loose_json.h"

namespace ferrule::text {
namespace {

using Kind = ReplyPiece::Kind;

// Reads {"name": ..., "arguments": {...}}. In that order the arguments stream; any other object is judged when whole.
class JsonCallReader final : public CallReader {
 public:
  JsonCallReader(const Markup& markup, const ToolSchemas& tools)
      : markup_(markup), tools_(tools), unmarked_(markup.format == CallFormat::Llama3) {}

  std::string_view first_characters() const override { return unmarked_ ? "<{;" : markup_.lists_calls ? "[," : "<"; }

  Match begin(Reply& reply, bool leads) override {
    const Probe here = reply.probe();
    const Probe bare = here.only_if(unmarked_ && leads);
    Probe opened = here.literal(markup_.block_open);
    if (markup_.lists_calls)
      opened = opened.tag("[").otherwise(opened).otherwise(here.only_if(in_list_ && leads).literal(","));
    const Probe start = opened.otherwise(bare.only_if(has_called_).literal(";")).otherwise(bare).blank();
    const Probe brace = start.literal("{");
    const Probe first = key(brace, "type").tag("\"function\"").tag(",").otherwise(brace);

    std::string_view name;
    const Probe named = key(first, "name").tag("\"").word("\"\\\n", name).literal("\"");
    if (named.match() == Match::Yes && !is_callable(name)) return Match::No;
    const Probe arguments = arguments_key(named.tag(",")).blank();
    const Probe streamed = arguments.before(arguments.literal("{"));
    const Probe in_python =
        brace.only_if(!unmarked_).tag("'name'").otherwise(brace.only_if(!unmarked_).tag("'arguments'"));
    const Probe found =
        streamed.otherwise(start.before(key(first, "name").otherwise(arguments_key(first)).otherwise(in_python)));
    if (found.match() != Match::Yes) return found.match();

    reply.at = found.at();
    json_ = {};
    object_.clear();
    state_ = streamed.match() == Match::Yes ? State::Arguments : State::Whole;
    if (state_ == State::Arguments) start_call(reply, name);
    return Match::Yes;
  }

  Outcome read(Reply& reply) override {
    if (state_ == State::Whole) {
      if (!json_.copy_object(reply, object_) && !reply.ended) return Outcome::NeedsText;
      if (!emit_whole(reply)) return Outcome::NotACall;
    } else if (state_ == State::Arguments) {
      std::string piece;
      reply.in_arguments = !json_.copy_object(reply, piece);
      reply.emit(Kind::CallArguments, piece);
      if (reply.in_arguments) return reply.ended ? Outcome::Done : Outcome::NeedsText;
    }
    state_ = State::Closers;
    std::string_view id;
    Probe after = reply.probe();
    if (markup_.lists_calls)
      after = key(after.tag(","), "id").tag("\"").word("\"\n", id).literal("\"").otherwise(after);
    // Models miscount the last braces.
    for (const std::string_view closer : {std::string_view("}"), std::string_view("}"), markup_.block_close}) {
      if (!closer.empty()) after = after.tag(closer).otherwise(after);
    }
    const Probe list_end = after.only_if(markup_.lists_calls).tag("]");
    after = list_end.otherwise(after);
    if (after.match() == Match::Undecided) return Outcome::NeedsText;
    in_list_ = list_end.match() == Match::No;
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
  bool in_list_ = false;
  State state_ = State::Whole;
  LooseJson json_;
  std::string object_;
};

}  // namespace

std::unique_ptr<CallReader> make_json_call_reader(const Markup& markup, const ToolSchemas& tools) {
  return std::make_unique<JsonCallReader>(markup, tools);
}

}  // namespace ferrule::text
