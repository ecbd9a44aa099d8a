"""Text that meets a number in a recipe, fields behind guards, floats, and the limits."""

import json
import operator
import random

import chats
import pytest
import support
import tables

import batchring

SCORES = [0, 2, 3, 4, 10, 25, -1, 2.5]
ROUTES = [
    "score",
    "score | default(0)",
    "(score or 0)",
    "record.get('score')",
    "record['sc' ~ 'ore']",
    "scores[0]",
    "scores | first",
    "meta.get('score')",
    "meta.values() | first",
    "score | trim",
    "(score if three else 0)",
    "{'a': score}.a",
    "scores[0] * 2 / 2",
    "scores[0] + 0",
    "[scores[0]] | max",
]
SIGNS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
SIGNS |= {"==": operator.eq, "!=": operator.ne}
TESTS = dict(zip(SIGNS, ["lt", "le", "gt", "ge", "eq", "ne"], strict=True))


def spelled(score):
    text = str(score)
    return {"text": text, "score": text, "scores": [text], "meta": {"score": text}, "three": "3"}


def comparisons(route):
    """Each spelling of a comparison of `route` with 3, and what Python makes of it."""
    for sign, compare in SIGNS.items():
        yield f"{route} {sign} 3", lambda it, compare=compare: compare(it, 3)
        yield f"3.0 {sign} {route}", lambda it, compare=compare: compare(3, it)
        yield f"({route}) is {TESTS[sign]} 3", lambda it, compare=compare: compare(it, 3)
        yield f"[{route}] | select('{sign}', 3) | list", lambda it, compare=compare: compare(it, 3)
    yield f"2 < {route} <= 10", lambda it: 2 < it <= 10
    yield f"{route} in [3, 10]", lambda it: it in [3, 10]
    yield f"3 not in [{route}]", lambda it: it != 3
    yield f"[{route}, 1] > [3, 0]", lambda it: it >= 3
    yield f"{route} > three", lambda it: it > 3


def each_kept(data, recipes):
    """The texts that each recipe gives. They are entries of one job, which needs one daemon."""
    entries = [
        {"path": data, **recipe, "template": f"{n}:" + recipe.get("template", "{{ text }}")}
        for n, recipe in enumerate(recipes)
    ]
    found = [[] for _ in recipes]
    for number, text in (it.split(":", 1) for it in tables.texts(entries)):
        found[int(number)].append(text)
    return found


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_text_is_compared_as_the_number_that_it_spells_by_every_route(tmp_path, kind):
    data = tables.write(tmp_path, kind, list(map(spelled, SCORES)))
    routes = [it for it in ROUTES if kind != "csv" or not ("scores" in it or "meta" in it)]
    cases = random.Random(kind).sample([it for route in routes for it in comparisons(route)], 200)
    recipes = [{"where": source} for source, _ in cases]
    recipes += [{"template": f"{{{{ text if {source} else '' }}}}"} for source, _ in cases]
    for (source, test), found in zip(cases * 2, each_kept(data, recipes), strict=True):
        assert list(filter(None, found)) == [str(it) for it in SCORES if test(it)], source


def test_a_cell_has_its_type_behind_a_guard_and_digits_in_quotes_stay_text(tmp_path):
    data = tmp_path / "a.csv"
    data.write_text("text,toxic,a,b,id\nx,False,10,9,10\ny,TRUE,1,2,9\nz,,,1,7f\n")
    cases = {
        "not (toxic | default(false))": ["x", "z"],
        "record.get('toxic') == true": ["y"],
        "a | default(0) > b | default(0)": ["x"],
        "a | default(0) + b | default(0) > 4": ["x"],
        "id < '8'": ["x", "z"],
        "'8' > id | lower": ["x", "z"],
    }
    recipes = [*({"where": it} for it in cases), {"template": "{{ '0' * (b | int) }}{{ b * 2 }}"}]
    assert each_kept(data, recipes) == [*cases.values(), ["00000000018", "004", "02"]]


