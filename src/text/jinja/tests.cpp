#include <unordered_map>

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"

namespace ferrule::jinja {
namespace {

using Kind = Value::Kind;

template <Kind... Kinds>
Value is_kind(const Value& self, const Arguments& arguments) {
  arguments.bind("this test", {});
  return Value::of_bool((self.is(Kinds) || ...));
}

template <Operator Op>
Value compares(const Value& self, const Arguments& arguments) {
  if (arguments.positional.empty()) throw InputError("this test needs a value to compare with");
  return apply(Op, self, arguments.bind("this test", {"other"})[0]);
}

template <bool Flag>
Value is_flag(const Value& self, const Arguments& /*arguments*/) {
  return Value::of_bool(self.is(Kind::Bool) && self.truthy() == Flag);
}

template <bool Even>
Value has_parity(const Value& self, const Arguments& /*arguments*/) {
  return Value::of_bool(apply(Operator::Modulo, self, Value::of_int(2)).real() == (Even ? 0 : 1));
}

Value is_defined(const Value& self, const Arguments& /*arguments*/) { return Value::of_bool(self.defined()); }

Value is_divisible(const Value& self, const Arguments& arguments) {
  return Value::of_bool(apply(Operator::Modulo, self, arguments.bind("divisibleby", {"num"})[0]).real() == 0);
}

Value is_same(const Value& self, const Arguments& arguments) {
  const Value other = arguments.bind("sameas", {"other"})[0];
  if (!other.is(Kind::None) && !other.is(Kind::Bool)) {
    throw InputError("the test 'sameas' is supported only with none, true and false");
  }
  return Value::of_bool(self.kind() == other.kind() && equal(self, other));
}

}  // namespace

Builtin find_test(std::string_view name) {
  using enum Kind;
  // Jinja's undefined value passes for an empty sequence, and for something to call.
  static const std::unordered_map<std::string_view, Builtin> tests = {
      {"defined", is_defined},
      {"undefined", is_kind<Undefined>},
      {"none", is_kind<None>},
      {"boolean", is_kind<Bool>},
      {"true", is_flag<true>},
      {"false", is_flag<false>},
      {"integer", is_kind<Int>},
      {"float", is_kind<Float>},
      {"number", is_kind<Bool, Int, Float>},
      {"string", is_kind<String, Markup>},
      {"mapping", is_kind<Dict>},
      {"sequence", is_kind<Undefined, String, Markup, List, Tuple, Dict>},
      {"iterable", is_kind<Undefined, String, Markup, List, Tuple, Dict, View, Generator, Loop>},
      {"callable", is_kind<Undefined, Kind::Function, Method, Loop>},
      {"even", has_parity<true>},
      {"odd", has_parity<false>},
      {"divisibleby", is_divisible},
      {"sameas", is_same},
      {"in", compares<Operator::In>},
      {"eq", compares<Operator::Equal>},
      {"equalto", compares<Operator::Equal>},
      {"==", compares<Operator::Equal>},
      {"ne", compares<Operator::NotEqual>},
      {"!=", compares<Operator::NotEqual>},
      {"lt", compares<Operator::Less>},
      {"lessthan", compares<Operator::Less>},
      {"<", compares<Operator::Less>},
      {"le", compares<Operator::LessOrEqual>},
      {"<=", compares<Operator::LessOrEqual>},
      {"gt", compares<Operator::Greater>},
      {"greaterthan", compares<Operator::Greater>},
      {">", compares<Operator::Greater>},
      {"ge", compares<Operator::GreaterOrEqual>},
      {">=", compares<Operator::GreaterOrEqual>},
  };
  const auto found = tests.find(name);
  return found != tests.end() ? found->second : nullptr;
}

Builtin require_test(std::string_view name) {
  if (const Builtin test = find_test(name)) return test;
  throw InputError("the test '{}' is not supported", name);
}

}  // namespace ferrule::jinja
