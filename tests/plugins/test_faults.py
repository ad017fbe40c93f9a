"""Each input that release 0.1.0 misread gives its right result."""

import pytest
from transformers import AutoTokenizer

from tests import tiny
from tests.plugins.music.data import played
from tests.support import fault, stock_templates


def read(project, name, template=None, **keys):
    """The whole text and the trained spans of each sample."""
    if template:
        source = stock_templates()[template].read_text()
        tokenizer, project.model = tiny.tokenizer_for(source), project.folder / "model"
        tokenizer.save_pretrained(project.model)
    else:
        tokenizer = tiny.small_tokenizer()
    samples = project.job(sources=[fault(name)], seq_len=4096, **keys).inspect()
    return [tokenizer.decode(each["input_ids"]) for each in samples], [each["trained"] for each in samples]


def replies(*texts):
    return [[f"{text}<|im_end|>"] for text in texts]


@pytest.mark.parametrize("fields", [{}, {"history": "history"}])
def test_history_comes_before_the_prompt(fresh, fields):
    texts, trained = read(fresh, "history-beside-prompt.jsonl", fields={"completion": "response", **fields})
    assert texts[0].index("model K7") < texts[0].index("Noted, a K7.") < texts[0].index("descale")
    assert trained == replies("Fill the K7 with vinegar and water.", "The K7 takes filter F2.")


def test_every_spelling_of_reasoning_is_trained(fresh):
    assert read(fresh, "reasoning-keys.jsonl", "qwen3")[1] == replies("<think>\nadd them\n</think>\n\n9") * 5
    assert fresh.prepare()["unread_keys"] == {}


def test_a_reply_that_continues_the_prefill_has_it(project):
    samples = project.job(
        sources=[fault("closing-think-tag.jsonl")], chat_template=stock_templates()["nemotron_3_nano"]
    ).inspect()
    texts = [AutoTokenizer.from_pretrained(project.model).decode(each["input_ids"]) for each in samples]
    assert [(text.count("<think>"), "assistant\n<think>\nadd them" in text) for text in texts] == [
        (1, True)
    ] * 3
    assert project.trained() == replies(
        "add them</think>9", "add them\n</think>\n\n10", "add them\n</think>\n\n11"
    )


def test_it_has_it_too_where_the_tags_are_special_tokens(fresh):
    texts, trained = read(fresh, "closing-think-tag.jsonl", "nemotron_3_nano")
    assert [(text.count("<think>"), "assistant\n<think>\nadd them" in text) for text in texts] == [
        (1, True)
    ] * 3
    assert trained == replies(*(f"add them\n</think>\n{answer}" for answer in (9, 10, 11)))


def test_undesirable_answers_are_dropped(fresh):
    assert read(fresh, "kto-tag.jsonl")[1] == replies("42")
    assert fresh.prepare()["records"]["dropped"] == {"undesirable answer": 3}


def test_a_call_has_its_args(fresh):
    assert '"arguments": {"harbour": "Westport"}' in read(fresh, "call-args.jsonl", "qwen2_5")[1][0][0]


def test_anthropic_blocks_are_read(fresh):
    texts, trained = read(fresh, "anthropic-blocks.jsonl", "qwen3_coder")
    assert ["<parameter>\n<name>harbour</name>" in text for text in texts] == [True, False, False, True]
    assert "<parameter=harbour>\nWestport" in trained[0][0]
    assert "<tool_response>\n14:05" in texts[0]
    assert "system\nBe brief." in texts[1]
    assert "Sum up this note\nFerries stop at nine" in texts[2]


def test_gemini_chats_have_their_system_prompt(fresh):
    texts, trained = read(fresh, "gemini.jsonl")
    assert (["system\nBe brief." in text for text in texts], trained) == ([True] * 2, replies("1", "2"))


@pytest.mark.parametrize("fields", [{}, {"messages": "input.messages", "completion": "preferred_output"}])
def test_the_preferred_output_is_trained(fresh, fields):
    assert read(fresh, "openai-preference.jsonl", fields=fields)[1] == replies("Yes, on day 1 from nine.")


@pytest.mark.parametrize("name", ["chatgpt-export.json", "parent-links.json"])
def test_only_the_current_branch_is_trained(fresh, name):
    texts, trained = read(fresh, name)
    assert ("Boat." in texts[0], trained) == (False, replies("Sea Sparrow."))


def test_lists_that_pandas_wrote_are_lists(fresh):
    assert read(fresh, "python-lists-chat.csv")[1] == replies("Cherry.", "Lime.")


def test_cells_read_as_the_sheet_shows_them(fresh):
    assert read(fresh, "number-formats.xlsx")[1] == replies("7.5%", "$19.50", "02134", "36:00", "2031-03-04")


def test_only_a_pair_above_the_threshold_is_a_positive(search):
    (sample,) = search.job(sources=[fault("graded-pairs.jsonl")]).inspect()
    assert "kitten" in sample["positives"][0]
    assert all("below `min_score: 0.5`" in drop["detail"] for drop in search.drops())
    assert search.job(sources=[fault("graded-pairs.jsonl")], min_score=0.01).prepare()["samples"] == 2


def test_rewards_that_differ_by_rounding_are_no_signal(fresh):
    message = fresh.job(
        kind="rollouts", sources=[fault("reward-rounding.jsonl")], divide_by_std=True
    ).refusal()
    assert message.count("zero advantage") == 4


def test_a_setup_track_gives_the_instruments(music):
    (sample,) = music.job(sources=[fault("setup-track.mid")]).inspect()
    assert (set(played(sample, "instrument")), set(played(sample, "instrument", accompanies=True))) == (
        {(40,)},
        {(32,)},
    )


def test_nine_sharps_are_no_key(music):
    (sample,) = music.job(sources=[fault("nine-sharps.mid")]).inspect()
    assert ("major" in sample["description"], "bpm" in sample["description"]) == (False, True)
