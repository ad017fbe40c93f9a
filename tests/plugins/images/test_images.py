import asyncio
import base64
import io
import json
import socket
import threading

import pytest
import torch
import transformers
from PIL import Image

from headrace.parallel.ranks import Ranks
from headrace.plugin import Invalid
from headrace.plugins.images import fetching
from headrace.plugins.images.decoding import decode_image
from headrace.training.optimizer import accumulate_gradients
from tests.plugins.retrieval.ranks import gradient
from tests.plugins.rollouts.data import calls_of
from tests.plugins.sources.test_finding import zipped
from tests.support import chat, jsonl, real
from tests.training.ranks import make_builder

LOOPBACK = {"image_hosts": ["127.0.0.1"]}


@pytest.fixture
def job(fresh, shared_store, vision, monkeypatch):
    monkeypatch.setattr(fetching, "RETRY_DELAYS", (0, 0, 0, 0))
    fresh.model, fresh.store = vision, shared_store
    return fresh


def picture(colour="red", size=(40, 20), form="PNG"):
    sink = io.BytesIO()
    Image.new("RGB", size, colour).save(sink, form)
    return sink.getvalue()


def asking(url, text="What?"):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return chat({"role": "user", "content": parts}, "A flag.")


def reasons(job):
    return [drop["reason"] for drop in job.drops()]


def test_every_way_to_name_an_image_gives_one_stored_file_and_the_same_ids(job, site):
    job.write("d/pics/a.txt.dat", picture())
    listed = {"images": ["pics/a.txt.dat"]}
    job.write(
        "d/data.jsonl",
        [
            asking(site.add("/a.jpg", picture())),
            asking(f"data:image/gif;base64,{base64.b64encode(picture()).decode()}"),
            chat("<image>What?", "A flag.") | listed,
            chat(
                {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}, "A flag."
            )
            | listed,
        ],
    )
    samples = job.job(sources=["d"], dedup="none", **LOOPBACK).inspect()
    assert (len(samples), len({json.dumps([each["input_ids"], each["images"]]) for each in samples})) == (
        4,
        1,
    )
    assert reasons(job.job(sources=["d"], **LOOPBACK)) == ["duplicate"] * 3
    assert len(site.log) == 1


def test_the_ids_loss_and_gradient_are_those_of_the_models_processor(job):
    files = [job.write("a.png", picture("red")), job.write("b.png", picture("blue", (30, 70)))]
    record = chat("<image>Who?", "Ann.", "And here?<image>", "Bo.", images=["a.png", "b.png"])
    job.job([record, chat("No <image> here", "None.")], seq_len=512, train={"device": "cpu"})
    processor = transformers.AutoProcessor.from_pretrained(job.model)
    # SmolVLM's template loops over a message's parts, and so shows nothing of a content that is a string.
    messages = [
        each | {"content": [{"type": "text", "text": each["content"]}]} for each in record["messages"]
    ]
    messages[0]["content"] = [{"type": "image"}, {"type": "text", "text": "Who?"}]
    messages[2]["content"] = [{"type": "text", "text": "And here?"}, {"type": "image"}]
    inputs = processor(
        text=processor.apply_chat_template(messages),
        images=[list(map(Image.open, files))],
        return_tensors="pt",
    )
    pictured, plain = job.inspect()
    assert pictured["input_ids"] == inputs["input_ids"][0].tolist()
    assert pictured["trained"] == [" Ann.<end_of_utterance>", " Bo.<end_of_utterance>"]
    assert processor.image_token_id not in plain["input_ids"]

    builder = make_builder(job.file, job.store, job.manifest())
    batch = next(iter(builder.loader("train", 1)))
    assert batch["lengths"][0] == [len(pictured["input_ids"]), len(plain["input_ids"])]
    loss = accumulate_gradients(builder.learner, batch, 0, Ranks())["loss"]
    model = transformers.AutoModelForImageTextToText.from_pretrained(job.model)
    labels = batch["labels"][:1, : sum(batch["lengths"][0])].split(batch["lengths"][0], 1)
    alone = zip([inputs, {"input_ids": torch.tensor([plain["input_ids"]])}], labels, strict=True)
    expected = (
        sum(model(**each, labels=own).loss * (own != -100).sum() for each, own in alone)
        / batch["denominator"]
    )
    expected.backward()
    found, wanted = gradient(builder.learner.module), gradient(model)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert (found - wanted).norm() < 1e-3 * wanted.norm()
    assert builder.learner._runner.forward.is_packing_safe


