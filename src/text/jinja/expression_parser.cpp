#include "text/jinja/expression_parser.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/parse_float.h"
#include "text/jinja/budget.h"

namespace ferrule::jinja {
namespace {

using Kind = Expression::Kind;

// Each level of brackets takes a dozen calls, so fewer are allowed than levels of the tree.
constexpr int kMaxParserDepth = kMaxSyntaxDepth / 2;

struct Infix {
  std::string_view word;
  Operator op;
  int level;
};

constexpr int kComparisonLevel = 0;
constexpr int kTightestLevel = 4;
constexpr std::array<Infix, 15> kInfixes = {{
    {"==", Operator::Equal, 0},
    {"!=", Operator::NotEqual, 0},
    {"<", Operator::Less, 0},
    {"<=", Operator::LessOrEqual, 0},
    {">", Operator::Greater, 0},
    {">=", Operator::GreaterOrEqual, 0},
    {"in", Operator::In, 0},
    {"+", Operator::Add, 1},
    {"-", Operator::Subtract, 1},
    {"~", Operator::Concatenate, 2},
    {"*", Operator::Multiply, 3},
    {"/", Operator::Divide, 3},
    {"//", Operator::FloorDivide, 3},
    {"%", Operator::Modulo, 3},
    {"**", Operator::Power, 4},
}};

std::optional<Operator> accept_infix(ExpressionParser& parser, int level) {
  for (const Infix& infix : kInfixes) {
    if (infix.level == level && parser.accept(infix.word)) return infix.op;
  }
  return std::nullopt;
}

// Evaluating and destroying a tree recurse, so its height is bounded as it grows.
void attach(Expression& parent, Expression operand) {
  parent.height = std::max(parent.height, operand.height + 1);
  if (parent.height > kMaxSyntaxDepth) throw InputError("an expression is more than {} levels deep", kMaxSyntaxDepth);
  parent.operands.push_back(std::move(operand));
}

void wrap(Expression& inner, Expression outer) {
  attach(outer, std::move(inner));
  inner = std::move(outer);
}

template <class Number>
Number parse_number(const std::string& digits) {
  Number number = 0;
  if (number_from_chars(digits.data(), digits.data() + digits.size(), number).ec != std::errc()) {
    throw InputError("the number {} does not fit in 64 bits", digits);
  }
  return number;
}

}  // namespace

ExpressionParser::ExpressionParser(std::vector<Token> tokens, int& line) : tokens_(std::move(tokens)), line_(line) {}

const Token& ExpressionParser::peek(size_t ahead) const {
  return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
}

const Token& ExpressionParser::next() {
  const Token& token = peek();
  ++position_;
  line_ = token.line;
  return token;
}

bool ExpressionParser::at(std::string_view word) const {
  return (peek().kind == Token::Kind::Name || peek().kind == Token::Kind::Symbol) && peek().text == word;
}

bool ExpressionParser::accept(std::string_view word) {
  if (!at(word)) return false;
  next();
  return true;
}

void ExpressionParser::expect(std::string_view word) {
  if (!accept(word)) throw unexpected(format_text("'{}'", word));
}

void ExpressionParser::expect(Token::Kind kind, std::string_view description) {
  if (peek().kind != kind) throw unexpected(description);
  next();
}

InputError ExpressionParser::unexpected(std::string_view expected) const {
  line_ = peek().line;
  if (peek().kind == Token::Kind::End) return InputError("expected {}, but the template ends", expected);
  return InputError("expected {}, not '{}'", expected, peek().text);
}

Expression ExpressionParser::node(Kind kind, Value value) const {
  return {.kind = kind, .line = line_, .value = std::move(value)};
}

Value ExpressionParser::name() {
  if (peek().kind != Token::Kind::Name) throw unexpected("a name");
  return Value::of_text(next().text);
}

Expression ExpressionParser::expression() {
  const Nesting nesting(depth_, kMaxParserDepth);
  Expression result = disjunction();
  while (accept("if")) {
    wrap(result, node(Kind::Conditional));
    attach(result, disjunction());
    attach(result, accept("else") ? expression() : node(Kind::Literal));
  }
  return result;
}

Expression ExpressionParser::expression_list(bool with_conditional) {
  Expression result = with_conditional ? expression() : disjunction();
  if (!at(",")) return result;
  wrap(result, node(Kind::Tuple));
  while (accept(",") && !at(")") && peek().kind != Token::Kind::TagEnd && peek().kind != Token::Kind::PrintEnd) {
    attach(result, with_conditional ? expression() : disjunction());
  }
  return result;
}

Expression ExpressionParser::target() {
  const Nesting nesting(depth_, kMaxParserDepth);
  Expression names = node(Kind::Tuple);
  for (bool more = true; more;) {
    const bool bracketed = accept("(");
    Expression single = bracketed ? target() : node(Kind::Variable, name());
    if (bracketed) expect(")");
    if (!bracketed && accept(".")) wrap(single, node(Kind::Attribute, name()));
    if (names.operands.empty() && !at(",")) return single;
    attach(names, std::move(single));
    more = accept(",") && !at(")") && !at("in") && !at("=");
  }
  return names;
}

Expression ExpressionParser::disjunction() {
  Expression result = conjunction();
  while (accept("or")) {
    wrap(result, node(Kind::Or));
    attach(result, conjunction());
  }
  return result;
}

Expression ExpressionParser::conjunction() {
  Expression result = negation();
  while (accept("and")) {
    wrap(result, node(Kind::And));
    attach(result, negation());
  }
  return result;
}

Expression ExpressionParser::negation() {
  size_t count = 0;
  while (accept("not")) ++count;
  Expression result = comparison();
  while (count-- > 0) wrap(result, node(Kind::Not));
  return result;
}

std::optional<Operator> ExpressionParser::comparison_operator() {
  if (!at("not") || peek(1).text != "in") return accept_infix(*this, kComparisonLevel);
  expect("not");
  expect("in");
  return Operator::NotIn;
}

Expression ExpressionParser::comparison() {
  Expression result = arithmetic(kComparisonLevel + 1);
  for (bool first = true; const auto op = comparison_operator(); first = false) {
    if (first) wrap(result, node(Kind::Comparisons));
    Expression link = arithmetic(kComparisonLevel + 1);
    wrap(link, node(Kind::Binary));
    link.op = *op;
    attach(result, std::move(link));
  }
  return result;
}

Expression ExpressionParser::arithmetic(int level) {
  if (level > kTightestLevel) return unary(true);
  Expression result = arithmetic(level + 1);
  while (const auto op = accept_infix(*this, level)) {
    wrap(result, node(Kind::Binary));
    result.op = *op;
    attach(result, arithmetic(level + 1));
  }
  return result;
}

Expression ExpressionParser::unary(bool with_filters) {
  const Nesting nesting(depth_, kMaxParserDepth);
  Expression result;
  if (at("-") || at("+")) {
    const int64_t sign = next().text == "-" ? -1 : 1;
    result = node(Kind::Sign, Value::of_int(sign));
    attach(result, unary(false));
  } else {
    result = postfix(primary());
  }
  while (with_filters) {
    if (accept("|")) {
      result = filter(std::move(result));
    } else if (accept("is")) {
      result = test(std::move(result));
    } else {
      break;
    }
  }
  return result;
}

Expression ExpressionParser::primary() {
  if (accept("[")) return collection(Kind::List, "]");
  if (accept("{")) return collection(Kind::Dict, "}");
  if (accept("(")) {
    Expression inner = at(")") ? node(Kind::Tuple) : expression_list();
    expect(")");
    return inner;
  }
  if (accept("true") || accept("True")) return node(Kind::Literal, Value::of_bool(true));
  if (accept("false") || accept("False")) return node(Kind::Literal, Value::of_bool(false));
  if (accept("none") || accept("None")) return node(Kind::Literal, Value::none());
  return peek().kind == Token::Kind::Name ? node(Kind::Variable, name()) : literal();
}

Expression ExpressionParser::literal() {
  if (peek().kind == Token::Kind::Integer)
    return node(Kind::Literal, Value::of_int(parse_number<int64_t>(next().text)));
  if (peek().kind == Token::Kind::Float) return node(Kind::Literal, Value::of_float(parse_number<double>(next().text)));
  if (peek().kind != Token::Kind::String) throw unexpected("a value");
  std::string text;
  while (peek().kind == Token::Kind::String) text += next().text;
  return node(Kind::Literal, Value::of_text(std::move(text)));
}

Expression ExpressionParser::collection(Kind kind, std::string_view closing) {
  Expression result = node(kind);
  while (!at(closing)) {
    attach(result, expression());
    if (kind == Kind::Dict) {
      expect(":");
      attach(result, expression());
    }
    if (!accept(",")) break;
  }
  expect(closing);
  return result;
}

Expression ExpressionParser::postfix(Expression object) {
  while (true) {
    if (accept("[")) {
      object = index(std::move(object));
    } else if (accept("(")) {
      wrap(object, node(Kind::Call));
      object = arguments(std::move(object));
    } else if (!accept(".")) {
      return object;
    } else if (peek().kind == Token::Kind::Integer) {
      wrap(object, node(Kind::Subscript));
      attach(object, literal());
    } else {
      wrap(object, node(Kind::Attribute, name()));
    }
  }
}

Expression ExpressionParser::index(Expression object) {
  const auto bound = [&] { return at(":") || at("]") ? node(Kind::Literal, Value::none()) : expression(); };
  if (at("]")) throw unexpected("an index");
  wrap(object, node(Kind::Subscript));
  attach(object, bound());
  if (accept(":")) {
    object.kind = Kind::Slice;
    attach(object, bound());
    if (!at("]")) expect(":");
    attach(object, bound());
  }
  expect("]");
  return object;
}

Expression ExpressionParser::arguments(Expression call) {
  while (!at(")")) {
    if (at("*") || at("**")) throw InputError("unpacking arguments with '{}' is not supported", next().text);
    if (peek(1).kind == Token::Kind::Symbol && peek(1).text == "=") {
      Expression named = node(Kind::Named, name());
      expect("=");
      attach(named, expression());
      attach(call, std::move(named));
    } else {
      attach(call, expression());
    }
    if (!accept(",")) break;
  }
  expect(")");
  return call;
}

Expression ExpressionParser::filter(Expression subject) {
  wrap(subject, node(Kind::Filter, name()));
  subject.builtin = find_filter(subject.value.text());
  return accept("(") ? arguments(std::move(subject)) : std::move(subject);
}

Expression ExpressionParser::test(Expression subject) {
  const bool negated = accept("not");
  wrap(subject, node(Kind::Test, name()));
  subject.builtin = find_test(subject.value.text());
  const bool at_word = peek().kind >= Token::Kind::Name && peek().kind <= Token::Kind::Float;
  if (accept("(")) {
    subject = arguments(std::move(subject));
  } else if ((at_word && !at("else") && !at("and") && !at("or")) || at("[") || at("{")) {
    attach(subject, postfix(primary()));  // as in `x is divisibleby 3`
  }
  if (negated) wrap(subject, node(Kind::Not));
  return subject;
}

}  // namespace ferrule::jinja
