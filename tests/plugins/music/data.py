"""Small tunes, as raw examples and as MIDI files that `mido` writes."""

import io

import mido


def note(time, pitch, duration=1, **keys):
    return {"time": time, "duration": duration, "pitch": pitch, **keys}


def tune(number=0, size=8, **keys):
    example = [note(n, 50 + number % 30 + n % 5, 1 + number // 30) for n in range(size)]
    return {"id": f"tune {number}", "descs": [f"Tune {number}."], "example": example, **keys}


def tunes(count, **keys):
    return [tune(number, **keys) for number in range(count)]


def on(pitch, wait=0, **keys):
    return mido.Message("note_on", note=pitch, time=wait, **keys)


def off(pitch, wait=0, **keys):
    return mido.Message("note_off", note=pitch, time=wait, **keys)


def track(name, pitch, program=0):
    return [
        mido.MetaMessage("track_name", name=name),
        mido.Message("program_change", program=program),
        on(pitch),
        off(pitch, 24),
    ]


def midi(*tracks):
    """Return a MIDI file with 24 ticks to a quarter note, as the vocabulary has."""
    sink = io.BytesIO()
    mido.MidiFile(ticks_per_beat=24, tracks=list(map(mido.MidiTrack, tracks))).save(file=sink)
    return sink.getvalue()


def played(sample, *keys, accompanies=False):
    keys = keys or ("time", "duration", "pitch")
    return [
        tuple(each[key] for key in keys) for each in sample["notes"] if each["accompanies"] == accompanies
    ]
