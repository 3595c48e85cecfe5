#include "text/constraints.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "text/reply/harmony.h"
#include "text/rules/call_rules.h"
#include "text/rules/json_rules.h"
#include "text/rules/pattern.h"
#include "text/unicode.h"

namespace ferrule {
namespace {

using text::Characters;
using text::Expression;
using text::literal;
using text::maybe;
using text::Rules;
using text::sequence;

namespace harmony = text::harmony;

// The body of a Harmony message, in which the parser finds no end.
Expression harmony_text(Rules& rules) {
  std::vector<std::string_view> markers(harmony::kClosers.begin(), harmony::kClosers.end());
  markers.insert(markers.end(), {"<|start|>", "<|channel|>"});
  return rules.bytes_without(markers);
}

// Harmony's answer is a message with a header, in which the model may announce JSON.
Expression as_answer(const Expression& answer, const ReplyShape& shape) {
  if (shape.reasoning != ReasoningFormat::Harmony || shape.starts_in_answer) return answer;
  return sequence({literal("<|channel|>final"), maybe(literal(" <|constrain|>json")), literal("<|message|>"), answer});
}

GrammarSource after_reasoning(const Expression& reply, const ReplyShape& shape, Rules& rules) {
  if (!shape.starts_in_reasoning && !shape.may_reason) return rules.finish(reply);
  const text::ReasoningMarks& marks = text::marks_of(shape.reasoning);
  const bool is_harmony = shape.reasoning == ReasoningFormat::Harmony;
  const Expression opener = is_harmony ? literal(marks.open) : sequence({"[\\n]?", literal(marks.open)});
  const Expression rest = is_harmony
                              ? sequence({harmony_text(rules), literal(marks.ending)})
                              : sequence({rules.bytes_without({marks.close}), literal(marks.close), "[\\n]{0,2}"});
  return rules.finish(
      sequence({shape.starts_in_reasoning ? rest : maybe(sequence({opener, rest})), rules.named(reply)}));
}

Expression answer_within(const Json& schema, Rules& rules) {
  Expression answer = text::JsonRules(schema, rules).value({&schema});
  if (answer.empty()) throw InputError("no value satisfies the schema");
  return answer;
}

// Text in which the parser finds neither a call nor reasoning.
Expression plain_text(const text::Markup& markup, const ReplyShape& shape, Rules& rules) {
  std::vector<std::string_view> markers;
  if (!markup.block_open.empty()) markers.push_back(markup.block_open);
  if (markup.pads_values || markup.names_outside) markers.push_back(markup.name_open);
  if (shape.reasoning == ReasoningFormat::Gemma4) markers.insert(markers.end(), {"<|channel>", "<channel|>"});
  if (shape.reasoning == ReasoningFormat::Harmony) markers.insert(markers.end(), {harmony::kEnd, "<|start|>"});
  if (shape.reasoning == ReasoningFormat::Think && shape.may_reason) markers.push_back(text::kThinkOpen);
  Expression anything = rules.bytes_without(markers);
  if (markup.format != CallFormat::Llama3) return anything;
  return sequence({(~(Characters::of(text::kBlank) | Characters::of("{<"))).expression(), anything});
}

// A call is a message of its own, which a preamble may precede.
Expression harmony_reply(const Expression& call, const CallChoice& choice, const ReplyShape& shape, Rules& rules) {
  if (choice.required) return call;
  if (choice.answer_schema) return text::choice({call, as_answer(answer_within(*choice.answer_schema, rules), shape)});
  const Expression preamble =
      sequence({literal(harmony::kPreamble), harmony_text(rules), literal(harmony::kNextMessage)});
  return sequence({maybe(preamble), text::choice({call, as_answer(harmony_text(rules), shape)})});
}

}  // namespace

GrammarSource constrain_to_schema(const Json& schema, const ReplyShape& shape) {
  Rules rules;
  return after_reasoning(as_answer(answer_within(schema, rules), shape), shape, rules);
}

GrammarSource constrain_to_regex(const std::string& pattern, const ReplyShape& shape) {
  Rules rules;
  const Expression answer = text::whole_matches(pattern, rules, [](const Characters& set) { return set.expression(); });
  if (answer.empty()) throw InputError("no text matches the pattern '{}'", pattern);
  return after_reasoning(as_answer(answer, shape), shape, rules);
}

GrammarSource constrain_to_ebnf(const std::string& rules, const ReplyShape& shape) {
  Rules all(rules);
  check_grammar_syntax(all.text());
  return after_reasoning(as_answer("root", shape), shape, all);
}

GrammarSource constrain_to_calls(const Json& tools, const CallChoice& choice, const ReplyShape& shape) {
  if (shape.format == CallFormat::None) {
    throw InputError("a tool call cannot be enforced: the model's chat template has no call format that is known");
  }
  std::vector<text::Tool> offered = text::list_tools(tools);
  if (offered.empty()) throw InputError("a tool call cannot be enforced without tools");
  std::erase_if(offered, [&](const text::Tool& tool) { return !choice.name.empty() && tool.name != choice.name; });
  if (offered.empty()) throw InputError("the chosen tool '{}' is not among the tools", choice.name);

  const text::Markup& markup = text::markup_of(shape.format);
  Rules rules;
  const Expression calls = rules.named(text::calls_of(offered, markup, choice.parallel, rules));
  if (shape.format == CallFormat::Harmony)
    return after_reasoning(harmony_reply(calls, choice, shape, rules), shape, rules);
  Expression reply = sequence({"[\\n]?", calls});
  if (!choice.required && choice.answer_schema) {
    reply = text::choice({reply, answer_within(*choice.answer_schema, rules)});
  } else if (!choice.required) {
    const Expression answer = plain_text(markup, shape, rules);
    reply = shape.format == CallFormat::Llama3 ? text::choice({reply, answer}) : sequence({answer, maybe(calls)});
  }
  return after_reasoning(as_answer(reply, shape), shape, rules);
}

}  // namespace ferrule