FLAGS = ["0", "1", "False", "True", "false", "true", "0.0", "0.5", "-0", "hello"]
FLAG_ROUTES = [
    *["X", "X", "X", "X | bool", "X | default(false, true)", "X | d(0, true)", "X | default(1)"],
    *["record['X']", "record.get('X')", "record['' ~ 'X' | lower]", "[X] | first", "{'k': X}.k"],
    *["[X] | select | list", "[X] | reject | list", "[X] | map('bool') | first", "X | string"],
    *["[record] | selectattr('X') | list", "[record] | rejectattr('X') | list", "X is false"],
    *["X == true", "false != X", "X is true", "X | string | length and X"],
]
TESTING_TEMPLATES = [
    "{{ 'a' if C else 'b' }}",
    "{% if n == 'x' %}{% elif C %}a{% else %}b{% endif %}",
    "{% set kept = C %}{% if kept %}a{% else %}b{% endif %}",
    "{% for it in [C, 1] if it %}a{% endfor %}",
    "{% macro f(it) %}{{ 'a' if it else 'b' }}{% endmacro %}{{ f(C) }}",
]


def condition(rng, depth=2):
    if depth == 0 or rng.random() < 0.3:
        return f"({rng.choice(FLAG_ROUTES)})".replace("X", rng.choice(["won", "tie"]))
    shape = rng.choice(["({} or {})", "({} and {})", "(not {})", "({} if {} else {})"])
    return shape.format(*(condition(rng, depth - 1) for _ in range(3)))


def test_a_cell_is_as_true_as_its_value_in_json_by_every_route(tmp_path):
    rng = random.Random(0)
    flags = [(it, it) for it in FLAGS] + [rng.choices(FLAGS, k=2) for _ in range(20)]
    cells = [{"n": f"n{n}", "won": won, "tie": tie} for n, (won, tie) in enumerate(flags)]
    values = [
        {key: json.loads(it.lower()) if it in FLAGS[:-1] else it for key, it in row.items()}
        for row in cells
    ]
    recipes = []
    for source in (condition(rng) for _ in range(100)):
        recipes.append({"template": "{{ n }}" + rng.choice(TESTING_TEMPLATES).replace("C", source)})
        recipes.append({"template": "{{ n }}", "where": source})
    found, expected = (
        each_kept(tables.write(tmp_path, *given), recipes)
        for given in [("csv", cells), ("jsonl", values)]
    )
    for recipe, ours, theirs in zip(recipes, found, expected, strict=True):
        assert ours == theirs, recipe


def test_a_false_cell_keeps_its_text(tmp_path):
    data = tmp_path / "a.csv"
    data.write_text("won,tie,a,note\n0,false,00,0 or false\n")
    cases = {
        "{{ a if won or tie else note }}": "0 or false",
        "{{ note if won else a }}": "00",
        "{{ note or 'none' }}": "0 or false",
        "{{ note.split() | select | join('-') }}": "0-or-false",
        "{{ {'0': 'no', '1': 'yes'}[won] }} {{ tie | upper }}": "no FALSE",
        "{{ a if a != '' else 'none' }}": "00",
        "{{ a if a | bool else 'none' }}": "none",
    }
    found = each_kept(data, [{"template": it} for it in cases])
    assert found == [[it] for it in cases.values()]


@pytest.mark.parametrize(
    "template",
    [
        "{{ answer or 'none' }}",
        "{{ (answer or 'none') | trim }}",
        "{{ answer | default('none', true) }}",
        "{% if answer %}{{ 'A: ' ~ answer ~ '.' }}{% endif %}",
        "{{ 'none' if not record['answer'] else record['answer'].strip() }}",
    ],
)
def test_a_false_cell_that_is_tested_and_printed_is_refused(tmp_path, template):
    data = tables.write(tmp_path, "csv", [{"n": 1, "answer": it} for it in ("hello", "", 0)])
    with pytest.raises(batchring.DataError, match=r'line 4: .*tests and prints "answer".* \| bool'):
        tables.read(data, template=template)
    assert "0" in tables.texts(data, template=template, ignore_fields="answer")[-1]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("words[0] > 3", '"high" cannot be ordered against 3'),
        ("meta.get('score') < 3", "null cannot be ordered against 3"),
        ("words | select('gt', 3) | list", "cannot be ordered"),
        ("[words] | first >= 3", "cannot be ordered"),
        ("scores | max > 9", "ranked as text"),
        ("[scores[0], 3] | min > 2", "ranked as text"),
        ("scores[0] + scores[1] > 20", "may be a sum or a text"),
    ],
)
def test_a_comparison_that_has_no_right_answer_is_an_error(tmp_path, where, message):
    record = {"text": "a", "words": ["high"], "scores": ["10", "9"], "meta": {"score": None}}
    with pytest.raises(batchring.DataError, match=f"line 1: where: .*{message}"):
        tables.read(tables.write(tmp_path, "jsonl", [record]), where=where)


