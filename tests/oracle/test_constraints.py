"""Constrained decoding against a JSON Schema validator and Python's regular expressions."""

import datetime
import email.headerregistry
import ipaddress
import json
import random
import re
import uuid

import jsonschema
import pydantic
import pytest
from text_support import Probe, Refused
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

FORMATS = ["qwen3", "qwen3_coder", "llama3", "minimax", "glm", "mistral", "mistral_list", "deepseek_v3", "deepseek_v31"]
FORMATS += ["gemma4", "harmony", "lfm2"]
QUOTE, NEXT, FINAL = '<|"|>', "<|end|><|start|>assistant", "<|channel|>final<|message|>"
CHANNELS = [
    QUOTE,
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_call_start|>",
    "<|tool_call_end|>",
]
CHANNELS += ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]
THOUGHTS = {"gemma4": "<|channel>thought\nHm.<channel|>", "harmony": f"<|channel|>analysis<|message|>Hm.{NEXT}"}
DEEPSEEK = [f"<｜tool▁{name}｜>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")]
MARKERS = "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>".split()
# Tokens that reach over the end of one part of a grammar into the next.
STRADDLING = ["\n</parameter>\n", "</parameter>", "</function>", '",', '"}', '":', '{"', "},", "]}", "\\n", "12"]


