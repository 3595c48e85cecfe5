#include <algorithm>
#include <unordered_map>

#include "text/jinja/budget.h"
#include "text/jinja/builtins.h"
#include "text/jinja/strings.h"
#include "text/unicode.h"

namespace ferrule::jinja {
namespace {

using Kind = Value::Kind;
using Methods = std::unordered_map<std::string_view, Builtin>;

int64_t limit_from(const Value& argument) { return argument.absent() ? -1 : argument.integer(); }

template <Side At>
Value strip(const Value& self, const Arguments& arguments) {
  spend(self.text().size());
  return Value::of_view(stripped(self.text(), At, arguments.bind("strip", {"chars"})[0]));
}

template <Side At>
bool has_affix(std::string_view text, const Value& affix) {
  spend(kStepWork + affix.text().size());
  return At == Side::Left ? text.starts_with(affix.text()) : text.ends_with(affix.text());
}

template <Side At>
Value has_any_affix(const Value& self, const Arguments& arguments) {
  const Value affix = arguments.bind(At == Side::Left ? "startswith" : "endswith", {"affix"})[0];
  const auto matches = [&](const Value& candidate) { return has_affix<At>(self.text(), candidate); };
  return Value::of_bool(affix.is(Kind::Tuple) ? std::ranges::any_of(affix.items(), matches) : matches(affix));
}

template <Side At>
Value remove_affix(const Value& self, const Arguments& arguments) {
  const Value affix = arguments.bind(At == Side::Left ? "removeprefix" : "removesuffix", {"affix"})[0];
  if (!has_affix<At>(self.text(), affix)) return self;
  const size_t length = affix.text().size();
  return Value::of_text(self.text().substr(At == Side::Left ? length : 0, self.text().size() - length));
}

template <Side From>
Value split_text(const Value& self, const Arguments& arguments) {
  const Items bound = arguments.bind("split", {"sep", "maxsplit"});
  spend(self.text().size());
  return Value::of_items(split(self.text(), bound[0], limit_from(bound[1]), From));
}

template <Side From>
Value find_text(const Value& self, const Arguments& arguments) {
  const Value part = arguments.bind("find", {"sub"})[0];
  const std::string_view whole = self.text();
  spend_on_search(whole, part.text());
  const size_t at = From == Side::Left ? whole.find(part.text()) : whole.rfind(part.text());
  return at == std::string_view::npos ? Value::of_int(-1) : Value::of_size(text::count_characters(whole.substr(0, at)));
}

template <Casing To>
Value recase(const Value& self, const Arguments& /*arguments*/) {
  return Value::of_text(recased(self.text(), To));
}

Value count_text(const Value& self, const Arguments& arguments) {
  const Value part = arguments.bind("count", {"sub"})[0];
  return Value::of_size(part.text().empty() ? self.length() + 1 : split(self.text(), part, -1, Side::Left).size() - 1);
}

Value replace(const Value& self, const Arguments& arguments) {
  const Items bound = arguments.bind("replace", {"old", "new", "count"});
  return Value::of_text(with_replacements(self.text(), bound[0].text(), bound[1].text(), limit_from(bound[2])));
}

Value splitlines(const Value& self, const Arguments& arguments) {
  return Value::of_items(split_lines(self.text(), arguments.bind("splitlines", {"keepends"})[0].truthy()));
}

Value join(const Value& self, const Arguments& arguments) {
  const Value parts = arguments.bind("join", {"iterable"})[0].iterated();
  for (const Value& part : parts.items()) {
    if (!part.is_text()) throw part.not_a("a string to join");
  }
  return Value::of_text(joined(parts.items(), self.text()));
}

Value format(const Value& self, const Arguments& arguments) {
  spend(self.text().size());
  return Value::of_text(brace_formatted(self.text(), arguments));
}

Value get(const Value& self, const Arguments& arguments) {
  const Items bound = arguments.bind("get", {"key", "default"});
  if (const Value* found = find_entry(self.entries(), bound[0])) return *found;
  return arguments.positional.size() > 1 ? bound[1] : Value::none();
}

Value items(const Value& self, const Arguments& /*arguments*/) { return Value::of_items(pairs_of(self), Kind::View); }

Value keys(const Value& self, const Arguments& /*arguments*/) {
  return Value::of_items(self.iterated().items(), Kind::View);
}

Value values(const Value& self, const Arguments& /*arguments*/) {
  Items found;
  for (const auto& entry : self.entries()) found.push_back(entry.second);
  return Value::of_items(std::move(found), Kind::View);
}

Value copy(const Value& self, const Arguments& /*arguments*/) { return self; }

Value count_items(const Value& self, const Arguments& arguments) {
  const Value wanted = arguments.bind("count", {"value"})[0];
  return Value::of_int(std::ranges::count_if(self.items(), [&](const Value& item) { return equal(item, wanted); }));
}

Value index_of_item(const Value& self, const Arguments& arguments) {
  const Value wanted = arguments.bind("index", {"value"})[0];
  const auto found = std::ranges::find_if(self.items(), [&](const Value& item) { return equal(item, wanted); });
  if (found == self.items().end()) throw InputError("index did not find its value in the list");
  return Value::of_int(found - self.items().begin());
}

Value cycle(const Value& self, const Arguments& arguments) {
  if (arguments.positional.empty()) throw InputError("loop.cycle needs values");
  return arguments.positional[self.loop_index() % arguments.positional.size()];
}

// None of them changes its object, as in the sandbox that transformers uses.
const Methods* methods_of(const Value& self) {
  static const Methods of_text = {
      {"strip", strip<Side::Both>},
      {"lstrip", strip<Side::Left>},
      {"rstrip", strip<Side::Right>},
      {"startswith", has_any_affix<Side::Left>},
      {"endswith", has_any_affix<Side::Right>},
      {"removeprefix", remove_affix<Side::Left>},
      {"removesuffix", remove_affix<Side::Right>},
      {"split", split_text<Side::Left>},
      {"rsplit", split_text<Side::Right>},
      {"splitlines", splitlines},
      {"find", find_text<Side::Left>},
      {"rfind", find_text<Side::Right>},
      {"count", count_text},
      {"replace", replace},
      {"join", join},
      {"format", format},
      {"lower", recase<Casing::Lower>},
      {"upper", recase<Casing::Upper>},
      {"capitalize", recase<Casing::Capitalized>},
      {"title", recase<Casing::TitleAfterNonLetters>},
  };
  static const Methods of_dict = {{"get", get}, {"items", items}, {"keys", keys}, {"values", values}, {"copy", copy}};
  static const Methods of_list = {{"count", count_items}, {"index", index_of_item}, {"copy", copy}};
  static const Methods of_loop = {{"cycle", cycle}};
  if (self.is_text()) return &of_text;
  if (self.is(Kind::Dict)) return &of_dict;
  if (self.is_indexable()) return &of_list;
  return self.is(Kind::Loop) ? &of_loop : nullptr;
}

}  // namespace

Builtin find_method(const Value& self, std::string_view name) {
  const Methods* methods = methods_of(self);
  if (methods == nullptr) return nullptr;
  spend(name.size());
  const auto found = methods->find(name);
  return found != methods->end() ? found->second : nullptr;
}

}  // namespace ferrule::jinja
