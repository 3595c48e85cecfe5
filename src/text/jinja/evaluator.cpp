#include "text/jinja/evaluator.h"

#include <deque>
#include <memory>
#include <span>
#include <utility>

#include "text/jinja/budget.h"
#include "text/jinja/print.h"

namespace ferrule::jinja {
namespace {

using Kind = Expression::Kind;

// Each pass of a loop, call of a macro and captured block has its own, so what it sets stays inside.
struct Scope {
  std::shared_ptr<Scope> parent;
  Entries variables;
};
using ScopePointer = std::shared_ptr<Scope>;

ScopePointer scope_inside(ScopePointer parent) { return std::make_shared<Scope>(Scope{.parent = std::move(parent)}); }

Value look_up(const Value& name, const Scope* scope) {
  for (; scope != nullptr; scope = scope->parent.get()) {
    spend((1 + scope->variables.size()) * (1 + name.text().size() / kStepWork));
    for (const auto& [key, value] : scope->variables) {
      if (key.text() == name.text()) return value;
    }
  }
  return Value::undefined(name);
}

class Evaluator {
 public:
  std::string render(const Block& program, const Json& variables) {
    const auto make_namespace = [this](const Arguments& arguments) {
      return Value::of_namespace(namespaces_.emplace_back(entries_from(arguments)));
    };
    try {
      const auto given = std::make_shared<Scope>(Scope{.variables = Value::of_json(variables).entries()});
      add_globals(given->variables);
      given->variables.emplace_back(Value::of_text("namespace"), Value::of_function(make_namespace));
      return capture(program, scope_inside(given));
    } catch (const InputError& error) {
      if (line_ == 0) throw InputError("cannot take this input: {}", error.what());
      throw InputError("line {}: {}", line_, error.what());
    }
  }

 private:
  enum class Flow : uint8_t { Next, Break, Continue };

  std::string capture(const Block& block, const ScopePointer& scope) {
    std::string output;
    run(block, scope, output);
    return output;
  }

  Flow run(const Block& block, const ScopePointer& scope, std::string& output) {
    const Nesting nesting(depth_, kMaxEvaluationDepth);
    for (const Statement& statement : block) {
      spend(kStepWork);
      if (const Flow flow = run(statement, scope, output); flow != Flow::Next) return flow;
    }
    return Flow::Next;
  }

  Flow run(const Statement& statement, const ScopePointer& scope, std::string& output) {
    switch (statement.kind) {
      case Statement::Kind::Print:
      case Statement::Kind::FilterBlock:
        output += to_text(value_of(statement, scope));
        check_text_size(output.size());
        break;
      case Statement::Kind::If:
        for (size_t branch = 0; branch < statement.blocks.size(); ++branch) {
          if (branch == statement.expressions.size() || evaluate(statement.expressions[branch], *scope).truthy()) {
            return run(statement.blocks[branch], scope, output);
          }
        }
        break;
      case Statement::Kind::For:
        return run_loop(statement, scope, output);
      case Statement::Kind::Set:
        assign(statement.expressions[0], value_of(statement, scope), *scope);
        break;
      case Statement::Kind::Macro:
        define_macro(statement, scope);
        break;
      case Statement::Kind::Break:
        return Flow::Break;
      case Statement::Kind::Continue:
        return Flow::Continue;
    }
    return Flow::Next;
  }

  // Of the statement's last expression, after capturing its block if it has one.
  Value value_of(const Statement& statement, const ScopePointer& scope) {
    if (!statement.blocks.empty()) captured_ = Value::of_text(capture(statement.blocks[0], scope_inside(scope)));
    return evaluate(statement.expressions.back(), *scope);
  }

  void assign(const Expression& target, const Value& value, Scope& scope) {
    if (target.kind == Kind::Variable) {
      set_entry(scope.variables, target.value, value);
    } else if (target.kind == Kind::Attribute) {
      set_entry(evaluate(target.operands[0], scope).namespace_entries(), target.value, value);
    } else {
      const Value parts = value.iterated();
      if (parts.items().size() != target.operands.size()) {
        throw InputError("cannot unpack {} values into {} names", parts.items().size(), target.operands.size());
      }
      for (size_t index = 0; index < target.operands.size(); ++index) {
        assign(target.operands[index], parts.items()[index], scope);
      }
    }
  }

  Flow run_loop(const Statement& loop, const ScopePointer& outer, std::string& output) {
    const Expression& target = loop.expressions[0];
    const ScopePointer scope = scope_inside(outer);
    Value visited = evaluate(loop.expressions[1], *outer).iterated();
    if (loop.expressions.size() > 2) {
      Items kept;
      for (const Value& item : visited.items()) {
        assign(target, item, *scope);
        if (evaluate(loop.expressions[2], *scope).truthy()) kept.push_back(item);
      }
      visited = Value::of_items(std::move(kept));
    }
    // Jinja runs the else block unless some pass reaches the end of the body.
    bool finished_a_pass = false;
    for (size_t index = 0; index < visited.items().size(); ++index) {
      spend(2 * kStepWork);
      scope->variables.clear();
      scope->variables.emplace_back(loop_name_, Value::of_loop(visited, index));
      assign(target, visited.items()[index], *scope);
      const Flow flow = run(loop.blocks[0], scope, output);
      if (flow == Flow::Break) break;
      finished_a_pass = finished_a_pass || flow == Flow::Next;
    }
    return finished_a_pass ? Flow::Next : run(loop.blocks[1], scope_inside(outer), output);
  }

