#include "text/rules/call_rules.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "text/reply/harmony.h"
#include "text/reply/literals.h"
#include "text/reply/probe.h"
#include "text/rules/json_rules.h"
#include "text/rules/pattern.h"
#include "text/unicode.h"

namespace ferrule::text {
namespace {

void check_name(std::string_view name) {
  const auto is_unsafe = [](char letter) {
    return static_cast<uint8_t>(letter) < ' ' || std::string_view("<>\"\\").find(letter) != std::string_view::npos;
  };
  if (name.empty() || name.size() > kMaxRun || name.starts_with(' ') || name.ends_with(' ') ||
      std::ranges::any_of(name, is_unsafe)) {
    throw InputError("'{}' cannot be a name in a tool call: use 1 to {} bytes, without <, >, \", \\ or line breaks",
                     name.substr(0, kMaxRun), kMaxRun);
  }
}

// Between tags. GLM's templates have a line break there up to version 4.6.
Expression gap(const Markup& markup) { return markup.format == CallFormat::Glm ? "[\\n]?" : literal("\n"); }

// The arguments of one tool, where each has a tag and strings are bare.
class TaggedArguments {
 public:
  TaggedArguments(const Json& parameters, const Markup& markup, JsonRules& json, Rules& rules)
      : parameters_(parameters), markup_(markup), json_(json), rules_(rules) {}

  Expression of(const Variant& variant) {
    if (variant.values) throw InputError("'enum' and 'const' cannot be enforced on the whole of a tool's parameters");
    const auto write = [&](const Expression& key, const Schemas& schemas, std::optional<std::string_view> name) {
      return entry(key, schemas, name);
    };
    const auto [entries, may_be_empty] = json_.properties(variant, {Expression(kEmptyText), write, false});
    return may_be_empty ? maybe(entries) : entries;
  }

 private:
  Expression entry(const Expression& key, const Schemas& schemas, std::optional<std::string_view> name) {
    if (name) check_name(*name);
    const std::vector<Variant> variants = json_.variants(schemas);
    const Characters misread = misleading_starts(variants, parameter_type(parameters_, name.value_or("")).types);
    rules_.spend(512);
    std::vector<Expression> values;
    for (const Variant& variant : variants) {
      values.push_back(rules_.named(json_.value(variant, kAnyType & ~kString)));
      if (markup_.pads_values) values.push_back(python_constants(variant));
      if ((variant.types & kString) != 0) values.push_back(rules_.named(bare_string(variant, misread)));
    }
    const std::string pad = markup_.pads_values ? "\n" : "";
    const Expression opener =
        markup_.value_open.empty() ? literal(pad) : sequence({gap(markup_), literal(markup_.value_open)});
    return sequence({literal(markup_.key_open), key, literal(markup_.key_close), opener, choice(values),
                     literal(pad + std::string(markup_.value_close)), gap(markup_)});
  }

  // True, False and None, as these formats' templates print them.
  static Expression python_constants(const Variant& variant) {
    std::vector<Expression> constants;
    for (const Json& constant : {Json(true), Json(false), Json()}) {
      const auto is_it = [&](const Json* value) { return *value == constant; };
      if ((variant.types & type_of(constant)) != 0 && (!variant.values || std::ranges::any_of(*variant.values, is_it)))
        constants.push_back(literal(python_literal(constant)));
    }
    return choice(constants);
  }

  // A string must not start like another type that the parser would take it for, unless all of that type is valid.
  static Characters misleading_starts(const std::vector<Variant>& variants, Types read_as) {
    for (const Variant& variant : variants) {
      if (variant.values) continue;
      read_as &= ~(variant.types & ((variant.range.is_free() ? kNumber : 0) | (variant.describes_items ? 0 : kArray) |
                                    (variant.describes_properties ? 0 : kObject)));
    }
    const std::string starts = format_text("{}{}{}", (read_as & kNumber) != 0 ? "-0123456789" : "",
                                           (read_as & kArray) != 0 ? "[" : "", (read_as & kObject) != 0 ? "{" : "");
    return Characters::of(starts.empty() ? "" : starts + std::string(kBlank));
  }

