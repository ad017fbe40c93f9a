import json
import re
import subprocess
import sys
from collections import Counter
from itertools import islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import headrace
from headrace.plugins.sources import streams
from headrace.shards import groups
from tests.support import Project, chat, real, sums


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, small):
    """Manifests of two sources with several parts and groups each, and every sample's ids."""
    folder = tmp_path_factory.mktemp("loader")
    project = Project(folder, folder / "store", small)
    project.write("a.jsonl", sums(90))
    project.write("b.jsonl", sums(25, 100))
    weighted = [{"path": "a.jsonl", "weight": 1}, {"path": "b.jsonl", "weight": 3}]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "PART_BYTES", 1500)
        patch.setattr("headrace.shards.parts.PART_BYTES", 1500)
        patch.setattr(groups, "TARGET_GROUP_TOKENS", 700)
        made = {
            "weighted": project.job(sources=weighted, seq_len=96).manifest(),
            "ordered": project.job(sources=["a.jsonl", "b.jsonl"], seq_len=96, shuffle=False).manifest(),
            "plain": project.job(sources=["a.jsonl", "b.jsonl"], seq_len=96).manifest(),
        }
        return made | {"samples": [tuple(ids) for ids in project.ids()]}


def rows(batch):
    """The samples of each row that is not a filler."""
    found = zip(batch["input_ids"], batch["lengths"], strict=True)
    return [
        [tuple(each.tolist()) for each in ids[: sum(sizes)].split(sizes)] for ids, sizes in found if sizes
    ]


def samples(batches):
    return [sample for batch in batches for row in rows(batch) for sample in row]


def test_a_batch_has_the_documented_keys(jobs):
    batch = next(iter(headrace.load(jobs["plain"], rows_per_step=3)))
    assert {batch[key].shape for key in ("input_ids", "position_ids", "labels", "loss_weights")} == {(3, 96)}
    trained = batch["labels"] != -100
    assert torch.equal(batch["labels"][trained], batch["input_ids"][trained])
    assert torch.equal(trained, batch["loss_weights"] > 0)
    assert (batch["denominator"], batch["step"]) == (trained.sum(), 0)
    assert not trained[batch["position_ids"] == 0].any()
    for positions, sizes in zip(batch["position_ids"].tolist(), batch["lengths"], strict=True):
        assert positions == [place for size in (*sizes, 96 - sum(sizes)) for place in range(size)]


