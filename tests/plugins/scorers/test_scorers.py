from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from headrace.plugin import Reply, ToolCall
from headrace.plugin.scorer import Answer, ScorerContext
from headrace.plugins.scorers.exact_match import ExactMatch, spread_macro_f1
from headrace.plugins.scorers.json import Json
from headrace.plugins.scorers.number import Number
from headrace.plugins.scorers.tool_calls import ToolCalls

PARAMETERS = {"type": "object", "properties": {"n": {"type": "number"}, "to": {}}, "required": ["n"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in "fg"]


def rate(scorer, reference, reply, folder=None, **settings):
    record = {"reference": reference, "tools": TOOLS}
    plugin = scorer(scorer.Settings(**settings))
    assert plugin.applies_to(record)
    return plugin.rate_answers([Answer(record, reply)], ScorerContext(folder, None))[0]


def calls(*pairs):
    return Reply("", tool_calls=[ToolCall(*pair) for pair in pairs])


@pytest.mark.parametrize(
    ("reply", "score"),
    [(" card\n", 1), ("<think>Hm.</think>\ncard", 1), ("Card", 0), ("card.", 0), ("<think>card", 0), ("", 0)],
)
def test_exact_match_ignores_only_outer_space_and_reasoning(reply, score):
    assert rate(ExactMatch, Reply("<think>So.</think>card "), Reply(reply)).score == score


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("abcd")), min_size=1))
def test_macro_f1_is_that_of_scikit_learn(pairs):
    labels, given = zip(*pairs, strict=True)
    expected = f1_score(labels, given, labels=sorted(set(labels)), average="macro")
    assert fmean(spread_macro_f1(pairs)) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("reply", "score", "names", "valid"),
    [
        (calls(("g", {"n": 2.0}), ("f", {"to": [1, 2], "n": 1})), 1, 1, 1),
        (calls(("g", {"n": 2}), ("f", {"to": [2, 1], "n": 1})), 0, 1, 1),
        (calls(("g", {"n": 2}), ("f", {"to": [True, 2], "n": 1})), 0, 1, 1),
        (calls(("g", {"n": "2"}), ("f", {"to": [1, 2], "n": 1})), 0, 1, 0),
        (calls(("g", {"n": 2, "x": 0}), ("f", {"to": [1, 2], "n": 1})), 0, 1, 0),
        (calls(("g", {"n": 2}), ("g", {"n": 2}), ("f", {"to": [1, 2], "n": 1})), 0, 0, 1),
        (calls(("h", {"n": 2})), 0, 0, 0),
        (Reply("No."), 0, 0, 0),
    ],
)
def test_tool_calls_compares_json_values_in_any_order(reply, score, names, valid):
    rating = rate(ToolCalls, calls(("f", {"n": 1, "to": [1, 2]}), ("g", {"n": 2})), reply)
    assert (rating.score, rating.subscores) == (score, {"names": names, "valid": valid})


def test_a_tool_without_a_valid_schema_is_left_out_of_validity_alone():
    tools = [{"function": {"name": "f", "parameters": {"type": "dict"}}}]
    answer = Answer({"reference": calls(("f", {})), "tools": tools}, calls(("f", {})))
    assert ToolCalls(ToolCalls.Settings()).rate_answers([answer], None)[0][:2] == (1, {"names": 1})


def test_where_no_call_is_expected_even_a_malformed_one_is_wrong():
    replies = Reply("Other words."), calls(("f", {"n": 1})), Reply("<tool_call>{", error="malformed")
    assert [rate(ToolCalls, Reply("No."), reply).score for reply in replies] == [1, 0, 0]


@pytest.mark.parametrize(
    ("reference", "reply", "score"),
    [
        ("3 + 4 is 7, and so\n#### 1,234", "First 5, and then 1234.", 1),
        ("#### 18", "It is 18, or rather 19.", 0),
        (r"\frac{1}{2}", r"So \boxed{0.5}", 1),
        (r"$x^2 - 1$", r"\boxed{(x-1)(x+1)}", 1),
        (42, "<think>41</think>42", 1),
        ("42", "<think>42</think>No idea.", 0),
        ("-3", "3", 0),
        ("18", r"9 \times 2 gives 18 dollars", 1),
        (r"2\sqrt{2}", r"\sqrt{8}", 1),
    ],
)
def test_number_compares_the_final_answers(reference, reply, score):
    assert rate(Number, reference, Reply(reply)).score == score


@pytest.mark.parametrize(
    ("reply", "score", "fields"),
    [
        ('{"a": {"c": 2, "b": 1.0}, "d": "x"}', 1, 1),
        ('{"a": {"b": 1, "c": 3}, "d": "x", "e": 0}', 1, 0.5),
        ('{"d": "x"}', 0, 1 / 3),
        ('Sure: {"a": 1}', 0, 0),
        ('{"a": NaN}', 0, 0),
    ],
)
def test_json_checks_the_schema_and_counts_right_fields(tmp_path, reply, score, fields):
    (tmp_path / "schema.json").write_text('{"required": ["a"]}', "utf-16")
    rating = rate(
        Json, Reply('{"a": {"b": 1, "c": 2}, "d": "x"}'), Reply(reply), tmp_path, schema="schema.json"
    )
    assert (rating.score, rating.subscores["fields"]) == (score, pytest.approx(fields))


def test_a_schema_fetches_nothing(site):
    from headrace.errors import JobError

    with pytest.raises(JobError, match="Retrieval is disabled"):
        rate(Json, None, Reply("{}"), schema={"$ref": site.add("/s.json", "{}")})
    assert not site.log