GUARDED = [{"text": "a", "toxic": None, "meta": None}, {"text": "b", "meta": {"title": "T"}}]


@pytest.mark.parametrize(
    ("kind", "recipe", "names"),
    [
        ("jsonl", {"where": "toxc is none"}, ["toxc", "toxic"]),
        ("jsonl", {"where": "not record.get('Toxic', false)"}, ["Toxic", "toxic"]),
        ("jsonl", {"where": "'toxci' not in record"}, ["toxci", "toxic"]),
        ("jsonl", {"where": "toxc is none", "template": "{{ text }}"}, ["toxc", "toxic"]),
        ("jsonl", {"holdout": 0.1, "holdout_by": "txet | default('')"}, ["txet", "text"]),
        ("jsonl", {"where": "not (is_toxic | default(false))"}, ["is_toxic", "toxic"]),
        ("jsonl", {"where": "title | default('') != 'T'"}, ["title", "meta.title"]),
        ("jsonl", {"where": "not meta or meta.text is none"}, ["meta.text", "text"]),
        ("csv", {"where": "text and toxicity | default(0) < 1"}, ["toxicity", "toxic"]),
        ("csv", {"where": "text and not (toxc | default(false))"}, ["toxc", "toxic"]),
        ("parquet", {"where": "not meta or meta['titel'] is none"}, ["meta.titel", "title"]),
        ("arrow", {"template": "{{ text }}{{ meta.titel | default('') }}"}, ["titel", "title"]),
    ],
)
def test_a_misspelt_field_behind_a_guard_is_refused(tmp_path, kind, recipe, names):
    with pytest.raises(batchring.DataError, match='{}".*"{}"'.format(*names)):
        tables.read(tables.write(tmp_path, kind, GUARDED), **recipe, on_error="skip")


def test_a_field_behind_a_guard_that_no_record_has_is_refused(tmp_path):
    records = [{"text": "a", "turns": [{"said": "b"}]}]
    (tmp_path / "a.txt").write_text("a")
    cases = [(tmp_path / "a.txt", "where", "nsfw is none")]
    cases += [
        (tables.write(tmp_path, it, records), "where", "text and nsfw is none") for it in tables.ALL
    ]
    data = tmp_path / "data.jsonl"
    cases += [
        (data, "keep", "1 - record.get('nsfw', 0)"),
        (data, "where", "turns[0].nsfw is none"),
        (
            data,
            "template",
            "{% for it in turns %}{{ text }}{{ it.nsfw | default('') }}{% endfor %}",
        ),
    ]
    for data, setting, source in cases:
        with pytest.raises(batchring.DataError, match=f'{setting} names "nsfw".*to ignore_fields'):
            tables.read(data, **{setting: source}, on_error="skip")
    entries = [{"path": path, "ignore_fields": ["nsfw"], key: it} for path, key, it in cases]
    assert tables.texts(entries) == ["a"] * len(cases)


def test_a_field_that_is_only_rare_is_not_refused(tmp_path):
    usual = [{"text": "a", "toxic": None, "turns": [{}]}] * 1500
    late = {"text": "b", "flagged": 1, "turns": [{"flagged": 1}]}
    rare = tables.write(tmp_path, "jsonl", [*usual, late], "rare")
    for where in "flagged is none and toxic is none", "turns[0].flagged is none":
        assert tables.texts(rare, where=where) == ["a"] * 1500
    # One source of a mixture is enough.
    other = tables.write(tmp_path, "jsonl", [{"text": "c"}], "other")
    mixture = [{"path": it, "weight": 1} for it in (other, rare)]
    assert set(tables.texts(mixture, where="flagged is none", max_passes=1)) == {"a", "c"}