def test_trimming_leaves_out_the_images_of_the_turns_that_it_cuts(job):
    job.write("a.png", picture())
    job.job([chat("<image>Who?", "Ann.", "<image>And?", "Bo.", images=["a.png"] * 2)])
    (whole,) = job.inspect()
    (trimmed,) = job.job(seq_len=len(whole["input_ids"]) - 3).inspect()
    assert (len(whole["images"]), len(trimmed["images"])) == (2, 1)


def test_the_real_demo_trains_and_the_result_has_its_processor(job):
    source = real("chat/llamafactory-mllm-demo")
    keys = {"processor_kwargs": {"do_image_splitting": False}, "holdout": 0.4, "seq_len": 256}
    report = job.job(sources=[source], train={"steps": 3, "lr": 0.01, "rows_per_step": 1}, **keys).report(
        "run"
    )
    assert report["records"]["kept"] + report["records"]["held_out"] == 6
    assert report["metrics"]["after"]["loss"] < report["metrics"]["before"]["loss"]
    assert not transformers.AutoProcessor.from_pretrained(report["model"]).image_processor.do_image_splitting


def test_the_current_model_is_scored_with_the_processor_of_todays_data(job):
    job.write("a.png", picture())
    records = [asking("a.png", f"What is {n}?") for n in range(8)]
    keys = {"holdout": 0.4, "train": {"steps": 1}, "gate": {"margin": -9}, "name": "split-or-not"}
    job.job(records, processor_kwargs={"do_image_splitting": False}, **keys).report("run")
    assert job.job(**keys).report("run")["comparison"][0]["current"] > 0


def test_rollouts_with_images_merge_train_and_are_scored(job):
    job.write("a.png", picture())
    job.write(
        "one.py",
        "from headrace.plugin import Scorer\nclass One(Scorer):\n    def score(self, r, reply): return 1",
    )
    long = asking("a.png")["messages"] + asking("a.png", "Again?")["messages"]
    records = [{"calls": calls_of(long), "reward": 1}, asking("a.png") | {"reward": 0}]
    job.write(
        "eval.jsonl", [{"messages": asking("a.png", text)["messages"][:1]} for text in ("New?", "Old?")]
    )
    sources = ["data.jsonl", {"path": "eval.jsonl", "role": "eval"}]
    job.job(
        records,
        kind="rollouts",
        sources=sources,
        train={"steps": 1, "scorer": "one:One", "max_new_tokens": 2},
    )
    assert [(len(each["images"]), each["advantages"]) for each in job.inspect()[:2]] == [
        (2, [0.5, 0.5]),
        (1, [-0.5]),
    ]
    assert job.report("run")["metrics"]["after"]["prompts"] == 2


def test_a_changed_file_is_seen_and_an_archive_has_its_own_images(job):
    record = chat("<image>", "A flag.", images=["a.png"])
    job.write("a.png", picture("red"))
    (red,) = job.job([record]).inspect()
    job.write("a.png", picture("blue"))
    job.write("set.zip", zipped({"top/data.jsonl": jsonl([record]), "top/a.png": picture("red")}))
    assert job.inspect()[0]["images"] != red["images"] == job.job(sources=["set.zip"]).inspect()[0]["images"]


def test_max_pixels_shrinks_an_image_and_keeps_its_shape(job):
    job.write("a.jpg", picture(size=(400, 100), form="JPEG"))
    (sample,) = job.job([asking("a.jpg")], max_pixels=1600).inspect()
    assert Image.open(sample["images"][0]).size == (80, 20)


def test_a_bad_image_costs_only_its_record(job, site):
    job.write("secret.png", picture())
    job.write("d/good.png", picture())
    (job.folder / "d/link.png").symlink_to(job.folder / "secret.png")
    bomb = io.BytesIO()
    Image.new("1", (20_000, 20_000)).save(bomb, "PNG")
    cases = {
        f"{site.url}/gone.png?token=hush": "image cannot be fetched",
        site.add("/big.png", picture() + bytes(99_000)): "image too large",
        site.add("/bomb.png", bomb.getvalue()): "image too large",
        site.add("/page.png", "<html>"): "not an image",
        site.add("/cut.png", picture()[:60]): "not an image",
        "data:image/png;base64,a": "not an image",
        "missing.png": "image cannot be read",
        "../secret.png": "image path refused",
        "link.png": "image path refused",
        f"file://{job.folder}/secret.png": "image path refused",
    }
    job.write(
        "d/data.jsonl",
        [*map(asking, cases), asking("good.png"), chat("<image><image>", "a", images=["good.png"])],
    )
    job.job(sources=["d/data.jsonl"], max_invalid=1, max_image_bytes=90_000, **LOOPBACK)
    assert reasons(job) == [*cases.values(), "images do not match placeholders"]
    assert (job.prepare()["samples"], "hush" in json.dumps(job.drops())) == (1, False)


