// What templates print is compared with jinja2 in tests/oracle. These tests cover refusals and limits.

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <nlohmann/json.hpp>

#include "support/expect_error.h"
#include "text/jinja/evaluator.h"
#include "text/jinja/parser.h"
#include "text/jinja/strings.h"
#include "text/unicode.h"

namespace ferrule::jinja {
namespace {

using Words = std::vector<std::string>;

std::string run(const std::string& source, const Json& variables = Json::object()) {
  return render(parse(source), variables);
}

std::string pick(const Words& words) { return *rc::gen::elementOf(words); }

void check_renders_or_is_refused(const std::string& source) {
  try {
    const std::string text = run(source);
    RC_ASSERT(text::valid_utf8_length(text) == text.size());
  } catch (const InputError& error) {
    RC_ASSERT(std::string_view(error.what()).starts_with("line "));
  }
}

std::string any_expression(int depth) {
  static const Words atoms = {
      "0",       "1",  "-1",       "2.5",    "9223372036854775807", "1e308", "''", "'é %s{}'", "'0'", "none", "true",
      "missing", "[]", "[1, 'a']", "(2, 3)", "{'a': [1]}"};
  static const Words operators = {"+", "-", "*", "/", "//", "%", "**", "~", "<", "==", "in", "and"};
  static const Words callees = {"|abs",     "|dictsort", "|first",          "|float",     "|format",  "|indent",
                                "|int",     "|items",    "|join",           "|map",       "|max",     "|replace",
                                "|reverse", "|select",   "|selectattr",     "|sort",      "|sum",     "|title",
                                "|tojson",  "|trim",     "|unique",         ".split",     ".rsplit",  ".strip",
                                ".format",  ".replace",  ".splitlines",     ".get",       ".count",   ".index",
                                ".rfind",   ".join",     " is divisibleby", " and range", " and dict"};
  if (depth == 0) return pick(atoms);
  const auto inner = [&] { return "(" + any_expression(*rc::gen::inRange(0, depth)) + ")"; };
  const std::string subject = inner();
  const std::string form = pick({"operator", "index", "slice", "call", "call"});
  if (form == "operator") return subject + " " + pick(operators) + " " + inner();
  if (form == "index") return subject + "[" + inner() + "]";
  if (form == "slice") return subject + "[" + inner() + ":" + inner() + ":" + inner() + "]";
  std::string call = subject + pick(callees) + "(";
  for (int count = *rc::gen::inRange(0, 4); count > 0; --count) call += inner() + ",";
  return call + ")";
}

TEST(Jinja, AnySoupOfTokensRendersOrIsRefused) {
  const Words soup = {"{{", "}}",    "{%",       "%}",     "{#",    "#}", "-",   "+",      " ",         "\n",
                      "if", "endif", "for x in", "endfor", "set x", "=",  "raw", "endraw", "macro m()", "endmacro",
                      "'",  "\\",    "\\x",      "(",      ")",     "[",  "]",   "{",      "}",         ":",
                      ",",  ".",     "|",        "is",     "not",   "x",  "1",   "1e",     "é",         "\xC3"};
  EXPECT_TRUE(rc::check([&] {
    for (int round = 0; round < 30; ++round) {
      std::string source = pick({"", "{{ ", "{% "});
      for (int count = *rc::gen::inRange(0, 12); count > 0; --count) source += pick(soup);
      check_renders_or_is_refused(source + pick({"", " }}", " %}"}));
    }
  }));
}

TEST(Jinja, AnyExpressionRendersOrIsRefused) {
  EXPECT_TRUE(rc::check([] {
    for (int round = 0; round < 50; ++round) check_renders_or_is_refused("{{ " + any_expression(2) + " }}");
  }));
}

TEST(Jinja, TojsonReadsBackAsItsInput) {
  EXPECT_TRUE(rc::check([](const std::map<std::string, std::vector<std::string>>& bytes, int64_t number, bool ascii) {
    const Json value = Json::parse(json_text({{"bytes", bytes}, {"number", number}}));
    RC_ASSERT(Json::parse(run("{{ v | tojson(ascii) }}", {{"v", value}, {"ascii", ascii}})) == value);
  }));
}

TEST(Jinja, RefusesByNameAndLine) {
  for (const auto& [source, message] : {
           std::pair("a\n{% include 'b' %}", "line 2: the tag 'include' is not supported"),
           {"{# \n #}\n{{ 'a\nb' | wordwrap }}", "line 4: the filter 'wordwrap' is not supported"},
           {"{{ 1 is escaped }}", "line 1: the test 'escaped' is not supported"},
           {"{% for a in b recursive %}{% endfor %}", "a recursive loop is not supported"},
           {"{{ f(*a) }}", "unpacking arguments with '*' is not supported"},
           {"{% if a %}\n\nb", "line 3: expected 'endif', but the template ends"},
           {"\n{{ 'a }}\n\n", "the string from line 2 is never closed"},
           {"\n\xFF", "line 2: not UTF-8"},
       }) {
    EXPECT_ERROR(parse(source), InputError, message);
  }
  for (const auto& [source, message] : {
           std::pair("{% if true %}\n{{ 1 | round }}{% endif %}", "line 2: the filter 'round' is not supported"),
           {"\r\n{{ 'a'.zfill(3) }}", "line 2: 'zfill' is undefined or not supported"},
           {"{{ '%5.2f' % 1 }}", "the format '%5' is not supported"},
           {"{{ '{:>3}'.format(1) }}", "the format field '{:>3}'"},
           {"{{ message.role }}", "'message' is undefined"},
           {"{{ 2 ** 64 }}", "past 64 bits"},
           {"{{ raise_exception('Roles must alternate') }}", "rejects this conversation: Roles must alternate"},
       }) {
    EXPECT_ERROR(run(source), InputError, message);
  }
}

TEST(Jinja, BoundsItsSyntax) {
  for (const char* unit : {"(", "[", "-", "not ", "1 + ", "a if b else ", "f(", "a|f("}) {
    EXPECT_ERROR(parse("{{ " + repeated(unit, 20'000) + "1 }}"), InputError, "levels deep") << unit;
  }
  EXPECT_ERROR(parse("{{ a" + repeated(".b", 20'000) + " }}"), InputError, "levels deep");
  EXPECT_ERROR(parse(repeated("{% if a %}", 20'000)), InputError, "levels deep");
  EXPECT_ERROR(parse(repeated("a", 2 << 20)), InputError, "the template is over");
}

TEST(Jinja, BoundsItsWork) {
  const auto growing = [](const std::string& first, const std::string& next, int times, const std::string& use = "") {
    return format_text("{{% set n = namespace(v={}) %}}{{% for i in range({}) %}}{{% set n.v = {} %}}{{% endfor %}}{}",
                       first, times, next, use);
  };
  for (const auto& [source, message] : {
           std::pair<std::string, const char*>("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "levels deep"),
           {"{% set r = range(100000) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "steps"},
           {format_text("{{% set {0} = range(100000) %}}{{% for a in {0} %}}{{% for b in {0} %}}{{% if {0} %}}"
                        "{{% endif %}}{{% endfor %}}{{% endfor %}}",
                        repeated("r", 200'000)),
            "steps"},
           {"{{ range(100001) }}", "more than 100000"},
           {"{{ 'ab' * 9223372036854775807 }}", "a text grew past"},
           {"{{ [1] * 9223372036854775807 }}", "steps"},
           {"{% for i in range(100) %}{{ 'abcdefgh' * 100000 }}{% endfor %}", "a text grew past"},
           {growing("'a'", "n.v ~ n.v", 100), "a text grew past"},
           {growing("1", "[n.v]", 100'000), "levels deep"},
           {growing("1", "[n.v, n.v]", 100, "{{ n.v == n.v }}"), "steps"},
           {growing("1", "n", 1, "{{ n.v }}"), "printing a namespace is not supported"},
       }) {
    EXPECT_ERROR(run(source), InputError, message) << source;
  }
  EXPECT_EQ(run("{{ 1 + 1 }}"), "2");
}

}  // namespace
}  // namespace ferrule::jinja
