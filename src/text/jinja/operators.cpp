#include "text/jinja/operators.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "text/jinja/budget.h"
#include "text/jinja/builtins.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"
#include "text/unicode.h"

namespace ferrule::jinja {
namespace {

using Kind = Value::Kind;

bool power_overflows(int64_t base, int64_t exponent, int64_t* result) {
  for (*result = 1; exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1 && __builtin_mul_overflow(*result, base, result)) return true;
    if (exponent > 1 && __builtin_mul_overflow(base, base, &base)) return true;
  }
  return false;
}

int64_t integer_arithmetic(Operator op, int64_t left, int64_t right) {
  int64_t result = 0;
  bool overflow = false;
  if (op == Operator::Add) {
    overflow = __builtin_add_overflow(left, right, &result);
  } else if (op == Operator::Subtract) {
    overflow = __builtin_sub_overflow(left, right, &result);
  } else if (op == Operator::Multiply) {
    overflow = __builtin_mul_overflow(left, right, &result);
  } else if (op == Operator::Power) {
    overflow = power_overflows(left, right, &result);
  } else if (left == INT64_MIN && right == -1) {
    overflow = op == Operator::FloorDivide;
  } else {
    const int64_t correction = left % right != 0 && (left < 0) != (right < 0) ? 1 : 0;
    result = op == Operator::Modulo ? left % right + correction * right : left / right - correction;
  }
  if (overflow) throw InputError("an integer grew past 64 bits");
  return result;
}

double float_arithmetic(Operator op, double left, double right) {
  if (op == Operator::Add) return left + right;
  if (op == Operator::Subtract) return left - right;
  if (op == Operator::Multiply) return left * right;
  if (op == Operator::Divide) return left / right;
  if (op == Operator::Power) return std::pow(left, right);
  double remainder = std::fmod(left, right);
  if (remainder != 0 && (remainder < 0) != (right < 0)) remainder += right;
  return op == Operator::Modulo ? std::copysign(remainder, right) : std::round((left - remainder) / right);
}

Value number_arithmetic(Operator op, const Value& left, const Value& right) {
  const bool divides = op == Operator::Divide || op == Operator::FloorDivide || op == Operator::Modulo;
  const bool inverts = op == Operator::Power && right.real() < 0;
  if ((divides && right.real() == 0) || (inverts && left.real() == 0)) throw InputError("division by zero");
  if (left.is_integer() && right.is_integer() && op != Operator::Divide && !inverts) {
    return Value::of_int(integer_arithmetic(op, left.integer(), right.integer()));
  }
  return Value::of_float(float_arithmetic(op, left.real(), right.real()));
}

Value repeat(const Value& sequence, int64_t count) {
  if (sequence.is_text()) return Value::of_text(repeated(sequence.text(), count));
  const Items& once = sequence.items();
  const size_t times = once.empty() ? 0 : static_cast<size_t>(std::clamp<int64_t>(count, 0, kMaxWork));
  spend(times * once.size() * sizeof(Value));
  Items items;
  for (size_t time = 0; time < times; ++time) items.insert(items.end(), once.begin(), once.end());
  return Value::of_items(std::move(items), sequence.kind());
}

Value arithmetic(Operator op, const Value& left, const Value& right) {
  if (left.is_number() && right.is_number()) return number_arithmetic(op, left, right);
  if (op == Operator::Add && left.is_text() && right.is_text()) {
    if (left.is(Kind::String) && right.is(Kind::String)) return Value::of_text(left.text() + right.text());
    return Value::of_text(to_escaped(left) + to_escaped(right), Kind::Markup);
  }
  if (op == Operator::Add && left.is_indexable() && left.kind() == right.kind()) {
    spend(left.items().size() * sizeof(Value));
    Items items = left.items();
    items.insert(items.end(), right.items().begin(), right.items().end());
    return Value::of_items(std::move(items), left.kind());
  }
  if (op == Operator::Multiply) {
    if ((left.is_text() || left.is_indexable()) && right.is_integer()) return repeat(left, right.integer());
    if ((right.is_text() || right.is_indexable()) && left.is_integer()) return repeat(right, left.integer());
  }
  if (op == Operator::Modulo && left.is_text()) {
    return Value::of_text(percent_formatted(left.text(), right.is(Kind::Tuple) ? right.items() : Items{right}));
  }
  if (!left.defined() || !right.defined()) throw(left.defined() ? right : left).not_a("an operand");
  constexpr std::array kSymbols = {"+", "-", "*", "/", "//", "%", "**"};
  throw InputError("'{}' does not apply to {} and {}", kSymbols.at(static_cast<size_t>(op)), left.type_name(),
                   right.type_name());
}

bool contains(const Value& container, const Value& member) {
  if (container.is_text()) {
    spend_on_search(container.text(), member.text());
    return container.text().find(member.text()) != std::string::npos;
  }
  if (container.is(Kind::Dict)) return find_entry(container.entries(), member) != nullptr;
  const Value visited = container.iterated();
  return std::ranges::any_of(visited.items(), [&](const Value& item) { return equal(item, member); });
}

Value loop_field(const Value& loop, const Value& key) {
  const std::string& name = key.text();
  const size_t index = loop.loop_index();
  const size_t length = loop.items().size();
  if (name == "index0") return Value::of_size(index);
  if (name == "index") return Value::of_size(index + 1);
  if (name == "first") return Value::of_bool(index == 0);
  if (name == "last") return Value::of_bool(index + 1 == length);
  if (name == "length") return Value::of_size(length);
  if (name == "revindex") return Value::of_size(length - index);
  if (name == "revindex0") return Value::of_size(length - index - 1);
  if (name == "previtem" && index > 0) return loop.items()[index - 1];
  if (name == "nextitem" && index + 1 < length) return loop.items()[index + 1];
  if (name == "depth" || name == "depth0") return Value::of_int(name == "depth" ? 1 : 0);
  return Value::undefined(key);
}

Value entry_or_undefined(const Entries& entries, const Value& key) {
  const Value* found = find_entry(entries, key);
  return found != nullptr ? *found : Value::undefined(key);
}

// The positions that a slice picks.
struct Stride {
  int64_t first;
  int64_t step;
  int64_t count;
};

Stride resolve_slice(size_t size, const Value& start, const Value& stop, const Value& step_value) {
  const auto length = static_cast<int64_t>(size);
  const int64_t step = step_value.absent() ? 1 : std::clamp(step_value.integer(), -length - 1, length + 1);
  if (step == 0) throw InputError("a slice's step cannot be zero");
  const int64_t lowest = step > 0 ? 0 : -1;
  const int64_t highest = length + lowest;
  const auto resolve = [&](const Value& bound, int64_t fallback) {
    if (bound.is(Kind::None)) return fallback;
    return std::clamp(bound.integer() < 0 ? bound.integer() + length : bound.integer(), lowest, highest);
  };
  const int64_t first = resolve(start, step > 0 ? lowest : highest);
  const int64_t last = resolve(stop, step > 0 ? highest : lowest);
  return {first, step, std::max<int64_t>((last - first + step - (step > 0 ? 1 : -1)) / step, 0)};
}

Value pick_characters(std::string_view text, Stride stride) {
  spend(4 * text.size());
  std::vector<uint32_t> starts;
  for (uint32_t at = 0; at < text.size(); ++at) {
    if (!text::is_continuation_byte(text[at])) starts.push_back(at);
  }
  std::string picked;
  for (int64_t index = 0; index < stride.count; ++index) {
    picked += text::character_at(text, starts[static_cast<size_t>(stride.first + index * stride.step)]);
  }
  return Value::of_text(std::move(picked));
}

}  // namespace