def test_a_model_without_images_is_refused_unless_they_are_dropped(job, small):
    job.job([asking("a.png")], model=small)
    assert "takes none" in job.refusal()
    assert job.job(model=small, images="drop").ids() == job.job([chat("What?", "A flag.")], model=small).ids()


def fetched(url, *hosts):
    found = []
    fetching.fetch_images([url], hosts, 1000, lambda _, result: found.append(result))
    return found[0].reason if isinstance(found[0], Invalid) else found[0]


@pytest.mark.parametrize(
    ("faults", "tries", "arrives"),
    [([503, 429, 408, "short"], 5, True), ([500] * 6, 5, False), ([403], 1, False)],
)
def test_transient_errors_get_five_tries_and_others_one(job, site, faults, tries, arrives):
    site.faults = faults
    assert (fetched(site.add("/a", b"bytes"), "127.0.0.1") == b"bytes", len(site.log)) == (arrives, tries)


def test_retries_back_off_and_the_error_names_the_last_status(site, monkeypatch):
    delays, results, sleep = [], {}, asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: delays.append(seconds) or sleep(0))
    site.faults = [500, 500, 500, 500, 503]
    url = site.add("/a", b"bytes")
    fetching.fetch_images([url], ["127.0.0.1"], 9, results.__setitem__)
    assert [delay for delay in delays if delay] == [0.5, 1, 2, 4]
    assert results[url].detail == f"{url}: the server answered 503, 5 times"


def test_a_redirect_to_an_invalid_url_is_not_retried(job, site):
    site.faults, site.headers = [302], {"Location": site.url.replace("http", "ftp")}
    assert (fetched(site.add("/a", b"bytes"), "127.0.0.1"), len(site.log)) == ("image cannot be fetched", 1)


def test_a_silent_server_times_out_and_images_are_fetched_at_the_same_time(job, site, monkeypatch):
    both, found = threading.Barrier(2, timeout=20), {}
    site.faults = [both.wait, both.wait]
    fetching.fetch_images([site.add(f"/{n}", b"x") for n in range(2)], ["127.0.0.1"], 9, found.__setitem__)
    assert (list(found.values()), both.broken) == ([b"x", b"x"], False)

    monkeypatch.setattr(fetching, "TIMEOUT_SECONDS", 0.1)
    released = threading.Event()
    site.faults = [released.wait] * 5
    assert fetched(f"{site.url}/0", "127.0.0.1") == "image cannot be fetched"
    released.set()


def test_a_private_host_is_refused_by_address_by_name_and_after_a_redirect(job, site, monkeypatch):
    url, resolve = site.add("/a", b"bytes"), socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest, **keys: resolve("127.0.0.1", *rest, **keys))
    named = url.replace("127.0.0.1", "pictures.test")
    for each in (
        url,
        named,
        url.replace("127.0.0.1", "[::ffff:127.0.0.1]"),
        url.replace("127.0.0.1", "127.1"),
    ):
        assert fetched(each) == "image host refused"
    assert site.log == []
    assert fetched(named, "pictures.test") == b"bytes"

    site.faults, site.headers = [302], {"Location": url}
    assert (fetched(named, "pictures.test"), site.statuses[1:]) == ("image host refused", [302])


@pytest.mark.parametrize(
    "address",
    [
        "10.0.0.1",
        "192.168.1.1",
        "169.254.1.1",
        "100.64.0.1",
        "0.0.0.0",
        "::1",
        "fe80::1",
        "fd00::1",
        "224.0.0.1",
    ],
)
def test_the_guard_knows_what_is_not_public(address):
    fetching.check_public("93.184.215.14")
    with pytest.raises(Invalid, match="refused"):
        fetching.check_public(address)


def test_an_image_of_16_bits_is_scaled_and_not_clipped():
    sink = io.BytesIO()
    Image.new("I;16", (1, 1), 0x4000).save(sink, "PNG")
    assert decode_image(sink.getvalue()).convert("RGB").getpixel((0, 0)) == (64, 64, 64)


def test_generate_shows_an_image_to_the_model(job):
    options = "What?", "--model", job.model, "--max-tokens", 6
    replies = {
        job.job().report("generate", *options, *more)["text"]
        for more in ([], ["--image", job.write("a.png", picture())])
    }
    assert len(replies) == 2
