#pragma once

#include <cstdint>

#include "text/jinja/value.h"

namespace ferrule::jinja {

enum class Operator : uint8_t {
  Add,
  Subtract,
  Multiply,
  Divide,
  FloorDivide,
  Modulo,
  Power,
  Concatenate,
  Equal,
  NotEqual,
  Less,
  LessOrEqual,
  Greater,
  GreaterOrEqual,
  In,
  NotIn,
};

// Integers have 64 bits, and overflow throws InputError.
Value apply(Operator op, const Value& left, const Value& right);

// object.name prefers a method, and object[key] an entry. What is missing is undefined.
Value attribute(const Value& object, const Value& name);
Value subscript(const Value& object, const Value& key);
Value slice(const Value& object, const Value& start, const Value& stop, const Value& step);

}  // namespace ferrule::jinja
