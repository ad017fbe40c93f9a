import contextlib
import json
import math

import msgspec
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace
from headrace.plugin import Drop, Invalid, Notes
from headrace.plugins.rollouts.alignment import MISMATCH_NOTE, UNALIGNED_NOTE
from headrace.plugins.rollouts.kind import Rollouts
from headrace.plugins.rollouts.settings import RolloutOptions
from tests import tiny
from tests.plugins.rollouts.data import call, calls_of, quiz, rollout
from tests.support import ROOT, chat, real, stock_templates

END = "<|im_end|>"


@pytest.fixture
def job(project):
    project.kind = "rollouts"
    return project


def parse(record):
    return Rollouts.parse(record, RolloutOptions(), Notes())


def advantages(job):
    return [each for sample in job.inspect() for each in sample["advantages"]]


def group(*rewards, **keys):
    return [rollout("q", f"a{n}", reward, **keys) for n, reward in enumerate(rewards)]


def test_a_missing_reward_or_an_empty_rollout_is_left_out_of_the_mean(job):
    assert advantages(job.job([*group(-1, -3, None), rollout("q", "", 50)])) == [1, -1]
    assert job.prepare()["records"]["dropped"] == {"no reward": 1, "nothing generated": 1}


def test_a_group_spans_files_and_repeats_and_overlong_rollouts_count_in_its_mean(job):
    job.write("d/a.jsonl", [rollout("q", "a", 0, group=7), rollout("q", "a", 0, group="7")])
    job.write(
        "d/b.jsonl", [rollout("other words", "b", 1, group=7.0), rollout("q", "long " * 99, 3, group=7)]
    )
    assert advantages(job.job(sources=["d"], seq_len=64, drop_zero_advantage=False)) == [-1, -1, 0]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [-2, -1, 3]),
        ({"drop_zero_advantage": False}, [-2, -1, 0, 3]),
        ({"baseline": "leave_one_out"}, [0 - 8 / 3, 1 - 7 / 3, 5 - 3 / 3]),
        ({"divide_by_std": True}, [each / math.sqrt(14 / 4) for each in (-2, -1, 3)]),
        ({"minimal_advantage": -1}, [-1, 3]),
        ({"minimal_advantage": 0, "drop_zero_advantage": False}, [0, 3]),
        ({"positive_only": True, "drop_zero_advantage": False}, [3]),
        ({"max_age": 2}, [-1, 3]),
    ],
)
def test_baselines_and_filters_rebuild_no_part(job, keys, expected):
    records = [each | {"step": 10 + n} for n, each in enumerate(group(0, 1, 2, 5))]
    job.job(records).prepare()
    assert job.job(**keys).prepare()["parts"]["built"] == 0
    assert advantages(job) == pytest.approx(expected)


def test_equal_rewards_give_exactly_zero_and_a_lone_rollout_has_no_baseline(job):
    report = job.job([*group(0.1, 0.1, 0.1), rollout("alone", "a", 1), *quiz(1)]).prepare()
    assert report["records"]["dropped"] == {"zero advantage": 3, "no baseline": 1}
    assert report["notes"]["groups without a baseline"] == 1


def test_each_reply_takes_its_advantage_then_its_score_then_the_records(job):
    own = [{"advantage": 2, "score": 9}, {"score": -3}, {"advantage": 0}, {}]
    turns = [
        each
        for n, keys in enumerate(own)
        for each in ("q", {"role": "assistant", "content": f"a{n}", **keys})
    ]
    job.job([chat(*turns, reward=1), rollout("q", "b", 0)], seq_len=128)
    assert (advantages(job), job.trained()[0]) == ([2, -3, 0.5, -0.5], [f"a{n}{END}" for n in (0, 1, 3)])
    batch = next(iter(headrace.load(job.manifest(), rows_per_step=2, epochs=1)))
    trained = batch["labels"] != -100
    assert torch.equal(trained, batch["advantages"] != 0)
    assert (batch["denominator"], batch["replies"]) == (trained.sum(), 4)


def test_a_group_is_held_out_whole(job):
    sides = [sample["split"] for sample in job.job(quiz(30), holdout=0.5).inspect()]
    assert sides[0::2] == sides[1::2]
    assert set(sides) == {"train", "held_out"}


def sampled(job, reply, **keys):
    (sample,) = job.job([rollout("q", {"content": reply, "advantage": 1, **keys}, None)]).inspect()
    tokens = tiny.smol_tokenizer().convert_ids_to_tokens(sample["input_ids"])
    reply = tokens[len(tokens) - tokens[::-1].index("<|im_start|>") + 3 : -1]
    return reply, sample["logprobs"], job.prepare()["notes"]