def write_vocabulary(folder, stop, special, closers):
    """Returns the tokens that random walks favour."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(MARKERS + STRADDLING)
    tokenizer.add_special_tokens([stop, *special])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": stop}))
    return sorted(set(tokenizer.encode(" ".join([*MARKERS, *STRADDLING, '" } ] , \\ < / 0 9 .', *closers, stop])).ids))


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    # <|end|> stops other models, and only ends a message in Harmony.
    usual, channels = tmp_path_factory.mktemp("vocabulary"), tmp_path_factory.mktemp("channels")
    favoured = {
        usual: write_vocabulary(
            usual, "<|end|>", ["<|start|>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", *DEEPSEEK], []
        ),
        channels: write_vocabulary(channels, "<|return|>", CHANNELS, ["' )", QUOTE, "<channel|>", "<|end|>"]),
    }

    def ask(**request):
        folder = channels if request.get("format") in FORMATS[-3:] else usual
        return probe.ask(folder, favoured=favoured[folder], **request)

    with Probe("grammar_probe") as probe:
        yield ask


def walks(ask, count=30, **request):
    found = ask(walks=count, **request)["walks"]
    assert len(found) > count / 2
    return found


def accepted(ask, texts, **request):
    return [text["accepted"] for text in ask(texts=texts, **request)["texts"]]


def record(required=None, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) if required is None else required}


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TREE = record(["id"], id=INTEGER, children={"type": "array", "items": {"$ref": "#/$defs/a tree"}, "maxItems": 2})
SHAPES = [record(kind={"const": "dot"}), record(kind={"const": "line"}, size={"type": "number", "minimum": 0})]
DEFINITIONS = {"$defs": {"a tree": TREE, "name": STRING}}

# Each with values that must be accepted.
SCHEMAS = [
    (True, [None, 1.5e-7, "é😀\n", [[], {"a": [True]}]]),
    ({"type": "object"}, [{}, {"a": 1, "": {"b": None}}]),
    (STRING | {"format": "password", "description": "d", "title": "t", "default": 1, "x-own": 1}, ["", '"\\\x01<a>']),
    (STRING | {"minLength": 2, "maxLength": 5}, ["ab", "a\nb", "ééééé"]),
    (STRING | {"minLength": 3, "maxLength": 3}, ["abc"]),
    (STRING | {"minLength": 1}, ["<b>x</b>"]),
    (STRING | {"pattern": r'^[a-c"]{2}\\(x|\n)+$'}, ['a"\\x\nx']),
    (STRING | {"pattern": "^https?://"}, ["https://a.b/c"]),
    (STRING | {"pattern": r"\d\d"}, ["a12b"]),
    (STRING | {"pattern": "^[a-z][a-z_]*$", "minLength": 2, "maxLength": 4}, ["a_", "abcd"]),
    (INTEGER | {"minimum": -17, "exclusiveMaximum": 1203}, [-17, 0, 999, 1202]),
    (INTEGER | {"minimum": -(2**53) + 1, "maximum": 2**63 - 1, "multipleOf": 1}, [-(2**53) + 1, 2**63 - 1]),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, [0.001, 1, 1.0]),
    ({"type": ["string", "null", "boolean"]}, ["a", None, False]),
    ({"enum": ["1", 2, None, [1, {"a": "b"}], "é\n"]}, ["1", 2, None, [1, {"a": "b"}], "é\n"]),
    ({"enum": [1, 5, "a", "abc"], "minimum": 2, "maxLength": 2}, [5, "a"]),
    ({"anyOf": [STRING, INTEGER | {"minimum": 100}, {"type": "array", "items": INTEGER}]}, ["x", 100, [1]]),
    ({"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 3, "uniqueItems": False}, [[1, 2], [1, 2, 3]]),
    ({"type": "array", "prefixItems": [STRING, INTEGER], "items": False, "minItems": 1}, [["a"], ["a", 1]]),
    ({"type": "array", "prefixItems": [STRING], "items": INTEGER, "minItems": 3}, [["a", 1, 2, 3]]),
    (record([], a=INTEGER, b=False, c=STRING, d={"not": {}}), [{}, {"a": 1}, {"c": ""}, {"a": 1, "c": ""}]),
    (record(["b", 'c"'], a=INTEGER, b=INTEGER), [{"b": 1, 'c"': []}, {"a": 1, "b": 1, 'c"': 1}]),
    (record([], **{"0": INTEGER, "09": INTEGER}) | {"additionalProperties": STRING}, [{"0": 1, "090": "", "": ""}]),
    (
        {"type": "object", "additionalProperties": INTEGER, "propertyNames": {"pattern": "^k.$"}}
        | {"minProperties": 1, "maxProperties": 2},
        [{"k1": 1, "k2": 2}],
    ),
    ({"$ref": "#/$defs/a%20tree"}, [{"id": 1, "children": [{"id": 2, "children": []}, {"id": 3}]}]),
    ({"$ref": "#/$defs/name", "maxLength": 2}, ["ab"]),
    ({"allOf": [record(a=INTEGER), record(["b"], a={"minimum": 5}, b=STRING)]}, [{"a": 5, "b": ""}]),
    (record([], a=INTEGER, b=INTEGER) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"a": 1}, {"b": 1}]),
    ({"oneOf": [*SHAPES, STRING, {"const": 1}]}, [{"kind": "dot"}, {"kind": "line", "size": 2.5}, "a", 1]),
]


@pytest.mark.parametrize(("schema", "valid"), SCHEMAS, ids=range(len(SCHEMAS)))
def test_answers_fit_the_schema(ask, schema, valid):
    schema = schema if schema is True else schema | DEFINITIONS
    validator = jsonschema.Draft202012Validator(schema)
    for walk in walks(ask, schema=schema):
        validator.validate(json.loads(walk["content"]))
    texts = [json.dumps(value, ensure_ascii=False) for value in valid]
    if "enum" not in json.dumps(schema):
        texts += [json.dumps(value, ensure_ascii=False, indent=2) for value in valid]
        texts += [json.dumps(value, ensure_ascii=False, separators=(",", ":")) for value in valid]
    assert all(accepted(ask, texts, schema=schema))


FORMATTED = {
    "date": (
        datetime.date.fromisoformat,
        ["2031-05-03", "2024-02-29", "2000-02-29"],
        ["2031-02-29", "1900-02-29", "2031-04-31"],
    ),
    "time": (datetime.time.fromisoformat, ["23:59:59.5+01:00"], ["24:00:00Z", "12:00"]),
    "date-time": (datetime.datetime.fromisoformat, ["2031-05-03T09:30:00Z"], ["2031-05-03"]),
    "duration": (pydantic.TypeAdapter(datetime.timedelta).validate_python, ["P1DT12H", "PT90S"], ["P", "1 day"]),
    "uuid": (uuid.UUID, [str(uuid.UUID(int=7))], ["7"]),
    "email": (
        lambda text: email.headerregistry.Address(addr_spec=text),
        ["a.b+c@my-host.example"],
        ["a@b", "a..b@c.de"],
    ),
    "hostname": (lambda text: text.encode("idna"), ["www.example.org", "localhost"], ["-a.b", "a b"]),
    "ipv4": (ipaddress.IPv4Address, ["192.0.2.255"], ["192.0.2.256", "01.2.3.4"]),
    "ipv6": (ipaddress.IPv6Address, ["::1", "2001:db8::8a2e:370:7334", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2"]),
    "uri": (pydantic.AnyUrl, ["https://example.org:8080/a%20b?c=d#e"], ["example.org", "https://a b"]),
}


@pytest.mark.parametrize("name", FORMATTED)
def test_formats_are_enforced(ask, name):
    parse, valid, invalid = FORMATTED[name]
    schema = {"type": "string", "format": name}
    for walk in walks(ask, 12, schema=schema):
        # Any count of years is a valid duration, though Python's end sooner.
        parse(re.sub(r"\d+", "1", text) if (text := json.loads(walk["content"])) and name == "duration" else text)
    found = accepted(
        ask, [json.dumps(text) for text in valid + invalid], schema=schema | {"minLength": 1, "maxLength": 2083}
    )
    assert found == [True] * len(valid) + [False] * len(invalid)
    most = 200 if name == "uri" else 255 if name == "hostname" else 64
    assert all(len(json.loads(walk["content"])) <= most for walk in walks(ask, 6, schema=schema | {"maxLength": most}))


@pytest.mark.parametrize("form", ["qwen3", "qwen3_coder"])
def test_a_tool_that_is_not_strict_is_loosened(ask, form):
    for hard, valid in [
        ({"type": "string", "pattern": r"^(?!\.)\p{L}+$"}, "abc"),
        ({"type": "array", "items": INTEGER, "uniqueItems": True}, [1, 2]),
        ({"type": "integer", "multipleOf": 5}, 10),
        ({"type": "object", "patternProperties": {"^x": INTEGER}, "additionalProperties": False}, {"x1": 1}),
        ({"oneOf": [record([], a=INTEGER), record([], b=INTEGER)]}, {"a": 1}),
    ]:
        texts = [written(form, "f", arguments) for arguments in ({"x": valid, "y": 1}, {"x": valid})]
        loose = tool("f", record(x=hard, y=INTEGER), strict=False)
        assert accepted(ask, texts, format=form, tools=[loose]) == [True, False]
        with pytest.raises(Refused, match="tool 'f'"):
            accepted(ask, texts, format=form, tools=[tool("f", record(x=hard, y=INTEGER))])


def tool(name, parameters=None, strict=True):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def gemma(value):
    if isinstance(value, dict):
        keys = sorted(value, key=lambda key: key.lower() or "~")  # an undeclared key comes last
        return (
            "{"
            + ",".join(f"{key if key.isalpha() or key.isdigit() else gemma(key)}:{gemma(value[key])}" for key in keys)
            + "}"
        )
    if isinstance(value, list):
        return "[" + ",".join(map(gemma, value)) + "]"
    return QUOTE + value + QUOTE if isinstance(value, str) else json.dumps(value)


def written(form, name, arguments):
    """A call as the format's chat templates write it."""
    if form == "gemma4":
        return f"<|tool_call>call:{name}{gemma(arguments)}<tool_call|>"
    if form == "harmony":
        return f" to=functions.{name}<|channel|>commentary json<|message|>{json.dumps(arguments, ensure_ascii=False)}"
    if form == "lfm2":
        as_json = {key: json.dumps(value, ensure_ascii=False) for key, value in arguments.items()}
        return f"<|tool_call_start|>[{name}({', '.join(map('='.join, as_json.items()))})]<|tool_call_end|>"
    if form in ("qwen3", "llama3"):
        call = json.dumps(
            {"name": name, "arguments" if form == "qwen3" else "parameters": arguments}, ensure_ascii=False
        )
        return f"<tool_call>\n{call}\n</tool_call>" if form == "qwen3" else call
    text = json.dumps(arguments, ensure_ascii=False)
    inside = (
        f"function{DEEPSEEK[2]}{name}\n```json\n{text}\n```" if form == "deepseek_v3" else name + DEEPSEEK[2] + text
    )
    if form.startswith("deepseek"):
        return "".join([*DEEPSEEK[:2], inside, *DEEPSEEK[3:]])
    if form.startswith("mistral"):
        listed = f'[{{"name": "{name}", "arguments": {text}}}]'
        return "[TOOL_CALLS]" + (f"{name}[ARGS]{text}" if form == "mistral" else listed)
    opener, entry, closer = {
        "qwen3_coder": (
            "<tool_call>\n<function={}>\n",
            "<parameter={}>\n{}\n</parameter>\n",
            "</function>\n</tool_call>",
        ),
        "minimax": (
            '<minimax:tool_call>\n<invoke name="{}">\n',
            '<parameter name="{}">{}</parameter>\n',
            "</invoke>\n</minimax:tool_call>",
        ),
        "glm": ("<tool_call>{}", "<arg_key>{}</arg_key><arg_value>{}</arg_value>", "</tool_call>"),
    }[form]
    bare = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    return opener.format(name) + "".join(entry.format(*item) for item in bare.items()) + closer


