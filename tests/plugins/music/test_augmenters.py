from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.plugins.music.key_names import transpose_key_names
from tests.plugins.music.data import note, played, tune, tunes
from tests.support import real

BAND = {
    "accomps": [[note(0, 30)], [note(0, 31)], [note(0, 32)]],
    "accomp_tagss": [["Bass"], ["pad"], ["pad", "loud"]],
}


def variants(music, record, use, count=1, **keys):
    return music.job([record], augment=[{"use": use, "variants": count, **keys}]).inspect()


def test_trivial_is_what_happens_anyway(music):
    record = tune(descs=["a", "b"], **BAND)
    assert variants(music, record, "trivial") == music.job([record]).inspect()


def test_transpose_spares_drums_and_keeps_the_key_true(music):
    record = tune(example=[note(0, 60), note(1, 36, is_drum=True)], descs=["A jig in G major."], **BAND)
    (sample,) = variants(music, record, "transpose", semitones=[3])
    assert (played(sample, "pitch"), played(sample, "pitch", accompanies=True)[0]) == ([(63,), (36,)], (33,))
    assert sample["description"] == "A jig in Bb major."


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Gb:maj, then F# minor", "Ab:maj, then G# minor"),
        ("in Em, key of B flat.", "in F#m, key of C."),
        ("Reel in D", "Reel in E"),
        ("A reel in A with a drone, then A major again", "A reel in B with a drone, then B major again"),
        ("F#m waltz, E phrygian riff, Key=G", "G#m waltz, F# phrygian riff, Key=A"),
        ("In A major and fast, or a minor", "In B major and fast, or B minor"),
        ("A major hit in a bar. Am I in Bed? Plan B", "A major hit in a bar. Am I in Bed? Plan B"),
    ],
)
def test_only_keys_are_moved_in_a_description(text, expected):
    assert transpose_key_names(text, 2) == expected


@given(st.integers(-30, 30), st.sampled_from(["C major", "in F#", "Eb:min", "G# minor"]))
def test_moving_a_key_there_and_back_changes_nothing(shift, key):
    assert transpose_key_names(transpose_key_names(f"Tune, {key}.", shift), -shift) == f"Tune, {key}."


def test_a_refusal_is_counted_under_its_id_and_any_other_fault_fails_with_its_traceback(music):
    (drop,) = music.job(
        [tune(1), tune(example=[note(0, 127)])], augment=[{"use": "transpose", "semitones": [1]}]
    ).drops()
    assert (drop["reason"], drop["detail"]) == ("transposed out of range", "tune 0, by +1 semitones")
    music.write(
        "bad.py",
        "from headrace.plugins.music.augmenters import Trivial\n"
        "class Bad(Trivial):\n    def augment(self, record, rng): 1 / 0",
    )
    with pytest.raises(ZeroDivisionError) as caught:
        music.job(augment=["bad:Bad"]).cli("prepare", "--workers", 2)
    assert "bad.py" in str(caught.value.__cause__)


def test_stretch_time_changes_the_tempo_or_the_notes(music):
    record = tune(size=2, descs=["At 120 bpm."])
    (slower,) = variants(music, record, "stretch_time", factors=[1.5])
    assert (slower["description"], slower["trained"][0][:5]) == ("At 80 bpm.", "80bpm")
    assert played(variants(music, record, "stretch_time", factors=[1.5], by="notes")[0]) == [
        (0, 36, 50),
        (36, 36, 51),
    ]


def test_vary_velocity_stays_in_its_bounds(music):
    even, uneven = (
        [
            {v for (v,) in played(each, "velocity")}
            for each in variants(music, tune(), "vary_velocity", 9, **keys)
        ]
        for keys in ({"shift": 8}, {"shift": 0, "jitter": 126})
    )
    assert {len(each) for each in even} == {1}
    assert set.union(*even) <= set(range(58, 75))
    assert len(set.union(*even)) > 2 < min(map(len, uneven))


def test_accompaniments_are_chosen_by_tag_and_by_chance(music):
    def chosen(times=1, **keys):
        found = variants(music, tune(**BAND), "choose_accompaniments", times, **keys)
        return {tuple(pitch for (pitch,) in played(each, "pitch", accompanies=True)) for each in found}

    assert chosen(tags=["bass", "pad"], without=["loud"]) == {(30, 31)}
    assert chosen(20, tags=["pad"], drop=0.5) == {(), (31,), (32,), (31, 32)}
    music.job(augment=[{"use": "choose_accompaniments", "count": 2, "variants": 20}])
    assert {len(played(each, accompanies=True)) for each in music.inspect()} == {2}
    assert (
        "no accompaniment with these tags"
        in music.job(augment=[{"use": "choose_accompaniments", "tags": ["x"], "required": True}]).refusal()
    )


def test_descriptions_are_chosen_or_dropped(music):
    def chosen(**keys):
        return {
            s["description"]
            for s in variants(music, tune(descs=["a", "b"]), "choose_descriptions", 20, **keys)
        }

    assert (chosen(), chosen(drop=0.5)) == ({"a", "b"}, {"", "a", "b", "a b"})


def test_crop_bars_takes_each_window_that_holds_the_anchor(music):
    example = [note(3 * n + 1, 60 + n, descriptionAnchor=n == 4) for n in range(6)]
    windows = {
        tuple(played(each))
        for each in variants(music, tune(example=example, metre="3/4"), "crop_bars", 20, bars=3)
    }
    assert windows == {tuple((72 * n + 24, 24, first + n) for n in range(3)) for first in (62, 63)}


def test_variants_follow_their_piece_and_held_out_pieces_get_none(music):
    augment = [{"use": "transpose", "variants": 3}, {"use": "choose_accompaniments", "tags": ["bass"]}]
    records = [each | {"piece": number // 2} for number, each in enumerate(tunes(20, **BAND))]
    samples = music.job(records, augment=augment, holdout=0.4).inspect()
    pieces = {
        side: [int(s["id"][5:]) // 2 for s in samples if s["split"] == side] for side in ("train", "held_out")
    }
    assert set(pieces["train"]).isdisjoint(pieces["held_out"])
    assert [len(each) / len(set(each)) for each in pieces.values()] == [6, 2]
    assert {len(played(each, accompanies=True)) for each in samples} == {1}


def test_shards_are_the_same_with_one_worker_and_two(music):
    names = ["stretch_time", "choose_descriptions", "crop_bars", {"use": "vary_velocity", "jitter": 5}]
    music.job(
        sources=[real("midi/nottingham")], augment=[{"use": "transpose", "variants": 2}, *names], holdout=0.1
    )
    reports = []
    for workers in (1, 2):
        music.store = music.folder / f"store{workers}"
        reports.append(music.prepare("--workers", workers))
    assert reports[0]["parts"]["built"] > 2
    assert (
        Path(reports[0]["manifest"]).read_bytes() == Path(reports[1]["manifest"]).read_bytes()
    )  # it names shards by content
