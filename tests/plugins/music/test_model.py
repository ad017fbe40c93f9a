import json
from pathlib import Path

import mido
import pytest
import torch
import transformers

import headrace
from headrace.parallel.ranks import Ranks
from headrace.plugins.music.model import MusicModel
from headrace.training.optimizer import accumulate_gradients
from tests.plugins.music.data import midi, note, off, on, tune, tunes
from tests.plugins.retrieval.ranks import gradient
from tests.training.ranks import make_builder
from tests.training.runs import interrupt, uninterrupted, weights

DECODER = {"layers": 2, "width": 16, "heads": 2, "dropout": 0}
TRAIN = {"decoder": DECODER, "steps": 3, "rows_per_step": 2, "device": "cpu"}


@pytest.fixture
def builder(music):
    music.job(
        [tune(0, 3), tune(1, 5, descs=["A much longer description."]), tune(2, 4, accomps=[[note(0, 30)]])],
        seq_len=96,
        train=TRAIN,
    )
    return make_builder(music.file, music.store, music.manifest())


def first_row(builder):
    batch, model = next(iter(builder.loader("train", 1))), builder.learner.module.eval()
    lengths = batch["lengths"][0]
    assert len(lengths) == 3
    return (
        batch,
        model,
        batch["channels"][0, : sum(lengths)],
        lengths,
        list(map(model.describe, batch["description_ids"][0])),
    )


def test_a_packed_sample_sees_its_own_past_and_description_and_nothing_else(builder):
    _, model, channels, lengths, descriptions = first_row(builder)
    embedded = []
    model.embeddings.register_forward_hook(lambda _, __, output: embedded.append(output))
    place = lengths[0] + 5
    logits = model(channels, lengths, [each.requires_grad_() for each in descriptions])
    tokens, *texts = torch.autograd.grad(logits[place].square().sum(), [embedded[0], *descriptions])
    assert tokens.abs().sum((1, 2)).nonzero()[:, 0].tolist() == list(range(lengths[0], place + 1))
    assert [bool(each.any()) for each in texts] == [False, True, False]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_loss_and_gradient_are_those_of_the_samples_alone(builder, checkpointing):
    batch, model, channels, lengths, descriptions = first_row(builder)
    labels = batch["labels"][0, : sum(lengths)].split(lengths)
    expected = sum(
        torch.nn.functional.cross_entropy(model(own, [len(own)], [text])[:-1], wanted[1:], reduction="sum")
        for own, text, wanted in zip(channels.split(lengths), descriptions, labels, strict=True)
    ) / sum((each != -100).sum() for each in labels)
    expected.backward()
    wanted = gradient(model)
    if checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    model.train()
    assert accumulate_gradients(builder.learner, batch, 0, Ranks())["loss"] == pytest.approx(
        expected.item(), rel=1e-5
    )
    assert (gradient(model) - wanted).norm() < 1e-4 * wanted.norm()


def test_a_filler_batch_has_no_weight_and_gives_no_nan(music, builder):
    filler = list(headrace.load(music.manifest(), epochs=1, steps=2))[1]
    assert (filler["loss_weights"].sum() / filler["denominator"], filler["fill"]) == (0, 0)
    assert accumulate_gradients(builder.learner, filler, 0, Ranks())["loss"] == 0


def test_a_token_at_a_time_gives_the_logits_of_one_pass(builder):
    _, model, channels, lengths, descriptions = first_row(builder)
    own, past = channels[: lengths[0]], transformers.DynamicCache()
    stepwise = [model(each, [len(each)], descriptions[:1], past) for each in (own[:4], *own[4:].split(1))]
    assert torch.allclose(torch.cat(stepwise), model(own, lengths[:1], descriptions[:1]), atol=1e-5)


def test_a_run_resumes_exactly_keeps_its_encoder_frozen_and_can_be_trained_on(music, monkeypatch):
    train = TRAIN | {"decoder": DECODER | {"dropout": 0.2}, "checkpoint_every": 1}
    interrupt(music.job(tunes(20), seq_len=64, holdout=0.3, train=train), monkeypatch, 2)
    report = music.report("run")
    assert weights(report) == weights(uninterrupted(music))
    loaded, base = (
        transformers.AutoModel.from_pretrained(report["model"]),
        transformers.T5EncoderModel.from_pretrained(music.model),
    )
    assert isinstance(loaded, MusicModel)
    assert torch.allclose(
        loaded.describe([5, 1]), base(torch.tensor([[5, 1]])).last_hidden_state[0], atol=1e-5
    )

    after = report["metrics"]["after"]
    lines = list(map(json.loads, (Path(after["files"]) / "examples.jsonl").read_text().splitlines()))
    assert sum(each["loss"] * each["tokens"] for each in lines) / sum(
        each["tokens"] for each in lines
    ) == pytest.approx(after["loss"])
    assert all(each["loss"] != each["loss_shuffled"] for each in lines)
    again = music.report("run", "--set", f"model={report['model']}")["metrics"]
    assert again["before"]["loss"] == pytest.approx(after["loss"])


def notes_by_track(path):
    return {
        t.name: [m.note for m in t if m.type == "note_on" and m.velocity] for t in mido.MidiFile(path).tracks
    }


@pytest.mark.parametrize(("seed", "temperature"), [(0, 1), (1, 5), (2, 0)])
def test_even_an_untrained_model_writes_a_file_with_notes_and_the_given_accompaniment(
    music, seed, temperature
):
    music.job(tunes(4), name="writer", seq_len=32, train=TRAIN).report("run")
    out, flags = music.folder / "out.mid", ["--seed", seed, "--temperature", temperature]
    report = music.report("generate", "A waltz.", "--out", out, "--max-tokens", 80, *flags)
    assert sum(m.type == "note_on" and m.velocity > 0 for m in mido.MidiFile(out)) == report["notes"] > 0

    chords = music.write("chords.mid", midi([on(36), off(36, 96), on(43, 96), off(43, 96)]))
    report = music.report("generate", "", "--out", out, "--accompaniment", chords, *flags)
    assert (report["notes"] > 0, notes_by_track(out)["accompaniment"]) == (
        True,
        [36, 43][: 1 + report["bars"] // 3],
    )
    assert "not MIDI" in music.refusal("generate", "", "--accompaniment", music.file)