def ids(*tokens):
    return tiny.smol_tokenizer().convert_tokens_to_ids(list(tokens))


def as_openai(*pairs):
    return {"content": [{"token": "?", "bytes": list(piece), "logprob": logprob} for piece, logprob in pairs]}


@pytest.mark.parametrize("form", ["ids", "strings", "openai", "ids as strings"])
def test_the_sampled_tokens_are_trained_where_the_tokenizer_would_join_them(job, form):
    assert tiny.smol_tokenizer().tokenize(" sunset") == ["Ġsunset"]
    keys = {
        "ids": {"token_ids": ids("Ġsun", "set")},
        "strings": {"tokens": [" sun", "set"]},
        "openai": {"logprobs": as_openai((b" sun", -1), (b"set", -2))},
        "ids as strings": {"tokens": [f"token_id:{n}" for n in ids("Ġsun", "set")]},
    }
    assert sampled(job, " sunset", **{"logprobs": [-1, -2]} | keys[form])[:2] == (
        ["Ġsun", "set", END],
        [-1, -2, None],
    )


def test_the_stop_token_is_trained_unless_a_length_limit_ended_the_reply(job):
    assert sampled(job, "sun", token_ids=ids("sun", END), logprobs=[-1, -2])[:2] == (["sun", END], [-1, -2])
    assert sampled(job, "sun", token_ids=ids("sun"), logprobs=[-1], finish_reason="length")[1] == [-1]
    assert job.trained() == [["sun"]]


def test_another_tokenizers_strings_are_aligned_by_bytes_and_the_rest_is_counted(job):
    pieces = as_openai((b"a", -1), (b" sun", -2), (b"set", -3), (b" in the", -4), (b" west", -9999))
    tokens, logprobs, notes = sampled(job, "a sunset in the west", logprobs=pieces)
    assert (tokens, logprobs) == (
        ["a", "Ġsunset", "Ġin", "Ġthe", "Ġwest", END],
        [-1, -5, None, None, None, None],
    )
    assert notes[UNALIGNED_NOTE] == 1


@pytest.mark.parametrize("wrong", [[500, 501], [10**6, 3]])
def test_ids_that_do_not_spell_the_reply_are_reported_and_not_used(job, wrong):
    tokens, logprobs, notes = sampled(job, " sunset", token_ids=wrong, logprobs=[-1, -2])
    assert (tokens, logprobs, notes[MISMATCH_NOTE]) == (["Ġsunset", END], None, 1)


def test_splicing_keeps_later_replies_and_neighbours_in_place(job):
    split = {"role": "assistant", "content": " sunset", "token_ids": ids("Ġsun", "set"), "logprobs": [-1, -2]}
    records = [chat("q", split, "r", split, "s", "end", reward=1), chat("q", split, reward=0)]
    assert job.job(records, seq_len=256).trained() == [
        [f" sunset{END}"] * 2 + [f"end{END}"],
        [f" sunset{END}"],
    ]
    batch = next(iter(headrace.load(job.manifest(), rows_per_step=1)))
    known = batch["logprobs"].isfinite()
    assert (batch["input_ids"][known].tolist(), batch["logprobs"][known].tolist()) == (
        ids("Ġsun", "set") * 3,
        [-1, -2] * 3,
    )


@pytest.mark.parametrize("name", ["content", "refusal"])
def test_openais_recorded_logprobs_are_aligned(job, name):
    lines = real(f"rollouts/openai-logprobs-streams/logprobs_{name}.sse").read_text().splitlines()
    choices = [c for line in lines if line.startswith("data: {") for c in json.loads(line[6:])["choices"]]
    tokens = [each for c in choices if c["logprobs"] for each in c["logprobs"][name] or []]
    message = {"role": "assistant", "content": None, name: "".join(each["token"] for each in tokens)}
    made = call([{"role": "user", "content": "q"}, message], advantage=1)
    made["response"]["choices"][0]["logprobs"] = {"content": None, name: tokens}
    (sample,) = job.job([{"calls": [made]}]).inspect()
    known = [each for each in sample["logprobs"] if each is not None]
    assert known[-1] == pytest.approx(tokens[-1]["logprob"], abs=1e-6)
    assert 0 not in known[:1]


def threads(*calls):
    return [
        {index: reply.advantage for index, reply in each.replies.items()}
        for each in parse({"calls": list(calls)}).threads
    ]


