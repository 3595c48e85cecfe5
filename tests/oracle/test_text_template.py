"""Rendered text against jinja2 in transformers' environment."""

import json
import random

import pytest
from text_support import FAMILIES, TEMPLATES, TEXTS, Probe, Refused, save, small_model
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

WEATHER = {"name": "weather", "description": "Wetter <für> 'eine' \"Stadt\"", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": WEATHER}]
ARGUMENTS = {"city": "Zürich", "days": 3, "units": ["C", None], "Exact": True, "step": 0.5}
CALL = {"type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
CHAT = [
    {"role": "system", "content": "Answer kindly."},
    {"role": "user", "content": TEXTS[7]},
    {"role": "assistant", "content": "<think>\nhm\n</think>\n\n  Hello 😀 \n"},
    {"role": "user", "content": "Weather?"},
    {"role": "assistant", "content": None, "reasoning_content": "Look it up.", "tool_calls": [CALL, CALL]},
    {"role": "tool", "content": "sunny"},
    {"role": "tool", "content": "warm"},
    {"role": "assistant", "content": "Sunny.", "reasoning": "\nDone.\n", "tool_calls": None},
]
VARIABLES = {
    "n": 7,
    "x": -2.5,
    "s": "  Héllo wörld, it's 漢字\n",
    "nothing": None,
    "numbers": [3, 1, 2, 3],
    "words": ["b", "A", "c", "a"],
    "d": {"z": 1, "a": [True, None, 1.0], "M": {"q": 'it\'s "x"\n\x01\x7f😀<'}, "items": 4, "e": {}, "l": []},
    "people": [{"name": "Bo", "age": 30, "pet": {"kind": "cat"}}, {"name": "al", "age": 0, "pet": {}}],
}
EXPRESSIONS = r"""
1 + 2 * 3 - 4 / 8 ; 7 // 2, -7 // 2, 7 % -3, -7 % 3, 7.5 // 2, -7.5 % 2 ; 2 ** 10, 2 ** -1, 2 ** 3 ** 2, -n ** 2 ; 1 / 0
1e16, 1e15, 1.5e-5, 0.0001, 0.1 + 0.2, 1_000, 100.0, -0.0, +x ; true + true, true == 1, 1 == 1.0, '1' == 1
1 < 2 < 3, 1 < 3 < 2, 'a' <= 'b', [1, 2] < [1, 3], (1,) > (), n >= 7, n != 7 ; 1 < 'a' ; missing < 1 ; nothing > 0
not n == 7, not not n, n and s, 0 or '', nothing or 'x', missing or [] ; 'a' if n > 9 else 'b' if n else 'c'
1 if false
n ~ x ~ nothing ~ missing ~ true ; 'a' + 1 ; 'a' + missing ; 'ab' * 2, 2 * [0], [1] + [2], 'a' * -1 ; 'a' 'b' "c"
'\n\t\\\'\x41\u00e9\U0001F600\101' ; '%s=%d %r %%' % ('a', 1, 'b'), '%s' % n ; '{} {{}} {k}'.format(1, k='v')
'{1}{0}'.format('a', 'b') ; 'llo' in s, 3 in numbers, 'z' in d, 9 not in numbers, 1 in missing ; 1 in s ; 1 in nothing
d ; people ; (1,), (), [missing], {'a': {'b': 1}}, {1: 2, 1: 3} ; ['\u00a0\u200b', "'", '"'] ; missing.x ; missing[0]
d.z, d['a'][0], d.M.q, d.nope, d['items'], people.0.pet.kind, nothing.x, n.x, numbers[9], numbers[-1], s[3], s[-2]
numbers[1:], numbers[:-1], numbers[::-1], numbers[3:0:-2], numbers[-9:9], numbers[2:1], s[2:7], s[::-3], s[:] ; n[1:]
d.items is defined, d.items() | list | length, d.keys() | list
d.values() | first, d.get('z'), d.get('y'), d.get('y', 2)
s.strip(), s.lstrip(), s.rstrip('\n字'), s.strip(' H\n'), s.startswith('  H'), s.endswith(('x', '\n')), s.find('w')
s.split(), s.split(' '), s.split('l', 1), s.rsplit('l', 1), s.split(None, 1), s.rsplit(None, 1), ''.split()
''.split(',')
s.replace('l', 'L'), s.replace('l', '', 1), 'aé'.replace('', '-'), s.count('l'), s.rfind('l'), s.find('?') ; s.split('')
s.upper(), s.lower(), s.title(), 'aB c'.capitalize(), 'a\nb\r\n\nc\n'.splitlines(), '-'.join(words) ; '-'.join(numbers)
'ab'.removeprefix('a'), 'ab'.removesuffix('a'), numbers.index(2), numbers.count(3) ; numbers.append(1) ; d.pop('z')
s | length, d | length, missing | length, s | trim, nothing | trim, 'xax' | trim('x'), s | upper, s | title ; n | length
missing | default('a'), nothing | default('a'), '' | d('a', true), missing | default, n | string, missing | string
words | join, numbers | join(', '), people | join('/', attribute='name'), 'ab' | list, d | list, missing | list
words | first, words | last, [] | first, words | reverse | list, s | reverse, d | items | list, missing | items | list
words | sort, words | sort(case_sensitive=true), numbers | sort(reverse=true), people | sort(attribute='name') | first
d | dictsort | map('first') | list, {'a': 2, 'b': 1} | dictsort(by='value'), words | unique | list ; [1, 'a'] | sort
numbers | min, numbers | max, words | max, words | min, [] | max, numbers | sum, people | sum(attribute='age'), x | abs
people | map(attribute='pet.kind', default='-') | list
words | map('upper') | join, words | map('replace', 'a', 'o') | list
people | selectattr('age') | list, people | rejectattr('name', 'eq', 'Bo') | list
people | selectattr('x', 'defined') | list
numbers | select('odd') | list, numbers | reject('in', [1, 2]) | list, [0, 1] | select | list, nothing | select | list
'yes' if [] | select else 'no'
'12' | int, ' 1.9 ' | int, 'a' | int(5), x | int, nothing | int, '1e3' | float, n | float
'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true, true), 'a\nb' | indent('> '), '%s!' | format(n), s | replace('l', 1)
d | tojson ; d | tojson(indent=2) ; d | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':'))
missing | tojson
{1: x, none: (1, 2)} | tojson(indent='\t') ; [1] | tojson(indent=0) ; words | select | tojson ; s | tojson | safe
'<' + '&' | safe + '"' ; '<a>' | e | e ; '<' ~ '&' | safe ; n | nonesuch ; n is nonesuch ; 1 if n else n | nonesuch
n is divisibleby 7, n is divisibleby(2), n is not even, n is gt 3, n is in numbers, nothing is sameas none
1 is sameas true
range(3) | list, range(1, 9, 3) | list, range(3, 0, -1) | list, range(0) | length ; range(200000) ; dict(d.M, b=2)
namespace(a=1).a, namespace({'b': 2})['b'] ; raise_exception('no') ; strftime_now('%Y') | length ; missing() ; n()
tools, documents, add_generation_prompt ; 1 + ; (1 ; a b ; ?
"""
KIND_TESTS = "defined undefined none boolean true false integer float number string mapping sequence iterable callable"
STATEMENTS = [
    "{% for v in words %}{{ loop.index }}{{ loop.index0 }}{{ loop.revindex }}{{ loop.revindex0 }}{{ loop.first }}"
    "{{ loop.last }}{{ loop.length }}{{ loop.previtem }}{{ loop.nextitem }}{{ loop.cycle('x', 'y') }} {% endfor %}",
    "{% for v in numbers if v > 1 %}{{ v }}/{{ loop.length }}{% else %}none{% endfor %}",
    "{% for v in missing %}a{% else %}none{% endfor %}{% for c in 'aé' %}{{ c }},{% endfor %}",
    "{% for v in numbers %}{% if v == 1 %}{% continue %}{% elif v == 2 %}{% break %}{% endif %}{{ v }}{% endfor %}",
    "{% for v in numbers %}{% break %}{% else %}else{% endfor %}",
    "{% for a, (b, c) in [(1, (2, 3))] %}{{ a }}{{ b }}{{ c }}{% endfor %}{% for k in d %}{{ k }}{% endfor %}",
    "{% for a in [1, 2] %}{% for b in 'xy' %}{{ loop.index }}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% set t = 0 %}{% for v in numbers %}{% set t = t + v %}{{ t }}{% endfor %}{{ t }}",
    "{% set ns = namespace(t=0) %}{% for v in numbers %}{% set ns.t = ns.t + v %}{% endfor %}{{ ns.t }}",
    "{% if n %}{% set t = 1 %}{% endif %}{{ t }}{% set a, b = 1, 2 %}{{ b }}{% set n = n + 1 %}{{ n }}",
    "{% set t | trim | upper %} a{{ n }}{% set inner = 1 %} {% endset %}[{{ t }}{{ inner }}]",
    "{% filter upper %}a{{ s }}{% endfilter %}{% generation %}{% set g = 1 %}b{% endgeneration %}{{ g }}",
    "{% macro m(a, b=a + 1, c=none) %}{{ a }}{{ b }}{{ c }}{% endmacro %}{{ m(1) }}{{ m(1, c=3) }}{{ m(b=1) }}",
    "{% macro f(k) %}{{ k }}{{ f(k - 1) if k }}{% endmacro %}{{ f(20) | length }}",
    "{% macro m() %}{{ late }}{{ v }}{% endmacro %}{% set late = 1 %}{% for v in [2] %}{{ m() }}{% endfor %}",
    "{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "{% raw %}\n {{ a }} {% if %}\n  {% endraw %}\nb {%- raw -%} c {%- endraw -%} d",
    "a\r\nb\rc{{ 'd\r\ne' }}{{ '}}' }}{{ {'a': {'b': 1}}['a'] }}{ { }} %}\n\n",
    "{% for a, b in [[1]] %}{% endfor %}",
    "{% for v in nothing %}{% endfor %}",
    "{% set d.z = 1 %}",
    "{% if false %}{{ n | nonesuch }}{% endif %}fine",
    "{% for v in [] %}{{ n | nonesuch }}{% endfor %}",
    "{% break %}",
    "{% if n %}",
    "{% endif %}",
    "{# open",
]


@pytest.fixture(scope="module")
def probe():
    with Probe() as running:
        yield running


def assert_same_outcome(probe, folder, source, must_render=False):
    (folder / "chat_template.jinja").write_bytes(source.encode())
    request = {"messages": CHAT[:1], **VARIABLES}
    try:
        expected = render_jinja_template([CHAT[:1]], chat_template=source, **VARIABLES)[0][0]
    except Exception:
        assert not must_render, source
        with pytest.raises(Refused, match=r"line \d"):
            probe.ask(folder, render=request)
    else:
        assert probe.ask(folder, render=request)["text"] == expected, source


@pytest.mark.parametrize("expression", EXPRESSIONS.strip().replace("\n", " ; ").split(" ; "))
def test_expression(probe, tmp_path, expression):
    # A long list is there for its values, which one failure would hide.
    assert_same_outcome(probe, tmp_path, "{{ " + expression + " }}", must_render=expression.count(", ") > 2)


@pytest.mark.parametrize("test", KIND_TESTS.split())
def test_kind(probe, tmp_path, test):
    values = "missing, nothing, true, false, 1, x, s, numbers, (1,), d, d.keys(), words | select, range, namespace()"
    assert_same_outcome(probe, tmp_path, f"{{% for v in [{values}] %}}{{{{ v is {test} }}}} {{% endfor %}}", True)


@pytest.mark.parametrize("source", STATEMENTS)
def test_statement(probe, tmp_path, source):
    assert_same_outcome(probe, tmp_path, source)


def test_white_space_control(probe, tmp_path):
    draw = random.Random(0)

    def piece():
        left, right = draw.choices(["", "", "-", "+"], k=2)
        tags = [f"{{%{left} set a = 1 {right}%}}", f"{{#{left} c {right}#}}", f"{{{{{left} n {right.strip('+')}}}}}"]
        return draw.choice([*tags, " ", "\t ", "\n", "\n", "\r\n", "\u00a0", "x"])

    for _ in range(400):
        assert_same_outcome(probe, tmp_path, "".join(piece() for _ in range(8)), must_render=True)


def assert_same_prompts(probe, folder, conversations):
    oracle = AutoTokenizer.from_pretrained(folder)
    for messages in conversations:
        for extras in ({}, {"tools": TOOLS}, {"enable_thinking": False}):
            for add_generation_prompt in (False, True):
                options = {"add_generation_prompt": add_generation_prompt, **extras}
                expected = oracle.apply_chat_template(messages, tokenize=False, **options)
                assert probe.ask(folder, render={"messages": messages, **options})["text"] == expected


@pytest.mark.parametrize("template", sorted(path.stem for path in TEMPLATES.iterdir()))
def test_chat(probe, tmp_path, template):
    folder = save(tmp_path, FAMILIES["qwen"](), template)
    assert_same_prompts(probe, folder, [CHAT[first:last] for first in (0, 1) for last in range(2, len(CHAT) + 1)])


def test_small_model(probe):
    assert_same_prompts(probe, small_model(), [CHAT[:2], CHAT[1:4]])


def test_named_templates_and_tokens(probe, tmp_path):
    named = [
        {"name": "tool_use", "template": "{{ tools | length }}{{ eos_token }}{{ messages }}"},
        {"name": "default", "template": "{{ bos_token }}{{ pad_token }}{{ image_token }}{{ unk_token is defined }}"},
    ]
    pad = {"__type": "AddedToken", "content": "<unk>"}
    save(tmp_path, FAMILIES["qwen"](), chat_template=named, pad_token=pad, unk_token=None, image_token="<|user|>")
    assert_same_prompts(probe, tmp_path, [CHAT])


@pytest.mark.parametrize("template", ["open_think", "no_end_mark"])
def test_arguments_in_a_string_reach_a_template_that_needs_an_object(probe, tmp_path, template):
    folder = save(tmp_path, FAMILIES["qwen"](), template)
    call = {"function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)}}
    messages = [*CHAT[:4], CHAT[4] | {"tool_calls": [call, call]}]
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(CHAT[:5], tokenize=False)
    assert probe.ask(folder, render={"messages": messages})["text"] == expected
