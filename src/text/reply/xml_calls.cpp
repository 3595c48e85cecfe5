#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>

#include "text/json_values.h"
#include "text/reply/call_reader.h"
#include "text/reply/loose_json.h"
#include "text/reply/tools.h"
#include "text/unicode.h"

namespace ferrule::text {
namespace {

using Kind = ReplyPiece::Kind;

// Turns the bare text of a value into JSON. It streams once it can only be a string.
class ValueWriter {
 public:
  ValueWriter(ParameterType type, bool python_spelling)
      : type_(std::move(type)), python_spelling_(python_spelling || !allows(kString)) {}

  std::string push(std::string_view text) {
    if (streams_) return json_escaped(text);
    held_ += text;
    streams_ = allows(kString) && !may_be_another_type();
    return streams_ ? '"' + json_escaped(held_) : "";
  }

  std::string finish() const {
    if (streams_) return "\"";
    const std::optional<std::string> other = as_another_type();
    return other ? *other : '"' + json_escaped(held_) + '"';
  }

  std::string abandon() const { return streams_ ? "" : held_; }

 private:
  bool allows(Types types) const { return (type_.types & types) != 0; }

  // Once false it stays so, however the text goes on.
  bool may_be_another_type() const {
    if (type_.types == kString) return false;
    const size_t first = std::string_view(held_).substr(0, kMaxRun).find_first_not_of(kBlank);
    if (first == std::string_view::npos) return held_.size() < kMaxRun;
    if (held_[first] == '{') return allows(kObject);
    if (held_[first] == '[') return allows(kArray);
    const bool starts_scalar = std::string_view("-0123456789tfnTFN").find(held_[first]) != std::string_view::npos;
    return starts_scalar && held_.size() < kMaxRun;
  }

  std::optional<std::string> as_another_type() const {
    if (std::ranges::find(type_.listed_strings, held_) != type_.listed_strings.end()) return std::nullopt;
    std::string text(without_trailing_blank(held_));
    text.erase(0, text.find_first_not_of(kBlank));
    for (const auto& [python, json] : {std::pair("True", "true"), {"False", "false"}, {"None", "null"}}) {
      if (python_spelling_ && text == python) text = json;
    }
    Json value;
    // Where a string would do too, only exact JSON is taken for something else.
    if (!try_parse_json(text, value))
      return allows(kString) || !allows(kArray | kObject) ? std::nullopt : LooseJson::mend(text);
    // What fits the schema neither way stays as the model meant it.
    if (allows(kString) && (value.is_string() || !allows(type_of(value)))) return std::nullopt;
    return text;
  }

  ParameterType type_;
  bool python_spelling_;
  bool streams_ = false;
  std::string held_;
};

// Reads the formats that give each argument a tag of its own.
class XmlCallReader final : public CallReader {
 public:
  XmlCallReader(const Markup& markup, const ToolSchemas& tools) : markup_(markup), tools_(tools) {}

  std::string_view first_characters() const override { return "<"; }

  Match begin(Reply& reply, bool /*leads*/) override {
    const Probe opened = reply.probe().literal(markup_.block_open);
    const bool may_be_prose = markup_.name_open.empty() && opened.blank().at() > opened.at();
    if (opened.match() != Match::No) return start_call(reply, opened.blank(), may_be_prose);
    return markup_.pads_values ? start_call(reply, reply.probe(), true) : Match::No;  // Qwen3-Coder forgets the opener
  }

  Outcome read(Reply& reply) override {
    while (true) {
      const Match goes_on = value_ ? read_value(reply) : reply.in_arguments ? read_key(reply) : read_closers(reply);
      if (goes_on == Match::Undecided) return Outcome::NeedsText;
      if (goes_on == Match::No) return Outcome::Done;
    }
  }

 private:
  Probe call_end(const Probe& place) const {
    const Probe unclosed = place.before(place.tag(markup_.block_close)).only_if(!markup_.block_close.empty());
    return place.tag(markup_.call_close).otherwise(unclosed);
  }
  Probe key(const Probe& place, std::string_view& name) const {
    const std::string stops = {'<', '\n', markup_.key_close.front()};
    const Probe closed = place.tag(markup_.key_open).word(stops, name).literal(markup_.key_close);
    if (markup_.pads_values) return closed.optional("\n");
    return markup_.value_open.empty() ? closed : closed.tag(markup_.value_open);
  }

