// A chat template, parsed and then rendered on request.json, or else on a conversation with tools.

#include <nlohmann/json.hpp>

#include "fuzz/target.h"
#include "text/chat_template.h"
#include "text/unicode.h"

namespace ferrule::fuzz {
namespace {

constexpr const char* kRequest = R"({"messages": [
{"role": "system", "content": " Be brief. ", "name": null},
{"role": "user", "content": "é <b>\n😀"},
{"role": "assistant", "reasoning": "So", "tool_calls": [{"function": {"name": "f", "arguments": "{\"n\": 1.5}"}}]}],
"tools": [{"name": "f", "required": ["n"]}],
"add_generation_prompt": true})";

void read(const std::filesystem::path& folder) {
  const auto chat_template = ChatTemplate::load(folder);
  if (!chat_template) return;
  static const Json usual = parse_json(kRequest, "the request");
  const std::filesystem::path path = folder / "request.json";
  const std::string output = chat_template->render(std::filesystem::exists(path) ? read_json_file(path) : usual);
  require(text::valid_utf8_length(output) == output.size(), "the prompt is UTF-8");
}

constexpr const char* kConversation = R"(
{%- set ns = namespace(last=-1, seen=false) %}
{%- for m in messages[::-1] if m.role != 'tool' %}
{%- if not ns.seen and m['role'] == "user" %}{% set ns.last = loop.revindex0 %}{% set ns.seen = true %}{% endif %}
{%- endfor %}
{%- for m in messages %}
{{- '<' + m.role + '>' ~ (m.content | default('') | trim) }}
{%- if m.tool_calls is defined %}
{%- for k, v in m.tool_calls[0].function.arguments.items() %}{{ k }}={{ v | tojson }}{% endfor %}
{%- elif loop.first %}{% continue %}{% else %}{{ loop.previtem.role }}{{ loop.cycle(1, 2) }}{% endif %}
{%- endfor %}
{{- '<a>' if add_generation_prompt else raise_exception('no') }}
)";

constexpr const char* kStatements = R"({# note #}
{% macro show(a, b=[1, 2]) -%}{{ a }}{{ show(a - 1) if a > 0 else b }}{%- endmacro %}
{{ show(2, b={'k': (1,)}) }}
{% set text | upper %}x{{ 1 }}{% endset %}
{% filter trim %} {{ text }} {% endfilter %}
{% set a, b = 1, 'two' %}
{% for i in range(1, 9, 2) %}{% if i is divisibleby 3 %}{% break %}{% endif %}{% else %}none{% endfor %}
{% raw %}{{ }}{% endraw %}
{% generation %}{{ strftime_now('%Y') | length }}{% endgeneration %}
{%+ if 1 < 2 <= 2 and 'a' not in 'b' or none is none +%}'\x41\u00e9\n'{% endif %}
)";

constexpr const char* kNumbers = R"({{ 7 // 2 + 7 % -2 - 2 ** 3 * 1.5 / 4 }}
{{ -7.5 // 2 }}{{ 1e3 % 7 }}{{ '12' | int + '1.5' | float + (-3) | abs }}
{{ 'ab' * 3 }}{{ [1] * 2 + [3] }}{{ 3 is odd }}{{ 2 is ge 1 }}{{ 1 is sameas true }}
{{ '%s %d %r' % ('a', 1, 'é\x01') }}{{ '{} {x} {{'.format(1, x=2) }}{{ '%s' | format(none) }}
)";

constexpr const char* kStrings = R"({% set s = ' aé, B\tß\n<c> ' %}
{{ s.strip().split(',', 1) }}{{ s.rsplit() }}{{ s.splitlines(true) }}{{ s.lstrip(' a') }}
{{ s[1] }}{{ s[-2:1:-1] }}{{ s.find('B') }}{{ s.rfind('') }}{{ s.count('a') }}
{{ s.replace('', '-', 3) }}{{ s | replace('a', 'bb') }}{{ s | indent(2, true) }}
{{ s.title() }}{{ s | title }}{{ s | capitalize }}{{ s.lower() }}{{ s | e + '&' }}{{ s | safe }}
{{ s.startswith((' ', 'x')) }}{{ s.removesuffix(' ') }}{{ '-'.join(s) }}{{ s | reverse }}
)";

constexpr const char* kCollections = R"({% set l = [3, 1.5, true, 3] %}
{% set d = dict([('b', 1)], a=[2, {'c': none}]) %}
{{ l | sort(reverse=true) }}{{ l | unique | list }}{{ l | max }}{{ l | sum }}{{ l | first }}{{ l.index(3) }}
{{ l | select('gt', 1) | map('string') | join(', ') }}{{ l | reject | list | length }}
{{ messages | selectattr('role', 'eq', 'user') | map(attribute='content', default='') | list }}
{{ d | dictsort }}{{ d | items | list }}{{ d.get('z', 0) }}{{ d.keys() | list }}{{ d.values() | last }}
{{ d | tojson(indent=2, sort_keys=true, ensure_ascii=true) }}{{ tools | tojson(separators=(',', ':')) }}
{{ d == d.copy() }}{{ [1, 2] < [1, 3] }}{{ d is mapping }}{{ l[1:] }}
)";

constexpr const char* kInConfig = R"(==> tokenizer_config.json
{"bos_token": "<s>",
"chat_template": [
{"name": "tool_use", "template": "{{ tools }}{{ messages[2].tool_calls[0].function.arguments.n + 1 }}"},
{"name": "default", "template": "{{ bos_token }}{{ messages | tojson }}"}]}
==> request.json
)";

}  // namespace

Target template_target() {
  const std::string file = "==> chat_template.jinja\n";
  return {read,
          {file + kConversation, file + kStatements, file + kNumbers, file + kStrings, file + kCollections,
           std::string(kInConfig) + kRequest},
          words_in(R"({{ }} {% %} {%- -%} {# #} ** // == != <= >= min rejectattr escape count rstrip endswith
            removeprefix boolean integer number sequence iterable callable even undefined in nextitem index0 depth
            case_sensitive blank by start maxsplit True None call with 'nan' 'inf' 'map' 'value' '0.a' '\U0010ffff'
            '\ud800' '\777' '{0}' 0x1f 1_000 100000 |list |string |tojson [::-1])")};
}

}  // namespace ferrule::fuzz
