#include "text/rules/json_rules.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "text/json_values.h"
#include "text/reply/literals.h"
#include "text/reply/probe.h"
#include "text/rules/pattern.h"
#include "text/unicode.h"

namespace ferrule::text {
namespace {

constexpr size_t kMaxSchemaBytes = size_t{256} << 10;

// Those that stand for themselves in a string.
Characters plain_characters(std::string_view quote) {
  return quote == kGemmaQuote ? ~Characters() : ~(Characters(0, 0x1F) | Characters::of("\\") | Characters::of(quote));
}

// `count` entries, of which there is at least one.
Expression list(const Expression& entry, const Expression& separator, Count count) {
  if (count.most == 0 || count.least > count.most) return "";
  const Count more = {std::max<int64_t>(count.least - 1, 0), count.most == kUnbounded ? kUnbounded : count.most - 1};
  return sequence({entry, repeated(sequence({separator, entry}), more)});
}

}  // namespace

JsonRules::JsonRules(const Json& root, Rules& rules, std::vector<std::string_view> markers, Syntax syntax)
    : root_(root), rules_(rules), markers_(std::move(markers)), syntax_(syntax) {
  const size_t bytes = json_text(root).size();
  if (bytes > kMaxSchemaBytes) {
    throw InputError("the schema has {}; the limit is {}", format_bytes(bytes), format_bytes(kMaxSchemaBytes));
  }
  rules_.spend(bytes);
}

Expression JsonRules::value(const Schemas& schemas) {
  // Without repeats, a schema that refers to itself comes back to a list that is known.
  Schemas distinct;
  for (const Json* schema : schemas) {
    const Json* reference = schema->size() == 1 ? member(*schema, "$ref") : nullptr;
    if (const Json* target = reference ? resolve_reference(root_, *reference) : nullptr) schema = target;
    const bool says_nothing = *schema == true || *schema == Json::object();
    if (!says_nothing && std::ranges::find(distinct, schema) == distinct.end()) distinct.push_back(schema);
  }
  rules_.spend(1 + schemas.size() * distinct.size());
  const auto [entry, is_new] = known_.try_emplace(distinct);
  Known& known = entry->second;
  if (!is_new && known.in_progress && known.name.empty()) known.name = rules_.reserve();
  if (!is_new) return known.name;

  if (++depth_ > kMaxNesting) throw InputError("the schema nests over {} levels deep", kMaxNesting);
  std::vector<Expression> alternatives;
  for (const Variant& variant : variants(distinct)) alternatives.push_back(rules_.named(value(variant, kAnyType)));
  --depth_;
  known.in_progress = false;
  const Expression body = choice(alternatives);
  if (known.name.empty()) return known.name = body.starts_with('(') ? rules_.named(body) : body;
  if (body.empty()) throw InputError("no value satisfies a part of the schema that refers to itself");
  rules_.define(known.name, body);
  return known.name;
}

Expression JsonRules::value(const Variant& variant, Types types) {
  types &= variant.types;
  std::vector<Expression> forms;
  if (variant.values) {
    for (const Json* listed : *variant.values) {
      if ((type_of(*listed) & types) != 0) forms.push_back(exactly(*listed));
    }
    return choice(forms);
  }
  if ((types & kObject) != 0) forms.push_back(object(variant));
  if ((types & kArray) != 0) forms.push_back(array(variant));
  if ((types & kString) != 0)
    forms.push_back(rules_.named(quoted([&](std::string_view quote) { return string_content(variant, quote); })));
  if ((types & kNumber) != 0) {
    forms.push_back(rules_.named((types & kFraction) != 0 ? variant.range.decimals() : variant.range.integers()));
  }
  if ((types & kBoolean) != 0) forms.insert(forms.end(), {exactly(true), exactly(false)});
  if ((types & kNull) != 0) forms.push_back(exactly(nullptr));
  return choice(forms);
}

// Bounded, since a weak model would otherwise go on with it for ever.
Expression JsonRules::blank() {
  return syntax_ == Syntax::Gemma ? Expression(kEmptyText) : rules_.named(R"("" | " " | "\n" [ \t]{0,40})");
}

Expression JsonRules::exactly(const Json& listed) const {
  const std::string json = spaced_json(listed);
  if (syntax_ == Syntax::Gemma)
    return json.find(json_escaped(kGemmaQuote)) == std::string::npos ? literal(gemma_literal(listed)) : "";
  const std::string python = syntax_ == Syntax::Python ? python_literal(listed) : json;
  return choice({literal(json), python != json ? literal(python) : ""});
}

Expression JsonRules::quoted(const std::function<Expression(std::string_view quote)>& content) const {
  const auto between = [&](std::string_view quote) {
    return sequence({literal(quote), content(quote), literal(quote)});
  };
  if (syntax_ == Syntax::Gemma) return between(kGemmaQuote);
  return choice({between("\""), syntax_ == Syntax::Python ? between("'") : ""});
}

Expression JsonRules::spell(const Characters& set, std::string_view quote) {
  // A wide class would let the string run over its closing quote.
  if (quote == kGemmaQuote) return (set.contains('|') ? set - Characters::of("<") : set).expression();
  std::vector<Expression> forms = {(set - ~plain_characters(quote)).expression()};
  for (char code = 0; code <= '\\'; ++code) {
    const bool is_common = code == quote[0] || std::string_view("\\\n\r\t").find(code) != std::string_view::npos;
    if (set.contains(code) && (is_common || (code < ' ' && forms[0].empty()))) {
      forms.push_back(literal(code == '\'' ? "\\'" : json_escaped({&code, 1})));
    }
  }
  return forms.size() == 1 ? forms[0] : rules_.named(choice(forms));
}

Expression JsonRules::any_characters(std::string_view quote) {
  if (quote == kGemmaQuote) return rules_.bytes_without({quote});
  const Expression escape =
      rules_.named(std::string(syntax_ == Syntax::Python ? R"(["'\\bfnrt])" : R"(["\\/bfnrt])") +
                   R"( | "u" ([0-9a-cA-CefEF] [0-9a-fA-F] | [dD] [0-7] | )"
                   R"([dD] [89abAB] [0-9a-fA-F] [0-9a-fA-F] "\\u" [dD] [c-fC-F]) [0-9a-fA-F] [0-9a-fA-F])");
  const Expression plain = rules_.text_without(markers_, plain_characters(quote));
  return sequence({plain, repeated(sequence({literal("\\"), escape, plain}), {})});
}

Expression JsonRules::string_content(const Variant& variant, std::string_view quote) {
  const Spelling spelling = [&](const Characters& set) { return spell(set, quote); };
  if (!variant.format.empty()) return texts_of_format(variant.format, variant.length, rules_, spelling);
  if (variant.pattern) return texts_with_match(*variant.pattern, variant.length, rules_, spelling);
  if (variant.length.is_free()) return any_characters(quote);
  const Characters plain = plain_characters(quote);
  if (quote == kGemmaQuote) {
    // Stray bytes would not be counted, and would come out as a character each.
    const bool is_bounded = variant.length.most != kUnbounded;
    return rules_.with_length_in_tags(variant.length, plain, "",
                                      is_bounded ? rules_.text_without({quote}, plain) : any_characters(quote));
  }
  const Expression escape = spell(Characters::of(quote) | Characters::of("\\\n\r\t"), quote);
  return markers_.empty() ? rules_.with_length(variant.length, plain, escape, any_characters(quote))
                          : rules_.with_length_in_tags(variant.length, plain, escape, any_characters(quote));
}

Expression JsonRules::array(const Variant& variant) {
  const Count count = variant.item_count;
  const auto tuple_length = std::min(static_cast<int64_t>(variant.tuple_length()), count.most);
  const Expression separator = sequence({literal(","), blank()});
  rules_.spend(tuple_length * variant.parts.size());

  // Built from the back: one or more items, from this one on.
  const Count further = {std::max<int64_t>(count.least - tuple_length, 0),
                         count.most == kUnbounded ? kUnbounded : count.most - tuple_length};
  Expression items = further.most > 0 ? list(value(variant.of_item(tuple_length)), separator, further) : "";
  for (int64_t index = tuple_length - 1; index >= 0; --index) {
    const Expression more = sequence({separator, items});
    items = rules_.named(sequence({value(variant.of_item(index)), index + 1 < count.least ? more : maybe(more)}));
  }
  return choice(
      {count.least == 0 ? literal("[]") : "", sequence({literal("["), blank(), items, blank(), literal("]")})});
}

Expression JsonRules::object(const Variant& variant) {
  const auto entry = [&](const Expression& key, const Schemas& schemas, std::optional<std::string_view> /*name*/) {
    return sequence({key, literal(":"), syntax_ == Syntax::Gemma ? Expression(kEmptyText) : "[ ]?", value(schemas)});
  };
  const auto [entries, may_be_empty] = properties(variant, {sequence({literal(","), blank()}), entry});
  return choice({may_be_empty ? literal("{}") : "", sequence({literal("{"), blank(), entries, blank(), literal("}")})});
}

std::pair<Expression, bool> JsonRules::properties(const Variant& variant, const Layout& layout) {
  std::vector<Property> declared = variant.properties();
  if (syntax_ == Syntax::Gemma) std::ranges::stable_sort(declared, sorts_before, &Property::name);
  rules_.spend((declared.size() + 1) * (variant.parts.size() + declared.size() / 8));
  const auto required = std::ranges::count(declared, true, &Property::required);
  const Count count = variant.property_count;
  // Further keys may repeat one another, so they do not count towards a least number.
  if (count.least > std::max<int64_t>(required, 1)) {
    throw InputError("'minProperties' cannot be enforced above 1 and the number of 'required' properties");
  }
  if (count.most < static_cast<int64_t>(declared.size())) {
    throw InputError("'maxProperties' cannot be enforced below the number of declared properties");
  }
  const Expression key = further_key(variant, declared, layout.quotes_keys);
  const Expression further = key.empty() ? "" : rules_.named(layout.entry(key, variant.of_property({}), {}));
  const Count further_count = {0, count.most == kUnbounded ? kUnbounded : count.most - std::ssize(declared)};

  // Built from the back: what may follow an entry, and the ways to start with this property or a later one.
  std::vector<Expression> starts = {list(further, layout.separator, further_count)};
  Expression rest = repeated(sequence({layout.separator, further}), further_count);
  for (auto property = declared.rbegin(); property != declared.rend(); ++property) {
    const bool is_bare = !layout.quotes_keys || (syntax_ == Syntax::Gemma && is_bare_key(property->name));
    const Expression name = is_bare ? literal(property->name) : exactly(property->name);
    const Expression entry = rules_.named(layout.entry(name, variant.of_property(property->name), property->name));
    if (property->required) starts.clear();
    starts.push_back(sequence({entry, rest}));
    const Expression next = sequence({layout.separator, entry});
    rest = rules_.named(sequence({property->required ? next : maybe(next), rest}));
  }
  return {choice(starts), required == 0 && count.least == 0};
}

Expression JsonRules::further_key(const Variant& variant, const std::vector<Property>& declared, bool is_quoted) {
  const std::vector<Variant> names = variants(variant.of_property_names());
  const auto admits_all = [](const Variant& name) {
    return (name.types & kString) != 0 && !name.values && !name.pattern && name.length.is_free();
  };
  const bool restricted = std::ranges::none_of(names, admits_all);
  if (restricted && (!declared.empty() || !is_quoted)) {
    throw InputError("'propertyNames' can be enforced only on a nested object without 'properties' and 'required'");
  }
  if (!variant.has_further_properties()) return "";
  if (restricted) {
    std::vector<Expression> keys;
    for (const Variant& name : names) keys.push_back(value(name, kString));
    return choice(keys);
  }
  std::vector<std::string_view> taken;
  for (const Property& property : declared) {
    if (property.name.size() > kMaxRun) throw InputError("the name of a property has over {} bytes", kMaxRun);
    taken.push_back(property.name);
  }
  const auto other_string = [&](std::string_view quote) {
    if (taken.empty()) return any_characters(quote);
    const Characters starts = plain_characters(quote) - Characters::of(quote == kGemmaQuote ? "<" : "");
    return rules_.other_than(taken, starts, any_characters(quote), true);
  };
  Expression in_quotes = is_quoted ? quoted(other_string) : "";
  if (is_quoted && syntax_ != Syntax::Gemma) return in_quotes;
  const Characters letters = Characters('a', 'z') | Characters('A', 'Z') | Characters('0', '9') | Characters::of("_.-");
  taken.emplace_back("");
  return choice({in_quotes, rules_.other_than(taken, letters, repeated(letters.expression(), {0, 64}), true)});
}

}  // namespace ferrule::text