def check_calls(walk, tools):
    schemas = {each["function"]["name"]: each["function"]["parameters"] or {"const": {}} for each in tools}
    assert not walk["cut_off"], walk
    for name, arguments in walk["calls"]:
        assert jsonschema.Draft202012Validator(schemas[name]).is_valid(json.loads(arguments)), walk


@pytest.mark.parametrize("form", FORMATS)
def test_forced_arguments_fit_the_schema(ask, form):
    for schema, valid in SCHEMAS:
        tools = [tool("other"), tool("f", record(x=schema, y=INTEGER) | DEFINITIONS)]
        request = {"format": form, "tools": tools, "name": "f", "parallel": False}
        for walk in walks(ask, 10, **request):
            assert [name for name, _ in walk["calls"]] == ["f"], walk
            assert not walk["content"], walk
            check_calls(walk, tools)
        assert all(accepted(ask, [written(form, "f", {"x": value, "y": 1}) for value in valid], **request)), schema


TOOLS = [
    tool("now"),
    tool("free", {"type": "object"}),
    tool("draw", {"oneOf": SHAPES}),
    tool("write", record(["path"], path=STRING, lines=INTEGER) | {"additionalProperties": {"type": "boolean"}}),
]


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("reasoning", ["may_reason", "starts_in_reasoning"])
def test_a_call_of_any_tool_follows_the_reasoning(ask, form, reasoning):
    found = walks(ask, format=form, tools=TOOLS, **{reasoning: True})
    for walk in found:
        assert walk["calls"], walk
        assert not walk["content"], walk
        check_calls(walk, TOOLS)
    assert len({name for walk in found for name, _ in walk["calls"]}) > 2
    close = {"gemma4": "<channel|>", "harmony": NEXT}.get(form, "</think>")
    assert any(close in walk["text"] for walk in found)
    assert any(len(walk["calls"]) > 1 for walk in found) == (form not in ("llama3", "harmony"))


