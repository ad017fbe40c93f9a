"""`${env:NAME}` and `${secret:NAME}`. tests/orchestration has those of a flow run."""

import os
from datetime import timedelta
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.job.file import load_job
from headrace.job.interpolation import interpolate
from headrace.settings.job import JobKeys
from headrace.strings import references
from headrace.strings.urls import has_secret, holds_secret
from tests.support import jsonl, sums

TEXT = st.text(st.characters(exclude_characters="\0$", exclude_categories=["Cs"]))


@given(TEXT, st.text("ab${}:env&<'/é\n", min_size=1).map("Qz0sec{}".format), TEXT)
def test_a_value_is_put_in_once_and_concealed_again(before, value, after):
    written = f"{before}${{env:SOME}}{after}"
    with patch.dict(os.environ, SOME=value), patch.dict(references._references):
        assert interpolate({"a": [written]}, []) == {"a": [before + value + after]}
        assert interpolate(f"{before}$${{env:SOME}}", []) == before + "${env:SOME}"
        assert "Qz0sec" not in references.conceal(f"{before}{value}{after} {value!r}")


def test_no_value_reaches_the_store_or_the_terminal(fresh, site, monkeypatch):
    fresh.write("Qz0folder/more.jsonl", [*sums(9, 50), {"messages": "broken"}])
    (fresh.folder / "Qz0model").symlink_to(fresh.model)
    values = {"URL": site.add("/Qz0path/a.jsonl", jsonl(sums(20))) + "?sig=Qz0signature"}
    values |= {"FOLDER": "Qz0folder", "MODEL": str(fresh.folder / "Qz0model"), "STEPS": "2"}
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    sources = ["${env:URL}", "${env:FOLDER}/*.jsonl"]
    fresh.job(sources=sources, model="${env:MODEL}", holdout=0.2, seq_len=96, train={"steps": "${env:STEPS}"})
    result = fresh.cli("run")
    assert (result.code, site.targets[0], "after 2 steps" in result.out) == (
        0,
        "/Qz0path/a.jsonl?sig=Qz0signature",
        True,
    )
    assert "${env:FOLDER}/more.jsonl:10" in result.err
    shown = result.out + result.err + fresh.cli("status").out + fresh.cli("trace", "--step", 1).out
    site.files.clear()
    shown += fresh.refusal("run")
    files = [path for path in fresh.store.rglob("*") if path.is_file()]
    stored = [
        path for path in files if path.relative_to(fresh.store).parts[0] not in ("downloads", "objects")
    ]
    assert ("Qz0" in shown, [path for path in stored if b"Qz0" in path.read_bytes()]) == (False, [])


def test_a_plugins_error_and_log_do_not_repeat_a_value(fresh, monkeypatch):
    monkeypatch.setenv("KEY", "Qz0password")
    fresh.write(
        "mine.py",
        "import logging\nfrom headrace.plugin import Filter, Settings\n"
        "class Leak(Filter):\n"
        "    class Settings(Settings):\n"
        "        key: str = ''\n"
        "    def filter(self, record):\n"
        "        logging.getLogger('other').warning('using %s', self.settings.key)\n"
        "        raise RuntimeError('failed') from OSError(f'no access with {self.settings.key}')\n",
    )
    result = fresh.job(sums(2), filters=[{"use": "mine:Leak", "key": "${env:KEY}"}]).cli("prepare")
    assert ("using ${env:KEY}" in result.err, "no access with ${env:KEY}" in result.err) == (True, True)
    assert "Qz0" not in result.err


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"sources": ["${env:UNSET}/a"]},
            "sources[0]: ${env:UNSET}: the environment variable UNSET is not set",
        ),
        ({"seed": "${env:UNSET}"}, "seed: ${env:UNSET}: the environment variable UNSET is not set"),
        ({"system": "${env:A B}"}, "system: write a reference as"),
        ({"name": "${env:SET}"}, "name: this is stored and shown"),
        ({"chat_template_kwargs": {"messages": "${env:SET}"}}, "the manifest would store the value"),
    ],
)
def test_a_faulty_reference_is_named(fresh, monkeypatch, keys, message):
    monkeypatch.setenv("SET", "Qz0value")
    assert message in fresh.job(sums(2), **keys).refusal()


def test_a_reference_in_flow_style_gets_a_hint(fresh):
    fresh.write("job.yaml", "sources: [${env:DATA}]\n")
    assert "put a value with ${...} in quotes" in fresh.refusal()


def test_a_job_loads_without_its_values_and_a_reference_is_no_secret(fresh):
    url = "https://me:${env:UNSET}@host/a.jsonl?token=${secret:t}&page=2"
    assert len(load_job(fresh.job(sources=[url.partition("?")[0]]).file).unresolved) == 1
    assert [has_secret(each) for each in (url, url + "&sig=abc", "https://${env:A}:pw@host")] == [
        False,
        True,
        True,
    ]
    assert [holds_secret([{"api_key": key}]) for key in ("${env:A}", "env://A", "abc")] == [
        False,
        False,
        True,
    ]


@given(st.integers(0, 99), st.integers(1, 99), st.sampled_from(["{}h{}m", "{}H {}M", "{} h {} m"]))
def test_a_time_limit_is_read_in_its_units(hours, minutes, form):
    keys = JobKeys(kind="chat", model="m", sources=["a"], time_limit=form.format(hours, minutes))
    assert keys.time_limit == timedelta(hours=hours, minutes=minutes)


@pytest.mark.parametrize("limit", ["soon", "6 hours", "-1", 0, "1.2.3h", True, "9" * 400])
def test_any_other_time_limit_is_refused(fresh, limit):
    assert "time_limit: expected a time" in fresh.job(sums(1), time_limit=limit).refusal()