def test_each_epoch_holds_every_sample_once_with_new_neighbours(jobs):
    batches = list(headrace.load(jobs["plain"], rows_per_step=1, epochs=2))
    first, second = batches[: len(batches) // 2], batches[len(batches) // 2 :]
    assert sorted(samples(first)) == sorted(samples(second)) == sorted(jobs["samples"])
    assert {frozenset(rows(batch)[0]) for batch in first} != {frozenset(rows(batch)[0]) for batch in second}
    assert samples(headrace.load(jobs["plain"], epochs=1, seed=1)) != samples(first)


def test_source_order_is_kept_when_asked(jobs):
    assert samples(headrace.load(jobs["ordered"], epochs=2)) == 2 * jobs["samples"]


def test_weighted_epochs_end_when_every_source_has_made_its_passes(jobs):
    seen = Counter(samples(headrace.load(jobs["weighted"], epochs=2)))
    assert {seen[sample] for sample in jobs["samples"][:90]} == {2}
    assert min(seen[sample] for sample in jobs["samples"][90:]) > 2


@settings(max_examples=60)
@given(
    name=st.sampled_from(["plain", "weighted", "ordered"]),
    rows_per_step=st.integers(1, 9),
    stop=st.integers(0, 70),
    before=st.sampled_from([1, 2, 4]),
    after=st.sampled_from([1, 2, 4]),
)
def test_a_resume_at_any_step_on_any_ranks_gives_the_same_global_batches(
    jobs, name, rows_per_step, stop, before, after
):
    def opened(rank=0, world_size=1):
        return headrace.load(
            jobs[name], rows_per_step=rows_per_step, rank=rank, world_size=world_size, seed=3
        )

    expected = list(islice(opened(), stop, stop + 3))
    stopped = opened(before - 1, before)
    list(islice(stopped, stop))
    ranks = [opened(rank, after) for rank in range(after)]
    for loader in ranks:
        loader.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    for global_batch, *local_batches in zip(expected, *ranks, strict=False):
        assert [row for batch in local_batches for row in rows(batch)] == rows(global_batch)
        assert {(batch["step"], batch["denominator"]) for batch in local_batches} == {
            (global_batch["step"], global_batch["denominator"])
        }
        assert len({batch["input_ids"].shape for batch in local_batches}) == 1


def test_two_resumes_lead_to_the_eighth_batch_and_the_next_epoch_is_whole(jobs):
    def opened():
        return headrace.load(jobs["plain"], rows_per_step=1, epochs=2)

    whole, state = list(opened()), opened().state_dict()
    for count in (3, 4):
        loader = opened()
        loader.load_state_dict(state)
        list(islice(loader, count))
        state = loader.state_dict()
    loader = opened()
    loader.load_state_dict(state)
    rest = list(loader)
    assert rows(rest[0]) == rows(whole[7])
    assert sorted(samples(rest[-len(whole) // 2 :])) == sorted(jobs["samples"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rows_per_step": 0}, "rows_per_step must be at least 1, but is 0."),
        ({"world_size": 0}, "world_size must be at least 1, but is 0."),
        ({"rank": 2, "world_size": 2}, "rank must be from 0 to 1 when world_size is 2, but is 2."),
        ({"rank": -1}, "rank must be from 0 to 0 when world_size is 1, but is -1."),
        ({"epochs": 0}, "epochs must be at least 1, but is 0."),
        ({"prefetch": -1}, "prefetch must be at least 0, but is -1."),
        ({"steps": -1}, "steps must be at least 0, but is -1."),
        ({"split": "test"}, "split must be 'train' or 'held_out', but is 'test'."),
    ],
)
def test_each_argument_that_is_out_of_range_has_its_own_message(jobs, arguments, message):
    with pytest.raises(ValueError, match=f"^{re.escape(message)}$"):
        headrace.load(jobs["plain"], **arguments)


def test_a_state_from_another_plan_is_refused(jobs):
    with pytest.raises(headrace.JobError, match="another plan"):
        headrace.load(jobs["plain"], seed=1).load_state_dict(headrace.load(jobs["plain"]).state_dict())


def test_five_held_out_rows_on_two_ranks_take_three_steps_with_one_filler(fresh):
    fresh.write("eval.jsonl", [chat("q" * 20, str(n)) for n in range(5)])
    fresh.job(sums(1), sources=["data.jsonl", {"path": "eval.jsonl", "role": "eval"}], seq_len=48)
    ranks = [
        list(headrace.load(fresh.manifest(), split="held_out", rows_per_step=2, rank=r, world_size=2))
        for r in (0, 1)
    ]
    assert [[bool(batch["loss_weights"].any()) for batch in batches] for batches in ranks] == [
        [True] * 3,
        [True, True, False],
    ]


def test_dataloader_workers_give_the_same_batches(jobs):
    loader = headrace.load(jobs["weighted"], rows_per_step=4, epochs=1)
    loader.seek(3)
    through_workers = list(
        DataLoader(loader, batch_size=None, num_workers=2, multiprocessing_context="spawn")
    )
    assert [(b["step"], rows(b)) for b in through_workers] == [(b["step"], rows(b)) for b in loader]


def test_the_loader_needs_neither_prefect_nor_transformers(jobs):
    program = (
        "import sys, headrace; next(iter(headrace.load(sys.argv[1])));"
        "print([name for name in ('prefect', 'transformers') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program, jobs["plain"]], text=True).strip() == "[]"


def test_token_shares_of_real_sources_follow_their_weights(project, site):
    gsm8k = site.add("/train.jsonl.gz", real("chat/gsm8k/train.jsonl.gz").read_bytes())
    sources = [
        {"path": gsm8k, "fields": {"prompt": "question", "completion": "answer"}, "weight": 5},
        {"path": real("chat/llamafactory-demos/alpaca_en_demo.json"), "weight": 3},
        {"path": real("text/wikipedia-demo"), "kind": "text", "split_by": "line", "weight": 2},
    ]
    tokens = Counter()
    for batch in islice(headrace.load(project.job(sources=sources, seq_len=512).manifest()), 1000):
        for source, sizes in zip(batch["source"], batch["lengths"], strict=True):
            tokens[source] += sum(sizes)
    assert [tokens[n] / tokens.total() for n in range(3)] == pytest.approx([0.5, 0.3, 0.2], abs=0.01)