@pytest.mark.parametrize("form", FORMATS)
def test_the_model_may_answer_instead(ask, form):
    request = {"format": form, "tools": TOOLS, "required": False, "parallel": False, "may_reason": True}
    for walk in walks(ask, **request):
        assert len(walk["calls"]) <= 1
        check_calls(walk, TOOLS)
    good, bad = written(form, "write", {"path": "a"}), written(form, "write", {"lines": 1})
    thought, header = THOUGHTS.get(form, "<think>Hm.</think>\n\n"), FINAL * (form == "harmony")
    texts = [header + "It is <b>noon</b>.", thought + good, bad, f"{good}\n{good}", header + '{"hour": 12}']
    assert accepted(ask, texts[:4], **request) == [True, True, False, False]
    assert accepted(ask, texts, schema=record(hour=INTEGER), **request) == [False, True, False, False, True]


@pytest.mark.parametrize("form", ["gemma4", "harmony"])
@pytest.mark.parametrize("reasoning", ["may_reason", "starts_in_reasoning"])
def test_json_follows_a_channel_of_reasoning(ask, form, reasoning):
    schema = record(x=STRING)
    found = walks(ask, format=form, schema=schema, **{reasoning: True})
    for walk in found:
        jsonschema.validate(json.loads(walk["content"]), schema)
    assert any(walk["reasoning"] for walk in found)


