import contextlib
from collections import Counter, defaultdict

import mido
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.manifest import read_manifest
from headrace.plugin import Drop, Invalid, Notes
from headrace.plugins.music import midi_events
from headrace.plugins.music.decoding import EventDecoder
from headrace.plugins.music.kind import Music
from headrace.plugins.music.midi_records import MidiFile, parse_midi_file
from headrace.plugins.music.settings import MusicOptions
from headrace.shards import Shard
from tests.plugins.music.data import midi, note, off, on, played, track, tune
from tests.support import real


def one(music, *tracks, **source):
    music.write("d/a.mid", midi(*tracks))
    (sample,) = music.job(sources=[{"path": "d", **source}]).inspect()
    return sample


@pytest.mark.parametrize("empty", [[on(60), off(60)], [off(60), on(60)]])
def test_a_note_of_zero_length_stretches_no_other(music, empty):
    sample = one(music, [*empty, on(60, 24), off(60, 12), on(60, 12), off(60, 12)])
    assert played(sample) == [(24, 12, 60), (48, 12, 60)]
    assert music.prepare()["notes"]["notes of zero length, left out"] == 1


def test_an_end_before_every_start_costs_no_note(music):
    assert played(one(music, [off(60), on(60), off(60, 12), off(60, 12), on(60), off(60, 6)])) == [
        (0, 12, 60),
        (24, 6, 60),
    ]


def test_overlapping_notes_end_in_the_order_they_start_and_an_endless_one_is_counted(music):
    assert played(one(music, [on(60), on(60, 12), on(70), off(60, 12), off(60, 24)])) == [
        (0, 24, 60),
        (12, 36, 60),
    ]
    assert music.prepare()["notes"]["notes that never end, left out"] == 1


def test_a_metre_at_tick_zero_is_kept_and_none_means_four_four(music):
    notes = [on(60, 84), off(60, 12)]
    seven = mido.MetaMessage("time_signature", numerator=7, denominator=8)
    assert "<bar> 7/8\n<bar> <anchor> @0" in one(music, [seven, *notes])["trained"][0]
    assert "<bar> 4/4 <anchor> @84" in one(music, notes)["trained"][0]


def test_files_without_notes_or_that_are_not_midi_are_counted_and_the_others_go_on(music):
    good = midi(track("a", 60))
    for name, content in {
        "a.mid": b"hello",
        "b.MID": midi([]),
        "c.mid": good[:-6],
        "d.midi": good,
        "e.txt": b"",
    }.items():
        music.write(f"d/{name}", content)
    drops = [(drop["record"], drop["reason"]) for drop in music.job(sources=["d"]).drops()]
    assert drops == [("d/a.mid", "not MIDI"), ("d/b.MID", "no notes"), ("d/c.mid", "not MIDI")]
    assert [sample["record"] for sample in music.inspect()] == ["d/d.midi"]


@pytest.mark.parametrize(
    ("chosen", "pitches"),
    [({}, [60]), ({"example_tracks": "bass"}, [40]), ({"example_tracks": [2, {"program": 33}]}, [40, 70])],
)
def test_tracks_are_chosen_by_name_index_or_program_and_the_others_accompany(music, chosen, pitches):
    sample = one(music, [], track("Lead", 60), track("Bass", 40, 33), track("Flute", 70, 73), **chosen)
    assert [pitch for (pitch,) in played(sample, "pitch")] == pitches
    assert len(played(sample, accompanies=True)) == 3 - len(pitches)


def test_a_file_describes_itself(music):
    meta = [
        mido.MetaMessage("key_signature", key="F#m"),
        mido.MetaMessage("set_tempo", tempo=mido.bpm2tempo(90)),
    ]
    assert (
        one(music, meta, track("x", 60, 24))["description"]
        == "a. Played on guitar. In F# minor. In 4/4 time. At 90 bpm."
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [("i.csv", "id;title\r\n7;Mill\r\n"), ("i.jsonl", '{"id": "007.mid", "title": "Mill"}')],
)
def test_a_sidecar_fills_the_format(music, name, content):
    music.write(f"d/{name}", content)
    music.write("d/x/007.mid", midi(track("a", 60)))
    music.write("d/x/8.mid", midi(track("a", 61)))
    source = {"path": "d", "sidecar": name, "description": "{title}, in {metre}"}
    assert [s["description"][:12] for s in music.job(sources=[source]).inspect()] == [
        "Mill, in 4/4",
        "8. Played on",
    ]
    assert "Did you mean 'title'?" in music.job(sources=[source | {"description": "{titel}"}]).refusal()
    assert "`sidecar_key`" in music.job(sources=[source | {"sidecar_key": "title"}]).refusal()


def test_pop909s_index_describes_its_songs(music):
    source = {
        "path": real("midi/pop909"),
        "include": "**/00[12].mid",
        "sidecar": real("midi/pop909/index.csv"),
    }
    music.job(sources=[source | {"description": "{name} by {artist}", "example_tracks": "MELODY"}])
    assert music.inspect()[0]["description"] == "123我爱你 by 新乐尘符"


