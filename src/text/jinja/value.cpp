#include "text/jinja/value.h"

#include <algorithm>
#include <array>
#include <bit>
#include <nlohmann/json.hpp>

#include "text/jinja/budget.h"
#include "text/unicode.h"

namespace ferrule::jinja {
namespace {

using Kind = Value::Kind;

constexpr size_t kAllocationWork = 128;  // a block on the heap, and its place in a list that is still growing

}  // namespace

Value::Value(Kind kind, int64_t number, std::shared_ptr<void> contents, int depth)
    : kind_(kind), depth_(depth), number_(number), contents_(std::move(contents)) {
  if (depth > kMaxValueDepth) throw InputError("a value is nested more than {} levels deep", kMaxValueDepth);
}

Value Value::undefined(const Value& name) { return {Kind::Undefined, 0, name.is_text() ? name.contents_ : nullptr}; }

Value Value::of_float(double number) { return {Kind::Float, std::bit_cast<int64_t>(number)}; }

Value Value::of_text(std::string text, Kind kind) {
  check_text_size(text.size());
  spend(kAllocationWork + text.size());
  return {kind, 0, std::make_shared<std::string>(std::move(text))};
}

Value Value::of_items(Items items, Kind kind) {
  spend(kAllocationWork + items.size() * sizeof(Value));
  int depth = 0;
  for (const Value& item : items) depth = std::max(depth, item.depth_);
  return {kind, 0, std::make_shared<Items>(std::move(items)), depth + 1};
}

Value Value::of_entries(Entries entries) {
  spend(kAllocationWork + entries.size() * 2 * sizeof(Value));
  int depth = 0;
  for (const auto& [key, value] : entries) depth = std::max({depth, key.depth_, value.depth_});
  return {Kind::Dict, 0, std::make_shared<Entries>(std::move(entries)), depth + 1};
}

Value Value::of_namespace(Entries& entries) {
  return {Kind::Namespace, 0, std::shared_ptr<void>(std::shared_ptr<void>(), &entries)};
}

Value Value::of_loop(const Value& items, size_t index) {
  return {Kind::Loop, static_cast<int64_t>(index), items.contents_, items.depth_};
}

Value Value::of_function(Function function) {
  spend(2 * kAllocationWork);
  return {Kind::Function, 0, std::make_shared<Function>(std::move(function))};
}

Value Value::of_json(const Json& json) {
  if (json.is_boolean()) return of_bool(json.get<bool>());
  if (json.is_number_float()) return of_float(json.get<double>());
  if (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX) {
    throw InputError("the integer {} does not fit in 64 bits; write it as a string", json.get<uint64_t>());
  }
  if (json.is_number()) return of_int(json.get<int64_t>());
  if (json.is_string()) {
    const auto& text = json.get_ref<const std::string&>();
    if (text::valid_utf8_length(text) < text.size()) throw InputError("a message is not UTF-8; save it as UTF-8");
    return of_text(text);
  }
  if (json.is_array()) {
    Items items;
    for (const Json& item : json) items.push_back(of_json(item));
    return of_items(std::move(items));
  }
  if (json.is_object()) {
    Entries entries;
    for (const auto& [key, value] : json.get_ref<const Json::object_t&>()) {
      entries.emplace_back(of_text(key), of_json(value));
    }
    return of_entries(std::move(entries));
  }
  return none();
}

bool Value::truthy() const {
  if (absent()) return false;
  if (is_number()) return real() != 0;
  if (is_text()) return !text().empty();
  if (is(Kind::Dict)) return !entries().empty();
  return is(Kind::Generator) || !has_items() || !items().empty();
}

std::string_view Value::type_name() const {
  constexpr std::array kNames = {"undefined", "none", "bool",   "int",       "float",     "string",
                                 "string",    "list", "tuple",  "dict view", "generator", "dict",
                                 "namespace", "loop", "method", "function"};
  return kNames[static_cast<size_t>(kind_)];
}

int64_t Value::integer() const {
  if (!is_integer()) throw not_a("an integer");
  return number_;
}

double Value::real() const {
  if (!is_number()) throw not_a("a number");
  return is_integer() ? static_cast<double>(number_) : std::bit_cast<double>(number_);
}

const std::string& Value::text() const {
  if (!is_text()) throw not_a("a string");
  return contents<std::string>();
}

const Items& Value::items() const {
  if (!has_items() && !is(Kind::Loop) && !is(Kind::Method)) throw not_a("a list");
  return contents<Items>();
}

const Entries& Value::entries() const {
  if (!is(Kind::Dict)) throw not_a("a dict");
  return contents<Entries>();
}

Entries& Value::namespace_entries() const {
  if (!is(Kind::Namespace)) throw not_a("a namespace");
  return contents<Entries>();
}

const Function& Value::function() const {
  if (!defined() && contents_) throw InputError("'{}' is undefined or not supported", contents<std::string>());
  if (!is(Kind::Function)) throw not_a("something to call");
  return contents<Function>();
}

Value Value::iterated() const {
  if (has_items()) return *this;
  Items visited;
  if (is_text()) {
    for (size_t at = 0; at < text().size(); at += visited.back().text().size()) {
      visited.push_back(of_view(text::character_at(text(), at)));
    }
  } else if (is(Kind::Dict)) {
    for (const auto& entry : entries()) visited.push_back(entry.first);
  } else if (defined()) {
    throw not_a("something to iterate over");
  }
  return of_items(std::move(visited));
}

size_t Value::length() const {
  if (!defined()) return 0;
  if (is(Kind::Dict)) return entries().size();
  if (!is_text()) return items().size();
  spend(text().size());
  return text::count_characters(text());
}

InputError Value::not_a(std::string_view expected) const {
  if (!defined() && contents_) return InputError("'{}' is undefined", contents<std::string>());
  return InputError("expected {}, not {}", expected, type_name());
}

bool equal(const Value& left, const Value& right) {
  spend(kStepWork / 2);
  if (left.is_integer() && right.is_integer()) return left.integer() == right.integer();
  if (left.is_number() && right.is_number()) return left.real() == right.real();
  if (left.is_text() && right.is_text()) {
    if (left.text().size() == right.text().size()) spend(left.text().size());
    return left.text() == right.text();
  }
  if (left.kind() != right.kind()) return false;
  if (left.absent()) return true;
  if (left.is(Kind::Namespace)) return &left.namespace_entries() == &right.namespace_entries();
  if (left.is(Kind::Function)) return &left.function() == &right.function();
  if (!left.is(Kind::Dict)) return std::ranges::equal(left.items(), right.items(), equal);
  return left.length() == right.length() && std::ranges::all_of(left.entries(), [&](const auto& entry) {
           const Value* other = find_entry(right.entries(), entry.first);
           return other != nullptr && equal(entry.second, *other);
         });
}

bool less(const Value& left, const Value& right) {
  spend(kStepWork);
  if (left.is_integer() && right.is_integer()) return left.integer() < right.integer();
  if (left.is_number() && right.is_number()) return left.real() < right.real();
  if (left.is_text() && right.is_text()) {
    spend(std::min(left.text().size(), right.text().size()));
    return left.text() < right.text();
  }
  if (left.is_indexable() && left.kind() == right.kind()) {
    const auto [ours, theirs] = std::ranges::mismatch(left.items(), right.items(), equal);
    return theirs != right.items().end() && (ours == left.items().end() || less(*ours, *theirs));
  }
  if (!left.defined() || !right.defined()) throw(left.defined() ? right : left).not_a("a value to compare");
  throw InputError("cannot compare {} with {}", left.type_name(), right.type_name());
}

const Value* find_entry(const Entries& entries, const Value& key) {
  for (const auto& entry : entries) {
    if (equal(entry.first, key)) return &entry.second;
  }
  return nullptr;
}

void set_entry(Entries& entries, const Value& key, Value value) {
  const auto found = std::ranges::find_if(entries, [&](const auto& entry) { return equal(entry.first, key); });
  if (found != entries.end()) {
    found->second = std::move(value);
  } else {
    entries.emplace_back(key, std::move(value));
  }
}

Items Arguments::bind(std::string_view function, const std::vector<std::string_view>& parameters) const {
  if (positional.size() > parameters.size()) {
    throw InputError("'{}' takes at most {} arguments, not {}", function, parameters.size(), positional.size());
  }
  spend(parameters.size() * (1 + named.size()) * kStepWork);
  Items bound = positional;
  bound.resize(parameters.size());
  for (const auto& [name, value] : named) {
    spend(parameters.size() * name.text().size());
    const auto index = static_cast<size_t>(std::ranges::find(parameters, name.text()) - parameters.begin());
    if (index == parameters.size() || index < positional.size()) {
      throw InputError("'{}' does not take the argument '{}' here", function, name.text());
    }
    bound[index] = value;
  }
  return bound;
}

}  // namespace ferrule::jinja