Value apply(Operator op, const Value& left, const Value& right) {
  switch (op) {
    case Operator::Concatenate:
      return Value::of_text(to_text(left) + to_text(right));
    case Operator::Equal:
    case Operator::NotEqual:
      return Value::of_bool(equal(left, right) == (op == Operator::Equal));
    case Operator::Less:
    case Operator::LessOrEqual:
      return Value::of_bool(less(left, right) || (op == Operator::LessOrEqual && equal(left, right)));
    case Operator::Greater:
    case Operator::GreaterOrEqual:
      return apply(op == Operator::Greater ? Operator::Less : Operator::LessOrEqual, right, left);
    case Operator::In:
    case Operator::NotIn:
      return Value::of_bool(contains(right, left) == (op == Operator::In));
    default:
      return arithmetic(op, left, right);
  }
}

Value attribute(const Value& object, const Value& name) {
  if (!object.defined()) throw object.not_a(format_text("a value that has '{}'", name.text()));
  if (find_method(object, name.text()) != nullptr) return Value::of_items({object, name}, Kind::Method);
  if (object.is(Kind::Dict)) return entry_or_undefined(object.entries(), name);
  if (object.is(Kind::Namespace)) return entry_or_undefined(object.namespace_entries(), name);
  return object.is(Kind::Loop) ? loop_field(object, name) : Value::undefined(name);
}

Value subscript(const Value& object, const Value& key) {
  if (!object.defined()) throw object.not_a("a value to index");
  if (object.is(Kind::Dict)) {
    if (const Value* found = find_entry(object.entries(), key)) return *found;
  }
  if (key.is_integer() && (object.is_indexable() || object.is_text())) {
    const auto length = static_cast<int64_t>(object.length());
    const int64_t index = key.integer() < 0 ? key.integer() + length : key.integer();
    if (index < 0 || index >= length) return Value::undefined(Value::of_text(format_text("item {}", key.integer())));
    return object.is_text() ? pick_characters(object.text(), {index, 1, 1})
                            : object.items()[static_cast<size_t>(index)];
  }
  return key.is_text() ? attribute(object, key) : Value();
}

Value slice(const Value& object, const Value& start, const Value& stop, const Value& step) {
  if (!object.is_text() && !object.is_indexable()) throw object.not_a("a list or a string to slice");
  const Stride stride = resolve_slice(object.length(), start, stop, step);
  if (object.is_text()) return pick_characters(object.text(), stride);
  Items picked;
  for (int64_t index = 0; index < stride.count; ++index) {
    picked.push_back(object.items()[static_cast<size_t>(stride.first + index * stride.step)]);
  }
  return Value::of_items(std::move(picked), object.kind());
}

}  // namespace ferrule::jinja
