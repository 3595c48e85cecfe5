#pragma once

#include <cstddef>
#include <optional>
#include <string_view>
#include <vector>

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace ferrule::jinja {

// Reads tokens, and expressions with Jinja's precedence. `line` follows the reading.
class ExpressionParser {
 public:
  ExpressionParser(std::vector<Token> tokens, int& line);

  const Token& peek(size_t ahead = 0) const;
  const Token& next();
  // Of a name or a symbol.
  bool at(std::string_view word) const;
  bool accept(std::string_view word);
  void expect(std::string_view word);
  void expect(Token::Kind kind, std::string_view description);
  InputError unexpected(std::string_view expected) const;

  Expression node(Expression::Kind kind, Value value = {}) const;
  Value name();
  Expression expression();
  // Also a tuple without brackets. Where `if` has another meaning, `with_conditional` is false.
  Expression expression_list(bool with_conditional = true);
  // What is assigned to: a name, a namespace's field, or several to unpack into.
  Expression target();
  Expression filter(Expression subject);

 private:
  Expression disjunction();
  Expression conjunction();
  Expression negation();
  std::optional<Operator> comparison_operator();
  Expression comparison();
  Expression arithmetic(int level);
  Expression unary(bool with_filters);
  Expression primary();
  Expression literal();
  Expression collection(Expression::Kind kind, std::string_view closing);
  Expression postfix(Expression object);
  Expression index(Expression object);
  Expression arguments(Expression call);
  Expression test(Expression subject);

  std::vector<Token> tokens_;
  size_t position_ = 0;
  int& line_;
  int depth_ = 0;
};

}  // namespace ferrule::jinja