  Expression bare_string(const Variant& variant, const Characters& misread) {
    if (variant.values) {
      std::vector<Expression> listed;
      for (const Json* value : *variant.values) {
        if (value->is_string()) listed.push_back(literal(value->get_ref<const std::string&>()));
      }
      return choice(listed);
    }
    if (!variant.format.empty())
      return texts_of_format(variant.format, variant.length, rules_,
                             [](const Characters& set) { return set.expression(); });
    const Characters bracket = Characters::of("<");
    if (variant.pattern) {
      // A wide class would let the value run over its closing tag.
      return texts_with_match(*variant.pattern, variant.length, rules_, [&](const Characters& set) {
        return (set.contains('/') ? set - bracket : set).expression();
      });
    }
    const auto [least, most] = variant.length;
    if (least > most) return "";
    std::vector<std::string_view> markers = {markup_.value_close};
    if (markup_.pads_values) markers.insert(markers.end(), {markup_.key_open, markup_.call_close});
    // Stray bytes would not be counted, and would come out as a character each.
    const Expression rest =
        most == kUnbounded ? rules_.bytes_without(markers) : rules_.text_without(markers, ~Characters());
    if (!misread.contains(' ') || most == 0) return rules_.with_length_in_tags(variant.length, ~Characters(), "", rest);

    const auto after = [&](const Expression& start, int64_t taken) {
      const Count left = {std::max<int64_t>(least - taken, 0), most == kUnbounded ? most : most - taken};
      return sequence({start, rules_.with_length_in_tags(left, ~Characters(), "", rest)});
    };
    return choice({least == 0 ? Expression(kEmptyText) : "", after((~(misread | bracket)).expression(), 1),
                   after(sequence({literal("<"), (~Characters::of("</")).expression()}), 2)});
  }