  ParameterType type_of_parameter(std::string_view name) const {
    return parameters_ ? parameter_type(*parameters_, name) : ParameterType{};
  }

  Match start_call(Reply& reply, const Probe& place, bool must_be_known) {
    std::string_view name;
    const Probe named = place.literal(markup_.name_open).word("<>\"\r\n", name).literal(markup_.name_close);
    name = without_trailing_blank(name);
    const auto tool = tools_.find(name);
    const bool plausible = !must_be_known && name.find_first_of(kBlank) == std::string_view::npos;
    const Probe head = named.only_if(!name.empty() && (tool != tools_.end() || plausible));
    std::string_view first_key;
    const Match match = key(head, first_key).otherwise(call_end(head)).match();
    if (match != Match::Yes) return match;

    reply.at = head.at();
    reply.emit(Kind::CallName, name);
    reply.emit(Kind::CallArguments, "{");
    reply.in_arguments = true;
    parameters_ = tool == tools_.end() ? nullptr : tool->second;
    separator_ = "";
    return Match::Yes;
  }

  Match read_key(Reply& reply) {
    std::string_view name;
    const Probe opened = key(reply.probe(), name);
    const Probe next = opened.otherwise(call_end(reply.probe()));
    if (next.match() == Match::No) reply.in_arguments = reply.ended && is_cut(reply);
    if (next.match() != Match::Yes) return next.match();
    reply.at = next.at();
    if (opened.match() == Match::Yes) {
      reply.emit(Kind::CallArguments, std::string(separator_) + '"' + json_escaped(name) + "\": ");
      separator_ = ", ";
      value_.emplace(type_of_parameter(name), markup_.pads_values);
    } else {
      reply.emit(Kind::CallArguments, "}");
      reply.in_arguments = false;
    }
    return Match::Yes;
  }

  // Whether more text could have carried the call on from here.
  bool is_cut(const Reply& reply) const {
    const Probe unended(reply.text, reply.at, false);
    std::string_view name;
    return key(unended, name).otherwise(call_end(unended)).match() == Match::Undecided;
  }

  // A closer counts only where the call goes on after it, so that a value may hold one.
  Probe value_end(const Probe& place) const {
    const Probe closed = (markup_.pads_values ? place.optional("\n") : place).literal(markup_.value_close);
    const Probe proper =
        closed.before(closed.tag(markup_.key_open).otherwise(call_end(closed)).otherwise(closed.blank().end()));
    if (!markup_.pads_values || proper.match() != Match::No) return proper;

    // Qwen3-Coder also forgets closers.
    const Probe line = place.literal("\n");
    std::string_view name;
    Probe next_key = key(line.before(line.literal(markup_.key_open)), name);
    if (next_key.match() == Match::Yes) next_key = next_key.only_if(type_of_parameter(name).declared);
    return place.before(next_key.otherwise(line.literal(markup_.call_close).tag(markup_.block_close)));
  }

  Match read_value(Reply& reply) {
    const size_t first = reply.at;
    Probe end = reply.probe().only_if(false);
    for (; reply.at < reply.text.size(); ++reply.at) {
      if (reply.text[reply.at] != '<' && reply.text[reply.at] != '\n') continue;
      end = value_end(reply.probe());
      if (end.match() != Match::No) break;
    }
    reply.emit(Kind::CallArguments, value_->push(reply.between(first, reply.at)));
    if (end.match() != Match::Yes && !reply.ended) return Match::Undecided;
    reply.emit(Kind::CallArguments, end.match() == Match::Yes ? value_->finish() : value_->abandon());
    if (end.match() == Match::Yes) reply.at = end.at();
    value_.reset();
    return end.match();
  }

  Match read_closers(Reply& reply) {
    if (markup_.block_close.empty()) return Match::No;
    const Match another = start_call(reply, reply.probe().blank(), false);
    if (another != Match::No) return another;
    const Probe closed = reply.probe().tag(markup_.block_close);
    if (closed.match() == Match::Yes) reply.at = closed.at();
    return closed.match() == Match::Undecided ? Match::Undecided : Match::No;
  }

  const Markup& markup_;
  const ToolSchemas& tools_;
  const Json* parameters_ = nullptr;
  std::string_view separator_;
  std::optional<ValueWriter> value_;
};

}  // namespace

std::unique_ptr<CallReader> make_xml_call_reader(const Markup& markup, const ToolSchemas& tools) {
  return std::make_unique<XmlCallReader>(markup, tools);
}

}  // namespace ferrule::text