def test_calls_are_accepted_as_the_models_write_them(ask):
    tools = [tool("f", record(["b"], b=STRING, a={"type": "array"}, Z={"enum": ["it's", None]}))]
    for form, good, bad in [
        ("gemma4", '<|tool_call>call:f{a:[true],b:<|"|>"\n<|"|>,Z:null}<tool_call|>', '<|tool_call>call:f{b:"a"}'),
        ("lfm2", r"<|tool_call_start|>[f(b='\'\"', a=[True, {'k': None}], Z='it\'s')]<|tool_call_end|>", "[f(b='a')]"),
        ("harmony", '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"b":""}', FINAL + '{"b":""}'),
    ]:
        assert accepted(ask, [good, bad], format=form, tools=tools) == [True, False], form
    preamble = f"<|channel|>commentary<|message|>Wait.{NEXT}" + good
    assert accepted(ask, [preamble], format="harmony", tools=tools, required=False) == [True]


def test_ranges_hold_exactly_their_numbers(ask):
    rng = random.Random(1)

    def number():
        return round(rng.choice([-1, 1]) * 10 ** rng.uniform(-2, 4), rng.choice([None, None, 1, 3]))

    for _ in range(150):
        low, high = sorted([number(), number()])
        bounds = [
            (rng.choice(["minimum", "exclusiveMinimum"]), low),
            (rng.choice(["maximum", "exclusiveMaximum"]), high + 2),
        ]
        schema = {"type": rng.choice(["integer", "number"]), **dict(rng.sample(bounds, rng.choice([1, 2, 2])))}
        values = [
            end + step for end in (low, high + 2, round(low), round(high), 0) for step in (-1, -0.001, 0, 0.001, 1)
        ]
        texts = [f"{value:z.3f}".rstrip("0").rstrip(".") for value in values + [number() for _ in range(10)]]
        validator = jsonschema.Draft202012Validator(schema)
        assert accepted(ask, texts, schema=schema) == [validator.is_valid(json.loads(text)) for text in texts], schema
        for walk in walks(ask, 3, schema=schema):
            validator.validate(json.loads(walk["text"]))


def test_patterns_match_what_python_matches(ask):
    rng = random.Random(1)

    def pattern(depth):
        atoms = ["a", "b", r"\.", ".", r"\d", r"\W", "[^a]", "[a-c-]", r"[\d\]]", "é", r"\x61", r"\u00e9", "{", "}"]
        terms = [
            (rng.choice(["(", "(?:"]) + pattern(depth - 1) + ")" if depth and rng.random() < 0.3 else rng.choice(atoms))
            + rng.choice(["", "", "", "?", "*", "+?", "{2}", "{0,2}", "{1,}"])
            for _ in range(rng.randint(0, 3))
        ]
        return "".join(terms) + ("|" + pattern(depth) if rng.random() < 0.3 else "")

    for _ in range(150):
        source = pattern(1)
        texts = ["".join(rng.choices("aab.1é-]{", k=rng.randint(0, 4))) for _ in range(30)]
        assert accepted(ask, texts, regex=source) == [bool(re.fullmatch(source, text, re.ASCII)) for text in texts], (
            source
        )
        for walk in ask(walks=1, regex=f"^(?:{source})$")["walks"]:
            assert re.fullmatch(source, walk["text"], re.ASCII), source


