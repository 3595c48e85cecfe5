#pragma once

#include <cstdint>
#include <vector>

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/value.h"

namespace ferrule::jinja {

struct Expression {
  // Each comment lists the operands.
  enum class Kind : uint8_t {
    Literal,
    Variable,
    Captured,     // the text of the block that a chain of filters starts from
    List,         // items
    Tuple,        // items
    Dict,         // keys and values in turn
    Attribute,    // object
    Subscript,    // object, key
    Slice,        // object, start, stop, step
    Call,         // function, arguments
    Filter,       // subject, arguments
    Test,         // subject, arguments
    Named,        // the value of an argument
    Sign,         // operand; the value is 1 or -1
    Not,          // operand
    And,          // left, right
    Or,           // left, right
    Binary,       // left, right
    Comparisons,  // the leftmost, then a Binary with only its right side for each link of a < b < c
    Conditional,  // then, condition, otherwise
  };

  Kind kind = Kind::Literal;
  Operator op = Operator::Add;
  int line = 0;
  int height = 0;
  Value value;                // a literal, or a name
  Builtin builtin = nullptr;  // null for a filter or test that is not supported
  std::vector<Expression> operands;
};

struct Statement;
using Block = std::vector<Statement>;

struct Statement {
  // Each comment lists the expressions, then the blocks.
  enum class Kind : uint8_t {
    Print,        // value
    If,           // conditions; one for each, and perhaps one for else
    For,          // target, items, perhaps a condition; body, else
    Set,          // target, value; perhaps one to capture
    Macro,        // name, then each parameter as a named default; body
    FilterBlock,  // filters; one to capture
    Break,
    Continue,
  };

  Kind kind = Kind::Print;
  std::vector<Expression> expressions;
  std::vector<Block> blocks;
};

}  // namespace ferrule::jinja
