#include <algorithm>
#include <cmath>
#include <optional>
#include <unordered_map>

#include "core/parse_float.h"
#include "text/jinja/budget.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

namespace ferrule::jinja {
namespace {

using Kind = Value::Kind;

Value or_else(const Value& argument, const Value& fallback) { return argument.defined() ? argument : fallback; }

// Text

Value string(const Value& self, const Arguments& /*arguments*/) {
  return self.is_text() ? self : Value::of_text(to_text(self));
}

Value safe(const Value& self, const Arguments& /*arguments*/) { return Value::of_text(to_text(self), Kind::Markup); }

Value escape(const Value& self, const Arguments& /*arguments*/) {
  return Value::of_text(to_escaped(self), Kind::Markup);
}

Value trim(const Value& self, const Arguments& arguments) {
  return Value::of_view(stripped(to_text(self), Side::Both, arguments.bind("trim", {"chars"})[0]));
}

template <Casing To>
Value recase(const Value& self, const Arguments& /*arguments*/) {
  return Value::of_text(recased(to_text(self), To));
}

Value replace(const Value& self, const Arguments& arguments) {
  const Items bound = arguments.bind("replace", {"old", "new", "count"});
  const int64_t limit = bound[2].absent() ? -1 : bound[2].integer();
  return Value::of_text(with_replacements(to_text(self), to_text(bound[0]), to_text(bound[1]), limit));
}

Value format(const Value& self, const Arguments& arguments) {
  if (!arguments.named.empty()) throw InputError("the filter 'format' with named arguments is not supported");
  return Value::of_text(percent_formatted(to_text(self), arguments.positional));
}

std::string indentation(const Value& width) {
  return width.is_text() ? to_text(width) : repeated(" ", width.integer());
}

Value indent(const Value& self, const Arguments& arguments) {
  const Items bound = arguments.bind("indent", {"width", "first", "blank"});
  const std::string margin = indentation(or_else(bound[0], Value::of_int(4)));
  spend(margin.size());
  const Items lines = split_lines(self.text() + '\n', false);
  std::string result = bound[1].truthy() ? margin : "";
  for (const Value& line : lines) {
    if (&line != lines.data()) result.append("\n").append(line.truthy() || bound[2].truthy() ? margin : "");
    result += line.text();
    check_text_size(result.size());
  }
  return Value::of_text(std::move(result));
}

// transformers' own, which leaves HTML alone.
Value tojson(const Value& self, const Arguments& arguments) {
  const Items bound = arguments.bind("tojson", {"ensure_ascii", "indent", "separators", "sort_keys"});
  JsonStyle style{.ensure_ascii = bound[0].truthy(), .sort_keys = bound[3].truthy()};
  if (!bound[1].absent()) {
    style.indent = indentation(bound[1]);
    spend(style.indent->size());
    style.item_separator = ",";
  }
  if (!bound[2].absent()) {
    if (bound[2].items().size() != 2) throw InputError("tojson needs two separators");
    style.item_separator = to_text(bound[2].items()[0]);
    style.key_separator = to_text(bound[2].items()[1]);
  }
  return Value::of_text(to_json(self, style));
}

// Numbers

template <class Number>
std::optional<Number> parse_number(const Value& value) {
  if (!value.is_text()) return std::nullopt;
  spend(value.text().size());
  std::string_view digits = stripped(value.text(), Side::Both);
  if (digits.starts_with('+')) digits.remove_prefix(1);
  Number number = 0;
  const auto [end, error] = number_from_chars(digits.data(), digits.data() + digits.size(), number);
  return error == std::errc() && end == digits.data() + digits.size() ? std::optional(number) : std::nullopt;
}

std::optional<double> as_real(const Value& value) {
  if (!value.defined()) throw value.not_a("a number");
  return value.is_number() ? value.real() : parse_number<double>(value);
}

Value to_float(const Value& self, const Arguments& arguments) {
  if (const auto number = as_real(self)) return Value::of_float(*number);
  return or_else(arguments.bind("float", {"default"})[0], Value::of_float(0));
}

Value to_int(const Value& self, const Arguments& arguments) {
  Value fallback = or_else(arguments.bind("int", {"default"})[0], Value::of_int(0));
  if (self.is_integer()) return Value::of_int(self.integer());
  if (const auto whole = parse_number<int64_t>(self)) return Value::of_int(*whole);
  const auto number = as_real(self);
  if (!number || !std::isfinite(*number)) return fallback;
  if (std::abs(*number) >= 0x1p63) throw InputError("an integer grew past 64 bits");
  return Value::of_int(static_cast<int64_t>(*number));
}

Value absolute(const Value& self, const Arguments& /*arguments*/) {
  if (self.is(Kind::Float)) return Value::of_float(std::abs(self.real()));
  return apply(Operator::Multiply, self, Value::of_int(self.integer() < 0 ? -1 : 1));
}

// Sequences

// Follows a path such as "function.name" or "calls.0". An absent path leads to the item itself.
Value follow(Value item, const Value& path) {
  spend(kStepWork);
  if (!path.is_text()) return path.absent() ? item : subscript(item, path);
  for (const Value& part : split(path.text(), Value::of_text("."), -1, Side::Left)) {
    const auto index = parse_number<int64_t>(part);
    item = subscript(item, index ? Value::of_int(*index) : part);
  }
  return item;
}

// Each item after the key that orders it.
Entries keyed(const Value& self, const Value& case_sensitive, const Value& path) {
  const Value visited = self.iterated();
  spend(visited.items().size() * 2 * sizeof(Value));
  Entries entries;
  for (const Value& item : visited.items()) {
    Value key = follow(item, path);
    if (key.is_text() && !case_sensitive.truthy()) key = Value::of_text(recased(key.text(), Casing::Lower));
    entries.emplace_back(std::move(key), item);
  }
  return entries;
}

Value sorted(Entries entries, bool reverse) {
  std::ranges::stable_sort(entries, [&](const auto& left, const auto& right) {
    return reverse ? less(right.first, left.first) : less(left.first, right.first);
  });
  Items items;
  for (auto& entry : entries) items.push_back(std::move(entry.second));
  return Value::of_items(std::move(items));
}

Value sort(const Value& self, const Arguments& arguments) {
  const Items bound = arguments.bind("sort", {"reverse", "case_sensitive", "attribute"});
  return sorted(keyed(self, bound[1], bound[2]), bound[0].truthy());
}

Value dictsort(const Value& self, const Arguments& arguments) {
  const Items bound = arguments.bind("dictsort", {"case_sensitive", "by", "reverse"});
  const Value position = Value::of_int(bound[1].defined() && bound[1].text() == "value" ? 1 : 0);
  return sorted(keyed(Value::of_items(pairs_of(self)), bound[0], position), bound[2].truthy());
}

template <bool Largest>
Value extreme(const Value& self, const Arguments& arguments) {
  const Items bound = arguments.bind(Largest ? "max" : "min", {"case_sensitive", "attribute"});
  return subscript(sorted(keyed(self, bound[0], bound[1]), Largest), Value::of_int(0));
}

Value unique(const Value& self, const Arguments& arguments) {
  const Items bound = arguments.bind("unique", {"case_sensitive", "attribute"});
  Entries seen;
  Items items;
  for (const auto& entry : keyed(self, bound[0], bound[1])) {
    if (find_entry(seen, entry.first) != nullptr) continue;
    seen.push_back(entry);
    items.push_back(entry.second);
  }
  return Value::of_items(std::move(items), Kind::Generator);
}

Items followed(const Value& self, const Value& path) {
  Items items = self.iterated().items();
  for (Value& item : items) item = follow(item, path);
  return items;
}

Value join(const Value& self, const Arguments& arguments) {
  const Items bound = arguments.bind("join", {"d", "attribute"});
  return Value::of_text(joined(followed(self, bound[1]), to_text(bound[0])));
}

Value sum(const Value& self, const Arguments& arguments) {
  const Items bound = arguments.bind("sum", {"attribute", "start"});
  Value total = or_else(bound[1], Value::of_int(0));
  for (const Value& item : followed(self, bound[0])) total = apply(Operator::Add, total, item);
  return total;
}

Arguments after_first(const Arguments& arguments, size_t count) {
  spend((arguments.positional.size() + 2 * arguments.named.size()) * sizeof(Value));
  return {Items(arguments.positional.begin() + static_cast<ptrdiff_t>(count), arguments.positional.end()),
          arguments.named};
}

Value map(const Value& self, const Arguments& arguments) {
  Items items;
  if (self.truthy() && arguments.positional.empty()) {
    const Items bound = arguments.bind("map", {"attribute", "default"});
    if (!bound[0].defined()) throw InputError("map needs a filter or an attribute");
    items = followed(self, bound[0]);
    for (Value& item : items) item = bound[1].absent() ? item : or_else(item, bound[1]);
  } else if (self.truthy()) {
    thread_local int depth = 0;  // map can name itself as the filter
    const Nesting nesting(depth, kMaxValueDepth);
    const Builtin filter = require_filter(arguments.positional[0].text());
    const Arguments rest = after_first(arguments, 1);
    items = followed(self, {});
    for (Value& item : items) item = filter(item, rest);
  }
  return Value::of_items(std::move(items), Kind::Generator);
}

template <bool Keep, bool ByAttribute>
Value select(const Value& self, const Arguments& arguments) {
  const Items& given = arguments.positional;
  const size_t test_index = ByAttribute ? 1 : 0;
  if (given.size() < test_index) throw InputError("selectattr and rejectattr need an attribute");
  const Builtin test = given.size() > test_index ? require_test(given[test_index].text()) : nullptr;
  const Arguments rest = after_first(arguments, std::min(given.size(), test_index + 1));
  Items items;
  for (const Value& item : self.truthy() ? followed(self, {}) : Items()) {
    const Value subject = ByAttribute ? follow(item, given[0]) : item;
    if ((test != nullptr ? test(subject, rest) : subject).truthy() == Keep) items.push_back(item);
  }
  return Value::of_items(std::move(items), Kind::Generator);
}

template <bool First>
Value end_item(const Value& self, const Arguments& /*arguments*/) {
  const Value visited = self.iterated();
  if (visited.items().empty()) return Value::undefined(Value::of_text(First ? "first item" : "last item"));
  return First ? visited.items().front() : visited.items().back();
}

Value list(const Value& self, const Arguments& /*arguments*/) { return Value::of_items(self.iterated().items()); }

Value reverse(const Value& self, const Arguments& arguments) {
  const Value reversed =
      slice(self.is_text() ? self : list(self, arguments), Value::none(), Value::none(), Value::of_int(-1));
  return self.is_text() || self.is(Kind::Generator) ? reversed : Value::of_items(reversed.items(), Kind::Generator);
}

Value length(const Value& self, const Arguments& /*arguments*/) { return Value::of_size(self.length()); }

Value items(const Value& self, const Arguments& /*arguments*/) {
  return Value::of_items(self.defined() ? pairs_of(self) : Items(), Kind::Generator);
}

Value with_default(const Value& self, const Arguments& arguments) {
  const Items bound = arguments.bind("default", {"default_value", "boolean"});
  if (bound[1].truthy() ? self.truthy() : self.defined()) return self;
  return arguments.positional.empty() ? or_else(bound[0], Value::of_text("")) : bound[0];
}

}  // namespace

Builtin find_filter(std::string_view name) {
  static const std::unordered_map<std::string_view, Builtin> filters = {
      {"abs", absolute},
      {"capitalize", recase<Casing::Capitalized>},
      {"count", length},
      {"d", with_default},
      {"default", with_default},
      {"dictsort", dictsort},
      {"e", escape},
      {"escape", escape},
      {"first", end_item<true>},
      {"float", to_float},
      {"format", format},
      {"indent", indent},
      {"int", to_int},
      {"items", items},
      {"join", join},
      {"last", end_item<false>},
      {"length", length},
      {"list", list},
      {"lower", recase<Casing::Lower>},
      {"map", map},
      {"max", extreme<true>},
      {"min", extreme<false>},
      {"reject", select<false, false>},
      {"rejectattr", select<false, true>},
      {"replace", replace},
      {"reverse", reverse},
      {"safe", safe},
      {"select", select<true, false>},
      {"selectattr", select<true, true>},
      {"sort", sort},
      {"string", string},
      {"sum", sum},
      {"title", recase<Casing::TitleAfterSpaces>},
      {"tojson", tojson},
      {"trim", trim},
      {"unique", unique},
      {"upper", recase<Casing::Upper>},
  };
  const auto found = filters.find(name);
  return found != filters.end() ? found->second : nullptr;
}

Builtin require_filter(std::string_view name) {
  if (const Builtin filter = find_filter(name)) return filter;
  throw InputError("the filter '{}' is not supported", name);
}

}  // namespace ferrule::jinja