def test_large_counts_are_exact(ask):
    texts = ["é" * count + "x" + "y" * more for count in (1, 2, 200, 201) for more in (0, 150, 151)]
    for source in ["[^x]{2,200}xy{0,150}", "(?:é{2,200}x)+y{150}"]:
        assert accepted(ask, texts, regex=source) == [bool(re.fullmatch(source, text)) for text in texts], source


@pytest.mark.parametrize("form", [None, "qwen3_coder", "glm", "gemma4", "lfm2"])
@pytest.mark.parametrize("more", [{}, {"pattern": "^[^@]+$"}, {"type": ["string", "integer"]}])
def test_lengths_are_exact(ask, form, more):
    for least, most in [(1, None), (30, None), (200, None), (30, 30), (30, 40), (1, 9), (140, 600)]:
        schema = record(x=STRING | more | {"minLength": least} | ({"maxLength": most} if most else {}))
        request = {"format": form, "tools": [tool("f", schema)], "parallel": False} if form else {"schema": schema}
        counts = [least - 1, least, most or 700, (most or 700) + 1]
        values = [{"x": ("aé/ 😀" * count)[:count]} for count in counts]
        texts = [written(form, "f", value) if form else json.dumps(value, ensure_ascii=False) for value in values]
        assert accepted(ask, texts, **request) == [False, True, True, not most], schema
        for walk in walks(ask, 3, **request):
            jsonschema.validate(json.loads(walk["calls"][0][1] if form else walk["content"]), schema)


@pytest.mark.parametrize(("least", "most"), [(1, 9), (2, 5)])
def test_a_first_token_is_no_longer_than_the_string(ask, least, most):
    for walk in walks(ask, 60, schema=STRING | {"minLength": least, "maxLength": most}):
        assert least <= len(json.loads(walk["content"])) <= most


def test_a_costly_constraint_ends_its_own_answer(ask):
    with pytest.raises(Refused, match="too much (time|memory) (for each token|to follow)"):
        ask(regex="(((a{0,100}){0,100}){0,100}){0,100}", texts=["a" * 1000])
    assert accepted(ask, ["a"], regex="a") == [True]


def test_rules_as_people_save_them(ask):
    rules = '\ufeff# sums, "quoted" (and so on\r\nroot ::= term ("+" term){0,2}\r\n\r\nterm ::= [0-9(]+ | "Token"\r\n'
    texts = ["1+22", "<think>a</think>Token", "1+2+3+4", "+"]
    assert accepted(ask, texts, ebnf=rules, may_reason=True) == [True, True, False, False]


def test_blank_space_and_numbers_end(ask):
    texts = ["[" + " " * 2 + "1]", "[\n" + " " * 41 + "1]", "[\n\n1]", "1" * 20, "0." + "1" * 21, "1e999", '"\\ud800"']
    assert not any(accepted(ask, texts, schema=True))


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def doubling(levels):
    names = {str(level): {"allOf": [{"$ref": f"#/$defs/{level + 1}"}] * 2} for level in range(levels)}
    return {"$ref": "#/$defs/0", "$defs": names | {str(levels): {}}}