def test_calls_merge_while_their_tools_and_history_agree():
    messages = chat("q", "a", "r", "b")["messages"]
    first, second = call(messages[:2], advantage=1), call(messages, advantage=2)
    assert threads(first, second) == [{1: 1, 3: 2}]
    assert threads(second, first) == [{3: 2}, {1: 1}]
    assert threads(first, call(messages, advantage=2, tools=[{"name": "f"}])) == [{1: 1}, {3: 2}]
    assert threads(first, call(chat("q", "edited", "r", "b")["messages"], advantage=2)) == [{1: 1}, {3: 2}]
    assert threads(first | {"status": "failed"}, first | {"response": "timed out"}, second) == [{3: 2}]


def test_call_ids_and_kinds_of_emptiness_do_not_keep_calls_apart_and_images_must_be_equal():
    def history(url, call_id, **empty):
        question = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
        calling = {
            "role": "assistant",
            "tool_calls": [{"id": call_id, "function": {"name": "f", "arguments": "{}"}}],
        }
        return chat(question, calling | empty, {"role": "tool", "content": "r"}, "a")["messages"]

    first = call(history("http://a/1", "x", content=None, reasoning_content="")[:2])
    assert len(threads(first, call(history("http://a/1", "y")))) == 1
    assert len(threads(first, call(history("http://a/2", "x")))) == 2


@given(st.lists(st.lists(st.sampled_from("ab"), min_size=1, max_size=3), min_size=1, max_size=6))
def test_merging_trains_each_call_once_in_its_own_context_and_folds_what_it_can(paths):
    calls = [
        call(chat(*(t for reply in path for t in ("q", reply)))["messages"], advantage=n)
        for n, path in enumerate(paths)
    ]
    found = parse({"calls": calls}).threads
    contexts = [
        (reply.advantage, [m.content for m in each.conversation.messages[1 : index + 1 : 2]])
        for each in found
        for index, reply in each.replies.items()
    ]
    assert sorted(contexts) == list(enumerate(paths))
    if len(set(map(tuple, paths))) == len(paths):
        folds = [any(later[: len(path)] == path for later in paths[n + 1 :]) for n, path in enumerate(paths)]
        assert len(found) == folds.count(False)


def test_responses_items_give_the_conversation_of_chat_messages():
    function = {"name": "f", "arguments": "{}"}
    output = [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "wait"}]},
        {"type": "function_call", "call_id": "c", "id": "fc", **function},
        {"type": "function_call_output", "call_id": "c", "output": "r"},
        {"type": "message", "role": "assistant", "content": "a"},
    ]
    calling = {
        "role": "assistant",
        "content": "wait",
        "reasoning": "hm",
        "tool_calls": [{"id": "c", "function": function}],
    }
    expected = parse(chat("q", calling, {"role": "tool", "content": "r"}, "a", system="s")).threads
    assert (
        parse(
            {"responses_create_params": {"input": "q", "instructions": "s"}, "response": {"output": output}}
        ).threads
        == expected
    )
    assert parse({"messages": [{"role": "user", "content": "q"}, *output], "system": "s"}).threads == expected


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (rollout("q", "a", "high"), "not a number"),
        (
            rollout("q", {"content": "a", "token_ids": [1], "logprobs": [-1, -2]}, 1),
            "malformed tokens or logprobs",
        ),
        (
            rollout("q", {"content": "a", "token_ids": [1], "logprobs": [0.7]}, 1),
            "malformed tokens or logprobs",
        ),
        ({"calls": [{"request": {}, "response": {}}]}, "malformed call"),
        ({"traj": []}, "unknown layout"),
        ({"messages": []}, "nothing to train on"),
    ],
)
def test_an_invalid_trajectory_says_why(record, reason):
    with pytest.raises(Invalid) as caught:
        parse(record)
    assert caught.value.reason == reason


_NAMES = """messages calls request response choices message status role content type text output input
responses_create_params reward group group_rewards global_step advantage step logprobs token_ids tokens token
bytes prompt completion summary images tool_calls call_id"""
_KEYS = st.sampled_from(_NAMES.split())
_LEAVES = st.sampled_from(
    [None, True, -1, 10**30, 0.5, math.nan, "", "assistant", "reasoning", "function_call", "image"]
)
_VALUES = st.recursive(
    _LEAVES, lambda v: st.lists(v, max_size=2) | st.dictionaries(_KEYS, v, max_size=3), max_leaves=5
)
_NOISE = st.dictionaries(_KEYS, _VALUES, max_size=2)