def test_copies_of_a_piece_in_other_keys_share_its_split(music):
    for number in range(20):
        for shift in range(2):
            music.write(
                f"d/{number:02}-{shift}.mid",
                midi(
                    [
                        on(40 + shift),
                        off(40 + shift, 24),
                        on(50 + shift + number),
                        off(50 + shift + number, 9),
                    ]
                ),
            )
    sides = [sample["split"] for sample in music.job(sources=["d"], holdout=0.5).inspect()]
    assert (sides[0::2], len(set(sides))) == (sides[1::2], 2)


def test_a_raw_example_has_its_anchor_accompaniments_and_joined_descriptions(music):
    example = [
        note(0, 60),
        note(4, 62, 0.5, descriptionAnchor=True),
        {"start": 8, "end": 9, "pitch": 36, "is_drum": True},
    ]
    (sample,) = music.job(
        [tune(example=example, descs=["Slow.", "Sad."], accomps=[[note(0, 40)], [note(4, 41)]])]
    ).inspect()
    assert played(sample, "time", "duration", "instrument") == [(0, 24, 0), (96, 12, 0), (192, 24, 128)]
    assert (played(sample, "pitch", accompanies=True), sample["description"]) == (
        [(40,), (41,)],
        "Slow. Sad.",
    )
    assert "<anchor> @0 D4" in " ".join(sample["trained"])
    assert "E2" not in " ".join(sample["trained"])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"example": [{"pitch": 60}]}, "malformed example"),
        ({"example": [note(0, "C4")]}, "malformed example"),
        ({"example": [note(0, 60, descriptionAnchor=True)] * 2}, "bad anchor"),
        ({"accomps": [[note(0, 60, descriptionAnchor=True)]]}, "bad anchor"),
        ({"accomp_tagss": [["a"]]}, "malformed example"),
    ],
)
def test_an_invalid_example_says_why(change, reason):
    with pytest.raises(Invalid) as caught:
        Music.parse(tune(**change), MusicOptions(), Notes())
    assert caught.value.reason == reason


def test_without_symusic_the_kind_says_what_to_install(music, monkeypatch):
    monkeypatch.setattr("headrace.plugins.music.midi.find_spec", lambda _: None)
    assert "pip install '.[music]'" in music.job([tune()]).refusal()


_VALUES = st.sampled_from(
    [None, -1, 0, 3, 200, 1e300, 1e-300, 10**30, float("nan"), "", "7/0", "0/4", [], True]
)
_NOTE_KEYS = st.sampled_from(
    ["time", "start", "duration", "end", "pitch", "velocity", "instrument", "descriptionAnchor"]
)
_KEYS = st.sampled_from(["id", "descs", "accomps", "ticks_per_beat", "metre", "tempo", "example"])


def encodes(record):
    (sample,) = Music({}, MusicOptions(), None).convert(record, Notes())
    return len(EventDecoder(memoryview(sample.tokens).cast("H")).notes) > 0


@settings(max_examples=300)
@given(st.dictionaries(_NOTE_KEYS, _VALUES, max_size=2), st.dictionaries(_KEYS, _VALUES, max_size=1))
def test_any_json_gives_tokens_or_a_reason(inner, outer):
    with contextlib.suppress(Drop):
        assert encodes(Music.parse(tune(example=[note(0, 60) | inner]) | outer, MusicOptions(), Notes()))


@settings(max_examples=500)
@given(st.lists(st.tuples(st.integers(4, 90), st.integers(0, 255)), max_size=3))
def test_any_damage_to_a_file_gives_tokens_or_a_reason(changes):
    meta = [
        mido.MetaMessage("time_signature"),
        mido.MetaMessage("key_signature"),
        mido.MetaMessage("set_tempo"),
    ]
    data = bytearray(midi(meta, [*track("a", 60), on(61, 200), on(62), off(61, 5), off(62)]))
    for place, byte in changes:
        data[place % len(data)] = byte
    with contextlib.suppress(Drop):
        assert encodes(parse_midi_file(MidiFile("a", bytes(data), [0], [], None), Notes()))


_EVENTS = st.sampled_from(
    [
        mido.Message("program_change"),
        mido.Message("control_change", value=9),
        mido.Message("pitchwheel"),
        mido.Message("sysex", data=[1] * 130),
        mido.MetaMessage("text", text="\x90ab"),
        *(kind(pitch, channel=channel) for kind in (on, off) for pitch in (1, 2) for channel in (0, 3)),
        on(1, velocity=0),
    ]
)


@given(st.lists(st.tuples(_EVENTS, st.sampled_from([0, 1, 200, 20_000, 3_000_000])), max_size=12))
def test_the_scan_finds_the_note_events_that_mido_does(events):
    expected, time = [], 0
    for message, wait in events:
        time += wait
        if message.type in ("note_on", "note_off"):
            expected.append(
                (
                    time,
                    message.channel << 7 | message.note,
                    1 if message.type == "note_on" and message.velocity else -1,
                )
            )
    data = midi([message.copy(time=wait) for message, wait in events])
    runs = midi_events.scan_tracks(data)[0].note_runs
    assert [
        each for run in runs for each in zip(*(column.tolist() for column in run[:3]), strict=True)
    ] == expected