  const Json& parameters_;
  const Markup& markup_;
  JsonRules& json_;
  Rules& rules_;
};

// The name of a tool ends at the first blank or bracket in the formats that do not put it between quotes or tags.
void check_bare_name(std::string_view name, const Markup& markup) {
  const size_t most = kMaxRun - harmony::kFunctions.size();
  if (name.size() <= most && name.find_first_of("{}[](),' ") == std::string_view::npos) return;
  throw InputError(
      "it cannot be called in the format {}: use a name of at most {} bytes, without spaces, brackets, "
      "commas or quotes",
      markup.name, most);
}

// key=value, as in a call of a Python function.
Expression keyword_arguments(const Variant& variant, JsonRules& json) {
  if (variant.values) throw InputError("'enum' and 'const' cannot be enforced on the whole of a tool's parameters");
  const auto write = [&](const Expression& key, const Schemas& schemas, std::optional<std::string_view> name) {
    if (name && !is_bare_key(*name))
      throw InputError("'{}' cannot be a keyword in a Python call", name->substr(0, kMaxRun));
    return sequence({key, literal("="), json.value(schemas)});
  };
  const auto [entries, may_be_empty] = json.properties(variant, {sequence({literal(","), "[ ]?"}), write, false});
  return may_be_empty ? maybe(entries) : entries;
}

// The recipient comes before or after the channel.
Expression harmony_header(std::string_view name, Rules& rules) {
  const Expression recipient = literal(format_text(" to={}{}", harmony::kFunctions, name));
  const Expression channel = literal("<|channel|>commentary");
  const Expression type = choice({literal(" json"), sequence({"[ ]?", literal("<|constrain|>json")})});
  return sequence({choice({sequence({recipient, channel}), sequence({channel, recipient})}),
                   rules.named(sequence({maybe(type), literal("<|message|>")}))});
}

Expression call_of(const Tool& tool, const Markup& markup, Rules& rules) {
  check_name(tool.name);
  const bool is_tagged = !markup.value_close.empty();
  if (markup.syntax != Syntax::Json || markup.format == CallFormat::Harmony) check_bare_name(tool.name, markup);
  const Json no_parameters = {{"properties", Json::object()}};
  const Json& parameters = tool.parameters ? *tool.parameters : no_parameters;
  JsonRules json(parameters, rules, is_tagged ? std::vector{markup.value_close} : std::vector<std::string_view>(),
                 markup.syntax);
  TaggedArguments tagged(parameters, markup, json, rules);
  std::vector<Expression> forms;
  for (const Variant& variant : json.variants({&parameters})) {
    if ((variant.types & kObject) == 0) continue;
    forms.push_back(is_tagged                         ? tagged.of(variant)
                    : markup.syntax == Syntax::Python ? keyword_arguments(variant, json)
                                                      : json.value(variant, kObject));
  }
  const Expression arguments = rules.named(choice(forms));
  if (arguments.empty()) throw InputError("no object satisfies its parameters");
  if (markup.format == CallFormat::Harmony) return sequence({harmony_header(tool.name, rules), arguments});
  if (markup.syntax == Syntax::Python) return sequence({literal(tool.name), literal("("), arguments, literal(")")});
  if (markup.syntax == Syntax::Gemma) {
    return sequence({literal(format_text("{}{}{}", markup.block_open, markup.name_open, tool.name)), arguments,
                     literal(markup.call_close)});
  }
  if (markup.names_outside) {
    return sequence({literal(format_text("{}{}{}", markup.name_open, tool.name, markup.name_close)), arguments,
                     literal(markup.call_close)});
  }
  if (markup.is_json()) {
    return sequence(
        {literal(format_text(R"({{"name": "{}", "{}": )", tool.name, markup.arguments_key)), arguments, literal("}")});
  }
  return sequence({literal(format_text("{}{}{}", markup.name_open, tool.name, markup.name_close)), gap(markup),
                   arguments, literal(markup.call_close)});
}

// A tool that is not strict must fail no request, so it gets the closest schema that can be enforced.
Expression loose_call_of(Tool tool, const Markup& markup, Rules& rules) {
  if (tool.strict || tool.parameters == nullptr) return call_of(tool, markup, rules);
  const Json& given = *tool.parameters;
  const Json any_object = {{"type", "object"}};
  for (const Json& parameters : {given, loosened(given, false), loosened(given, true)}) {
    tool.parameters = &parameters;
    try {
      Rules trial;  // a failure leaves half of its rules behind
      call_of(tool, markup, trial);
    } catch (const InputError&) {
      continue;
    }
    return call_of(tool, markup, rules);
  }
  tool.parameters = &any_object;
  return call_of(tool, markup, rules);
}

}  // namespace

Expression calls_of(const std::vector<Tool>& tools, const Markup& markup, bool parallel, Rules& rules) {
  std::vector<Expression> calls;
  for (const Tool& tool : tools) {
    try {
      calls.push_back(loose_call_of(tool, markup, rules));
    } catch (const InputError& error) {
      throw InputError("tool '{}': {}", tool.name.substr(0, kMaxRun), error.what());
    }
  }
  Expression call = rules.named(choice(calls));
  // Llama 3's templates take one call a turn.
  if (markup.format == CallFormat::Llama3) return sequence({maybe(literal(markup.block_open)), call});
  if (markup.format == CallFormat::Harmony) return call;  // the token that ends it is a stop token

  const auto list = [&](const Expression& separator) {
    return parallel ? sequence({call, repeated(sequence({separator, call}), {})}) : call;
  };
  if (markup.syntax == Syntax::Gemma) return list(Expression(kEmptyText));
  if (markup.syntax == Syntax::Python) {
    return sequence({literal(markup.block_open), literal("["), list(sequence({literal(","), "[ ]?"})), literal("]"),
                     literal(markup.block_close)});
  }
  if (markup.lists_calls)
    return sequence({literal(markup.block_open), "[ ]?", literal("["), list(literal(", ")), literal("]")});
  if (markup.names_outside) return sequence({literal(markup.block_open), list("[\\n]?"), literal(markup.block_close)});

  const auto several = [&](const Expression& one) {
    return parallel ? sequence({one, repeated(sequence({gap(markup), one}), {})}) : one;
  };
  if (markup.block_close.empty()) return several(rules.named(sequence({literal(markup.block_open), call})));
  const auto block = [&](const Expression& content) {
    return rules.named(
        sequence({literal(markup.block_open), gap(markup), content, gap(markup), literal(markup.block_close)}));
  };
  return markup.format == CallFormat::MiniMax ? block(several(call)) : several(block(call));
}

}  // namespace ferrule::text