REFUSED = [
    *[({"schema": record(a={name: {"type": "string"}})}, f"'{name}'") for name in ["not", "if", "contains"]],
    *[({"schema": {name: {}}}, f"'{name}'") for name in ["patternProperties", "dependentRequired", "dependentSchemas"]],
    ({"schema": {"type": "array", "uniqueItems": True}}, "'uniqueItems'"),
    ({"schema": {"multipleOf": 3}}, "'multipleOf'"),
    ({"schema": {"unevaluatedProperties": False}}, "'unevaluatedProperties'"),
    ({"schema": {"oneOf": [INTEGER, {"minimum": 2}]}}, "'oneOf' whose branches may overlap"),
    ({"schema": {"minProperties": 2}}, "'minProperties'"),
    ({"schema": record(a=STRING) | {"propertyNames": {"maxLength": 0}}}, "'propertyNames'"),
    ({"schema": {"enum": ["a"], "pattern": "b"}}, "beside 'pattern'"),
    ({"schema": {"pattern": "^a+b+$", "maxLength": 3}}, "'maxLength'"),
    ({"schema": {"$ref": "other.json"}}, "does not lead to a place"),
    ({"schema": {"$ref": "#"}}, "refers to itself"),
    ({"schema": {"type": "str"}}, "not a 'type'"),
    ({"schema": {"maxLength": "3"}}, "'maxLength' must be a whole number"),
    ({"schema": {"required": [1]}}, "'required' must be"),
    ({"schema": []}, "must be an object"),
    ({"schema": INTEGER | {"minimum": 1.2, "maximum": 1.8}}, "no value satisfies"),
    ({"schema": record(a={"enum": []})}, "no value satisfies"),
    ({"schema": nested(70)}, "nests over 64"),
    ({"schema": doubling(30)}, "too many combinations"),
    ({"schema": {"allOf": [{"anyOf": [{}, {}]}] * 20}}, "over 1024 alternatives"),
    ({"schema": {"description": "x" * 300_000}}, "the limit is 256.0 KiB"),
    ({"schema": {"minItems": 10**7}}, "can count to 1000000"),
    ({"regex": "(?=a)"}, "lookahead"),
    ({"regex": r"(a)\1"}, r"the escape \1"),
    ({"regex": r"\p{L}"}, r"the escape \p"),
    ({"regex": "(?i)a"}, "flags"),
    ({"regex": "a$b"}, "'$' before its end"),
    ({"regex": "(" * 100 + ")" * 100}, "levels deep"),
    ({"regex": "".join(f"a{{{count}}}" for count in range(100, 900))}, "of grammar rules"),
    ({"ebnf": 'root ::= "a"\nb ::= c'}, "line 2"),
    ({"ebnf": 'start ::= "a"'}, "root"),
    ({"ebnf": 'root ::= Regex("a")'}, "the macro Regex"),
    ({"ebnf": 'root[max_tokens=1] ::= "a"'}, "options of the rule 'root'"),
    ({"ebnf": 'root ::= "a"{0, 99999999}'}, "can count to"),
    ({"ebnf": "root ::= " + 'r "a" | ' * 3000 + "r\nr ::= " + '"b" | ' * 3000 + '"c"'}, "too much memory to compile"),
    ({"ebnf": "root ::= root", "texts": [""]}, "no token of the model"),
    ({"tools": TOOLS}, "no call format"),
    ({"tools": [], "format": "glm"}, "without tools"),
    ({"tools": TOOLS, "format": "glm", "name": "none"}, "'none' is not among"),
    ({"tools": [tool("f", STRING)], "format": "qwen3"}, "tool 'f': no object"),
    ({"tools": [tool("f", record(**{"a>": STRING}))], "format": "qwen3_coder"}, "'a>' cannot be a name"),
    ({"tools": [tool("f", record(**{"a=": STRING}))], "format": "lfm2"}, "'a=' cannot be a keyword"),
    ({"tools": [tool("f g")], "format": "harmony"}, "cannot be called in the format harmony"),
]


@pytest.mark.parametrize(("request_", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_what_cannot_be_enforced_is_refused_by_name(ask, request_, message):
    with pytest.raises(Refused, match=re.escape(message)):
        ask(**request_)
