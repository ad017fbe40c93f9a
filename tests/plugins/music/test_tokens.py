import mido
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import headrace
from headrace.plugins.music import encoding
from headrace.plugins.music.decoding import DecodedNote, EventDecoder
from headrace.plugins.music.records import NOTE_DTYPE, ensure_anchor
from headrace.plugins.music.vocabulary import CHANNEL_SIZES, METRES
from tests.plugins.music.data import note, played, tune, tunes

_NOTES = st.tuples(
    st.integers(0, 500) | st.sampled_from([0, 96, 9000]),
    st.integers(1, 300),
    st.integers(0, 127),
    st.sampled_from([2, 66, 126]),
    st.sampled_from([0, 5, 128]),
)
_METRES = st.lists(st.tuples(st.integers(1, 200), st.sampled_from(METRES)), min_size=1, max_size=3)


@st.composite
def pieces(draw):
    """Draw a piece, and return its tokens, its notes, and its metres with times in ticks."""
    example, accompaniment = (
        draw(st.lists(_NOTES, min_size=1, max_size=8)),
        draw(st.lists(_NOTES, max_size=5)),
    )
    changes = draw(_METRES)
    metres = [(sum(wait for wait, _ in changes[:n]), *metre) for n, (_, metre) in enumerate(changes)]
    own, other = (
        np.array([(t / 24, d / 24, *rest, False) for t, d, *rest in each], NOTE_DTYPE)
        for each in (example, accompaniment)
    )
    own["anchor"][draw(st.integers(0, len(own) - 1))] = True
    tempos = [
        (tick / 24, 2 - n % 2)
        for n, tick in enumerate(sorted(draw(st.sets(st.integers(1, 500), max_size=3))))
    ]
    tokens = encoding.encode(
        ensure_anchor(own), other, [(tick / 24, n, d) for tick, n, d in metres], 100, tempos
    )
    last = max(time for time, *_ in example + accompaniment)
    expected = [(round(24 * time), 100 * factor) for time, factor in tempos if round(24 * time) <= last]
    assert EventDecoder(tokens.tolist()).tempo_changes == expected
    return (
        tokens,
        [DecodedNote(*each, False) for each in example]
        + [DecodedNote(*each, True) for each in accompaniment],
        metres,
    )


@given(pieces())
def test_decoding_gives_exactly_the_notes_and_bars(piece):
    tokens, notes, metres = piece
    decoder, last = EventDecoder(tokens.tolist()), max(each.time for each in notes)
    assert (sorted(decoder.notes), decoder.tempo) == (sorted(notes), 100)
    given_bars, found_bars = (
        encoding.compute_bars([(t / 24, n, d) for t, n, d in each], last) for each in (metres, decoder.metres)
    )
    np.testing.assert_equal(found_bars[:2], given_bars[:2])


@given(pieces())
def test_the_channels_at_a_position_depend_only_on_the_tokens_up_to_it(piece):
    tokens, decoder = piece[0], EventDecoder()
    channels = encoding.compute_state_channels(tokens)
    assert (channels < list(CHANNEL_SIZES.values())[1:]).all()
    for place, token in enumerate(tokens.tolist()):
        decoder.feed(token)
        assert channels[place].tolist() == decoder.state_channels()
    for end in range(1, len(tokens), 7):
        assert np.array_equal(encoding.compute_state_channels(tokens[:end]), channels[:end])


def test_the_channels_say_where_a_note_is(music):
    example = [note(0, 60), note(3, 62, descriptionAnchor=True), note(6 + 1.25, 64, velocity=100, program=9)]
    (sample,) = music.job([tune(example=example, metre="6/8")]).inspect()
    assert sample["channels"][-1] == [3, 2, 6, 9 + 1, 64 + 1, 100 // 4 + 1, 0, 2]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"example": [note(0, 128)]}, "the pitch 128"),
        ({"example": [note(0, 60, 500)]}, "the duration 500"),
        ({"example": [note(0, 60, velocity=0)]}, "the velocity 0"),
        ({"example": [note(10**6, 60)]}, "more than 20,000 bars"),
        ({"metre": "4/3"}, "the metre 4/3"),
        ({"tempo": 900}, "the tempo 900"),
    ],
)
def test_what_the_vocabulary_cannot_hold_is_refused(music, change, cause):
    (drop,) = music.job([tune(1), tune(**change)]).drops()
    assert (drop["reason"], drop["detail"].startswith("tune 0"), drop["detail"].endswith(cause)) == (
        "beyond the vocabulary",
        True,
        True,
    )


def test_the_length_filters_are_inclusive(music):
    short, middle, _ = (len(each) for each in music.job([tune(n, size=n + 1) for n in range(3)]).ids())
    assert list(map(len, music.job(min_len=middle, max_len=middle).ids())) == [middle]
    assert music.job(min_len=short + 1, max_len=middle).prepare()["records"]["dropped"] == {
        "shorter than min_len": 1,
        "longer than max_len": 1,
    }


def test_overflow_continues_with_one_token_of_overlap_or_is_cut_and_counted(music):
    (whole,) = music.job([tune(size=20)]).inspect()
    samples = music.job(seq_len=16).inspect()
    for key in ("input_ids", "channels"):
        assert [each[key] for each in samples] == [
            whole[key][n : n + 16] for n in range(0, len(whole[key]) - 1, 15)
        ]
    assert [each for sample in samples for each in played(sample)] == played(whole)
    assert music.prepare()["trained_tokens"] == len(whole["input_ids"]) - 1
    assert (
        music.job(seq_len=16, overflow="cut").prepare()["notes"]["tokens lost to that cut"]
        == len(whole["input_ids"]) - 16
    )


def test_a_hash_follows_the_content_and_not_the_id(music):
    hashes = [
        s["hash"]
        for s in music.job([tune(), tune(id="b"), tune(descs=["Other"]), tune(1)], dedup="none").inspect()
    ]
    assert (hashes[0] == hashes[1], len(set(hashes))) == (True, 3)


def test_a_batch_carries_its_samples(music):
    samples = music.job(tunes(3), seq_len=80, shuffle=False).inspect()
    (batch,) = headrace.load(music.manifest(), rows_per_step=2, epochs=1)
    for key, name in {"ids": "id", "hashes": "hash", "descriptions": "description"}.items():
        assert batch[key] == [[samples[0][name], samples[1][name]], [samples[2][name]]]
    size = len(samples[2]["input_ids"])
    assert batch["channels"][0, size : 2 * size, 1:].tolist() == samples[1]["channels"]
    assert (batch["fill"], batch["trained_tokens"]) == (3 * size / 160, (batch["labels"] != -100).sum())


def test_inspect_reads_well_and_writes_a_midi_file_and_a_piano_roll(music):
    result = music.job([tune(size=2, accomps=[[note(0, 36, 2)]])]).cli(
        "inspect", "--write", music.folder / "out"
    )
    assert "Tune 0.\n" in result.out
    assert (
        "<accompaniment> @0 program:0 v66 C2 +48 <example>⟦ <anchor> @0 D3 +24 @24 Eb3 +24 <end>⟧"
        in result.out
    )
    file, roll = sorted((music.folder / "out").iterdir())
    tracks = {
        t.name: [m.note for m in t if m.type == "note_on" and m.velocity] for t in mido.MidiFile(file).tracks
    }
    assert (tracks["example"], tracks["accompaniment"]) == ([50, 51], [36])
    assert {(26, 152, 80), (154, 165, 177)} <= {colour for _, colour in Image.open(roll).getcolors()}