@settings(max_examples=400)
@given(st.integers(0, 2), _NOISE, _NOISE, _NOISE)
def test_any_json_gives_a_trajectory_that_can_be_stored_or_a_reason(layout, outer, middle, inner):
    messages = chat("q", {"role": "assistant", "content": "a"} | inner)["messages"]
    record = [
        {"messages": [*messages, middle] if middle else messages},
        {"calls": [call(messages) | middle]},
        {"responses_create_params": {"input": "q"} | middle, "response": {"output": messages[1:]}},
    ][layout]
    with contextlib.suppress(Drop):
        stored = msgspec.msgpack.encode(parse(record | outer))
        assert msgspec.msgpack.decode(stored, type=Rollouts.record_type).threads


def test_calls_give_the_samples_of_the_whole_conversation(job):
    records = [chat("q", "a", "r", "b", reward=1), chat("q", "c", reward=0)]
    whole = job.job(records).inspect()
    assert (
        job.job(
            [{"calls": calls_of(each["messages"]), "reward": each["reward"]} for each in records]
        ).inspect()
        == whole
    )


def test_an_objective_that_does_not_fit_the_kind_is_refused(project):
    assert "grpo cannot train the kind chat" in project.job(quiz(1), train={"objective": "grpo"}).refusal()


TAU = {"chat_template": stock_templates()["qwen2_5"], "seq_len": 16384}


def tau_bench():
    return {"path": real("rollouts/tau-bench-airline"), "fields": {"messages": "traj", "group": "task_id"}}


def test_tau_bench_loses_the_tasks_whose_trials_are_equal(job):
    records = job.job(sources=[tau_bench()], **TAU).prepare()["records"]
    assert records == {"read": 200, "kept": 104, "held_out": 0, "dropped": {"zero advantage": 24 * 4}}


def test_the_example_converter_reads_the_gsm8k_solutions(job):
    job.file = ROOT / "examples/gsm8k_solutions/job.yaml"
    changes = [f"sources.0.path={real('rollouts/gsm8k-model-solutions')}", f"model={job.model}", "holdout=0"]
    records = job.prepare(*(flag for change in changes for flag in ("--set", change)))["records"]
    assert records == {
        "read": 4 * 1319,
        "kept": 4 * 731,
        "held_out": 0,
        "dropped": {"zero advantage": 4 * (432 + 156)},
    }


def test_a_record_that_the_converter_cannot_read_costs_only_itself(job):
    job.write("pairs.py", (ROOT / "examples/gsm8k_solutions/solutions.py").read_text())
    systems = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")
    good = {name: {"solution": name, "is_correct": "fine" in name} for name in systems} | {"question": "q"}
    (drop,) = job.job(
        [{"question": "r"}, good], sources=[{"path": "data.jsonl", "converter": "pairs:Solutions"}]
    ).drops()
    assert (drop["record"], drop["detail"], len(job.inspect())) == (
        "data.jsonl:1",
        "KeyError: '6b_finetuning'",
        4,
    )


@pytest.mark.parametrize(
    "name",
    [
        "circle_click",
        "competitive_coding_challenges",
        "example_tool_call_multireward",
        "math_with_code",
        "workplace_assistant",
    ],
)
def test_each_nemo_gym_file_yields_samples_without_the_filters(job, vision, name):
    keys = TAU | {"chat_template": stock_templates()["qwen3"], "train": {"objective": "cross_entropy"}}
    job.model = vision if name == "circle_click" else job.model
    job.job(sources=[real(f"rollouts/nemo-gym/{name}")], **keys)
    assert "every record was dropped" in job.refusal()
    result = job.cli("prepare", "--json", "--set", "drop_zero_advantage=false")
    report = json.loads(result.out)
    assert report["records"] == {"read": 5, "kept": 5, "held_out": 0, "dropped": {}}
    mismatched = 5 * (name == "competitive_coding_challenges")
    assert (report["notes"].get(MISMATCH_NOTE, 0), "Tokenizer mismatch" in result.err) == (
        mismatched,
        mismatched > 0,
    )


def test_a_calls_values_may_stand_on_it_its_choice_its_message_or_its_record():
    made = call(chat("q", {"role": "assistant", "content": "a", "token_ids": [5]})["messages"], logprobs=[-1])
    made["response"]["choices"][0] |= {"logprobs": None, "finish_reason": "length"}
    reply = parse({"calls": [made], "step": 7}).threads[0].replies[1]
    assert (reply.ids, reply.logprobs, reply.is_truncated, reply.step) == ([5], [-1], True, 7)