  void define_macro(const Statement& macro, const ScopePointer& scope) {
    // The scope holds the macro, so the macro must not keep the scope alive.
    const auto function = [this, &macro, home = std::weak_ptr(scope)](const Arguments& arguments) {
      if (home.expired()) throw InputError("calling a macro after the block that defines it is not supported");
      return call_macro(macro, scope_inside(home.lock()), arguments);
    };
    set_entry(scope->variables, macro.expressions[0].value, Value::of_function(function));
  }

  Value call_macro(const Statement& macro, const ScopePointer& scope, const Arguments& arguments) {
    const auto parameters = std::span(macro.expressions).subspan(1);
    std::vector<std::string_view> names;
    for (const Expression& parameter : parameters) names.push_back(parameter.value.text());
    Items values = arguments.bind(macro.expressions[0].value.text(), names);
    for (size_t index = 0; index < parameters.size(); ++index) {
      const Expression& parameter = parameters[index];
      if (index >= arguments.positional.size() && find_entry(arguments.named, parameter.value) == nullptr) {
        values[index] =
            parameter.operands.empty() ? Value::undefined(parameter.value) : evaluate(parameter.operands[0], *scope);
      }
      scope->variables.emplace_back(parameter.value, values[index]);
    }
    return Value::of_text(capture(macro.blocks[0], scope));
  }

  Value evaluate(const Expression& node, const Scope& scope) {
    const Nesting nesting(depth_, kMaxEvaluationDepth);
    spend(kStepWork);
    line_ = node.line;
    const auto operand = [&](size_t index) { return evaluate(node.operands[index], scope); };
    switch (node.kind) {
      case Kind::Literal:
        return node.value;
      case Kind::Variable:
        return look_up(node.value, &scope);
      case Kind::Captured:
        return captured_;
      case Kind::Attribute:
        return attribute(operand(0), node.value);
      case Kind::Not:
        return Value::of_bool(!operand(0).truthy());
      case Kind::And:
      case Kind::Or: {
        const Value left = operand(0);
        return left.truthy() == (node.kind == Kind::And) ? operand(1) : left;
      }
      case Kind::Conditional:
        return operand(operand(1).truthy() ? 0 : 2);
      case Kind::Comparisons:
        return compare(node, scope);
      case Kind::Call:
      case Kind::Filter:
      case Kind::Test:
        return call(node, scope);
      default:
        return combine(node, scope);
    }
  }

  // The kinds that need all their operands.
  Value combine(const Expression& node, const Scope& scope) {
    Items values;
    values.reserve(node.operands.size());
    for (const Expression& operand : node.operands) values.push_back(evaluate(operand, scope));
    line_ = node.line;
    if (node.kind == Kind::Binary) return apply(node.op, values[0], values[1]);
    if (node.kind == Kind::Subscript) return subscript(values[0], values[1]);
    if (node.kind == Kind::Slice) return slice(values[0], values[1], values[2], values[3]);
    if (node.kind == Kind::Sign) {
      if (!values[0].is_number()) throw values[0].not_a("a number");
      return apply(Operator::Multiply, values[0], node.value);
    }
    if (node.kind != Kind::Dict) {
      return Value::of_items(std::move(values), node.kind == Kind::List ? Value::Kind::List : Value::Kind::Tuple);
    }
    Entries entries;
    for (size_t index = 0; index < values.size(); index += 2) set_entry(entries, values[index], values[index + 1]);
    return Value::of_entries(std::move(entries));
  }

  Value compare(const Expression& chain, const Scope& scope) {
    Value left = evaluate(chain.operands[0], scope);
    for (const Expression& link : std::span(chain.operands).subspan(1)) {
      Value right = evaluate(link.operands[0], scope);
      if (!apply(link.op, left, right).truthy()) return Value::of_bool(false);
      left = std::move(right);
    }
    return Value::of_bool(true);
  }

  Value call(const Expression& node, const Scope& scope) {
    const Value subject = evaluate(node.operands[0], scope);
    Arguments arguments;
    for (const Expression& argument : std::span(node.operands).subspan(1)) {
      if (argument.kind == Kind::Named) {
        arguments.named.emplace_back(argument.value, evaluate(argument.operands[0], scope));
      } else {
        arguments.positional.push_back(evaluate(argument, scope));
      }
    }
    line_ = node.line;
    if (node.builtin != nullptr) return node.builtin(subject, arguments);
    if (node.kind == Kind::Filter) return require_filter(node.value.text())(subject, arguments);
    if (node.kind == Kind::Test) return require_test(node.value.text())(subject, arguments);
    if (!subject.is(Value::Kind::Method)) return subject.function()(arguments);
    const Value& object = subject.items()[0];
    return find_method(object, subject.items()[1].text())(object, arguments);
  }

  const Value loop_name_ = Value::of_text("loop");
  std::deque<Entries> namespaces_;
  Value captured_;
  int line_ = 0;
  int depth_ = 0;
};

}  // namespace

std::string render(const Block& program, const Json& variables) {
  reset_work();
  return Evaluator().render(program, variables);
}

}  // namespace ferrule::jinja