def test_floats_stay_as_python_wrote_them(tmp_path):
    rng = random.Random(0)
    floats = [rng.random() * 10 ** rng.randint(-30, 30) for _ in range(300)]
    for kind in tables.ALL:
        data = tables.write(tmp_path, kind, [{"x": it} for it in floats])
        assert tables.texts(data, template="{{ x }}") == list(map(repr, floats)), kind
    call = {"type": "function", "function": {"name": "f", "arguments": {"x": floats[:100]}}}
    answer = {"role": "assistant", "content": "", "tool_calls": [call]}
    data = chats.write(tmp_path / "calls.jsonl", [{"messages": [*chats.turns("q"), answer]}])
    calls = "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}"
    [(ids, _)], _ = chats.read(data, chat_template=chats.TEMPLATE.replace("{{ m.content }}", calls))
    assert json.dumps(floats[:100]) in chats.decode_builtin(ids)


def test_zero_bytes_that_a_crash_left_make_a_bad_record(tmp_path):
    data = tmp_path / "a.jsonl"
    data.write_bytes(b'{"a": "x", "n": NaN}\n{"a": "y\0\0\0", "n": NaN}\n{"a": \0\0\0, "n": NaN}\n')
    found, counts = tables.read(data, template="{{ a | default('none') }}", on_error="skip")
    assert (found, counts["bad_records"]) == (["x"], 2)


CHAINS = ["id == 1 or {}", "not {}", "-{}", "{} + 1", "{} | abs", "1 if id else {}", "{}.real"]


def chain(link, count):
    before, after = link.split("{}")
    return before * count + "id" + after * count


def test_an_expression_runs_up_to_its_limit_and_is_refused_past_it(tmp_path):
    data = tables.write(tmp_path, "jsonl", [{"text": "a", "id": 1}])
    longest = [chain(link, 1000) for link in CHAINS[:-1]] + [f"id in {list(range(20_000))}"]
    branches = "{% if id == 0 %}" + "{% elif id == 0 %}" * 250 + "{% else %}a{% endif %}"
    recipes = [*({"where": it} for it in longest), {"template": branches}]
    assert each_kept(data, recipes) == [["a"]] * len(recipes)

    chat = chats.write(tmp_path / "chat.jsonl", [{"messages": chats.turns("q", "a")}])
    too_long = [(data, "--where", chain(link, 6000)) for link in CHAINS]
    too_long += [(data, "--template", "{% if id %}" + "{% elif id %}" * 6000 + "{% endif %}")]
    too_long += [(chat, "--chat-template", "{{ " + chain(CHAINS[0], 6000) + " }}")]
    for path, flag, source in too_long:
        done = support.cli("preview", path, "--tokenizer=builtin", f"{flag}={source}", status=2)
        assert "1000 operators" in done.stderr


def test_a_template_past_its_limit_is_refused_after_a_few_records(tmp_path):
    # The last record is sound, so the job would open if all of the first ones were tried.
    records = [{"text": "word " * 200, "n": 10**7}] * 20 + [{"text": "a", "n": 1}]
    data = tables.write(tmp_path, "jsonl", records)
    with pytest.raises(batchring.DataError, match="line 1: template passes its limit"):
        tables.read(data, template="{{ text * n }}", on_error="skip")


def test_so_is_a_chat_template_that_only_the_data_takes_to_its_limit(tmp_path):
    records = [{"messages": chats.turns(it, "a")} for it in ["long"] * 20 + ["q"]]
    template = "{{ 'x' * 10**7 if messages[0].content == 'long' }}" + chats.TEMPLATE
    data = chats.write(tmp_path / "a.jsonl", records)
    with pytest.raises(batchring.DataError, match="line 3: the chat template passes its limit"):
        chats.read(data, chat_template=template, on_error="skip")


@pytest.mark.parametrize("step", ["[ns.x]", "{'a': ns.x}", "ns", "[ns.x | reverse]"])
def test_a_loop_cannot_nest_a_value_without_end(tmp_path, step):
    source = "{% set ns = namespace(x=[]) %}{% for _ in range(99999) %}"
    source += f"{{% set ns.x = {step} %}}{{% endfor %}}{{{{ ns.x }}}}{{{{ messages }}}}"
    data = chats.write(tmp_path / "chat.jsonl", [{"messages": chats.turns("q", "a")}])
    for setting in "template", "chat_template":
        with pytest.raises(batchring.Error, match="a namespace holds a value over 128 deep"):
            chats.read(data, **{setting: source})
