#include "text/jinja/parser.h"

#include <algorithm>
#include <initializer_list>
#include <utility>

#include "text/jinja/budget.h"
#include "text/jinja/expression_parser.h"
#include "text/unicode.h"

namespace ferrule::jinja {
namespace {

using Kind = Statement::Kind;

class StatementParser {
 public:
  StatementParser(std::string_view source, int& line) : in_(tokenize(source, line), line) {}

  // Stops before the name of the first tag among `closers`, or without any at the end of the template.
  Block block(std::initializer_list<std::string_view> closers) {
    const Nesting nesting(depth_, kMaxSyntaxDepth / 2);
    Block statements;
    while (in_.peek().kind != Token::Kind::End) {
      const Token& token = in_.next();
      if (token.kind == Token::Kind::Text) {
        statements.emplace_back().expressions.push_back(
            in_.node(Expression::Kind::Literal, Value::of_text(token.text)));
      } else if (token.kind == Token::Kind::PrintBegin) {
        statements.emplace_back().expressions.push_back(in_.expression_list());
        in_.expect(Token::Kind::PrintEnd, "'}}'");
      } else if (std::ranges::any_of(closers, [&](std::string_view closer) { return in_.at(closer); })) {
        return statements;
      } else {
        statements.push_back(tag());
        end_tag();
      }
    }
    if (closers.size() > 0) throw in_.unexpected(format_text("'{}'", *closers.begin()));
    return statements;
  }

 private:
  void end_tag() { in_.expect(Token::Kind::TagEnd, "'%}'"); }

  Block body(std::initializer_list<std::string_view> closers) {
    in_.accept(":");
    end_tag();
    return block(closers);
  }

  // A body whose text is captured, which `break` and `continue` cannot leave.
  Block captured_body(std::string_view closer) {
    const bool was_in_loop = std::exchange(in_loop_, false);
    Block statements = body({closer});
    in_.expect(closer);
    in_loop_ = was_in_loop;
    return statements;
  }

  Statement tag() {
    const std::string name = in_.name().text();
    if (name == "if") return if_tag();
    if (name == "for") return for_tag();
    if (name == "set") return set_tag();
    if (name == "macro") return macro_tag();
    if (name == "filter" || name == "generation") return filter_tag(name);
    if (name == "break" || name == "continue") {
      if (!in_loop_) throw InputError("'{}' is outside a loop", name);
      return {.kind = name == "break" ? Kind::Break : Kind::Continue};
    }
    if (name.starts_with("end") || name == "else" || name == "elif") throw InputError("'{}' is out of place", name);
    throw InputError("the tag '{}' is not supported", name);
  }

  Statement if_tag() {
    Statement statement{.kind = Kind::If};
    for (bool more = true; more; more = in_.accept("elif")) {
      statement.expressions.push_back(in_.expression_list(false));
      statement.blocks.push_back(body({"endif", "elif", "else"}));
    }
    if (in_.accept("else")) statement.blocks.push_back(body({"endif"}));
    in_.expect("endif");
    return statement;
  }

  Statement for_tag() {
    Statement statement{.kind = Kind::For};
    statement.expressions.push_back(in_.target());
    in_.expect("in");
    statement.expressions.push_back(in_.expression_list(false));
    if (in_.accept("if")) statement.expressions.push_back(in_.expression());
    if (in_.accept("recursive")) throw InputError("a recursive loop is not supported");
    const bool was_in_loop = std::exchange(in_loop_, true);
    statement.blocks.push_back(body({"endfor", "else"}));
    in_loop_ = was_in_loop;
    statement.blocks.push_back(in_.accept("else") ? body({"endfor"}) : Block());
    in_.expect("endfor");
    return statement;
  }

  Expression more_filters(Expression subject) {
    while (in_.accept("|")) subject = in_.filter(std::move(subject));
    return subject;
  }

  Statement set_tag() {
    Statement statement{.kind = Kind::Set};
    statement.expressions.push_back(in_.target());
    if (in_.accept("=")) {
      statement.expressions.push_back(in_.expression_list());
    } else {
      statement.expressions.push_back(more_filters(in_.node(Expression::Kind::Captured)));
      statement.blocks.push_back(captured_body("endset"));
    }
    return statement;
  }

  // transformers' `generation` tag only marks its text, so it is a filter block without filters.
  Statement filter_tag(const std::string& name) {
    Statement statement{.kind = Kind::FilterBlock};
    Expression text = in_.node(Expression::Kind::Captured);
    statement.expressions.push_back(name == "filter" ? more_filters(in_.filter(std::move(text))) : std::move(text));
    statement.blocks.push_back(captured_body("end" + name));
    return statement;
  }

  Statement macro_tag() {
    Statement statement{.kind = Kind::Macro};
    statement.expressions.push_back(in_.node(Expression::Kind::Variable, in_.name()));
    in_.expect("(");
    while (!in_.at(")")) {
      Expression parameter = in_.node(Expression::Kind::Named, in_.name());
      if (in_.accept("=")) parameter.operands.push_back(in_.expression());
      statement.expressions.push_back(std::move(parameter));
      if (!in_.accept(",")) break;
    }
    in_.expect(")");
    statement.blocks.push_back(captured_body("endmacro"));
    return statement;
  }

  ExpressionParser in_;
  int depth_ = 0;
  bool in_loop_ = false;
};

void check_builtins(const Expression& expression, int& line) {
  if (expression.kind == Expression::Kind::Conditional) return;
  line = expression.line;
  if (expression.kind == Expression::Kind::Filter) require_filter(expression.value.text());
  if (expression.kind == Expression::Kind::Test) require_test(expression.value.text());
  for (const Expression& operand : expression.operands) check_builtins(operand, line);
}

void check_builtins(const Block& block, int& line) {
  for (const Statement& statement : block) {
    if (statement.kind == Kind::If) continue;
    for (const Expression& expression : statement.expressions) check_builtins(expression, line);
    for (const Block& inner : statement.blocks) check_builtins(inner, line);
  }
}

}  // namespace

Block parse(std::string_view source) {
  if (source.size() > kMaxSourceBytes)
    throw InputError("line 1: the template is over {}", format_bytes(kMaxSourceBytes));
  int line = 1;
  try {
    if (const size_t valid = text::valid_utf8_length(source); valid < source.size()) {
      line += static_cast<int>(std::ranges::count(source.substr(0, valid), '\n'));
      throw InputError("not UTF-8; save the template as UTF-8");
    }
    reset_work();
    Block program = StatementParser(source, line).block({});
    check_builtins(program, line);
    return program;
  } catch (const InputError& error) {
    throw InputError("line {}: {}", line, error.what());
  }
}

}  // namespace ferrule::jinja