def quantised_by_mido(path):
    """(time, duration, pitch, velocity, is a drum) of each note, in exact arithmetic."""
    file, notes = mido.MidiFile(path), Counter()

    def ticks(amount):
        return (48 * amount + file.ticks_per_beat) // (2 * file.ticks_per_beat)

    for messages in file.tracks:
        time, sounding = 0, defaultdict(list)
        for message in messages:
            time += message.time
            if message.type == "note_on" and message.velocity:
                sounding[message.channel, message.note].append((time, message.velocity))
            elif message.type in ("note_on", "note_off") and sounding[message.channel, message.note]:
                start, velocity = sounding[message.channel, message.note].pop(0)
                if time > start:
                    notes[
                        ticks(start),
                        max(ticks(time - start), 1),
                        message.note,
                        velocity // 4 * 4 + 2,
                        message.channel == 9,
                    ] += 1
    return notes


def test_the_real_files_are_kept_and_decode_to_exactly_their_quantised_notes(music):
    report = music.job(sources=[real("midi")], seq_len=256).prepare()
    assert report["records"]["read"] == 643
    assert report["records"]["kept"] >= 630
    store, manifest = read_manifest(report["manifest"])
    pieces = defaultdict(list)
    for entry in manifest.sources[0].shards:
        shard = Shard(store, entry.shard)
        for row, record in enumerate(shard.column("record").tolist()):
            pieces[entry.origins[record].file] += shard.tokens("input_ids", row)[1:].tolist()
    assert len(pieces) >= report["records"]["kept"]
    for path, tokens in pieces.items():
        decoded = Counter((*each[:4], each.instrument == 128) for each in EventDecoder(tokens).notes)
        assert decoded == quantised_by_mido(path), path


def program(number, wait=0, channel=0):
    return mido.Message("program_change", program=number, time=wait, channel=channel)


def tempo(bpm, wait=0):
    return mido.MetaMessage("set_tempo", tempo=mido.bpm2tempo(bpm), time=wait)


def test_an_instrument_follows_its_channel_and_a_change_does_not_split_the_track(music):
    melody = [on(60), off(60, 24), on(62), off(62, 24), program(5), on(64), off(64, 24)]
    sample = one(music, [program(40), program(73, 24), program(9, channel=1)], melody)
    assert played(sample, "pitch", "instrument") == [(60, 40), (62, 73), (64, 5)]


def test_each_port_has_its_own_channels(music):
    other_port = [mido.MetaMessage("midi_port", port=1), program(9, 12)]
    assert played(one(music, [program(40), on(60, 24), off(60, 24)], other_port), "instrument") == [(40,)]


def test_later_tempos_are_kept_scaled_and_cropped(music):
    notes = [message for pitch in (60, 62, 64) for message in (on(pitch), off(pitch, 96))]
    sample = one(music, [tempo(120), tempo(121, 24), tempo(60, 72), tempo(5, 96)], notes)
    assert EventDecoder(sample["input_ids"]).tempo_changes == [(96, 60), (192, 20)]
    music.cli("inspect", "--write", music.folder / "out")
    (written,) = (music.folder / "out").glob("*.mid")
    assert [round(mido.tempo2bpm(m.tempo)) for m in mido.MidiFile(written) if m.type == "set_tempo"] == [
        120,
        60,
        20,
    ]

    def decoded(**augmenter):
        return EventDecoder(music.job(sources=["d"], augment=[augmenter]).ids()[0])

    assert decoded(use="stretch_time", factors=[0.5]).tempo_changes[0] == (96, 120)
    assert decoded(use="stretch_time", factors=[2], by="notes").tempo_changes[0] == (192, 60)
    assert decoded(use="crop_bars", bars=2).tempo_changes == [(96, 60)]


def test_a_file_timed_in_frames_is_refused_for_that_reason(music):
    data = midi(track("a", 60))
    music.write("d/a.mid", data[:12] + bytes([256 - 25, 40]) + data[14:])
    assert "timed in frames" in music.job(sources=["d"]).refusal()


def test_the_separate_pieces_of_a_format_2_file_are_not_played_together(music):
    def write(*tracks):
        data = midi(*tracks)
        music.write("d/a.mid", data[:9] + bytes([2]) + data[10:])
        return music.job(sources=["d"])

    assert "format 2" in write(track("a", 60), track("b", 48)).refusal()
    assert write(track("a", 60)).prepare()["records"]["kept"] == 1


def test_a_sidecar_reads_lists_and_reports_the_columns_that_it_does_not_use(music):
    music.write("s.csv", "file,tags,year\na,\"['calm', 'slow']\",1900\n")
    assert one(music, track("a", 60), sidecar="s.csv", description="{tags}")["description"] == "calm, slow"
    assert music.prepare()["unread_keys"] == {"sidecar.year": 1}
