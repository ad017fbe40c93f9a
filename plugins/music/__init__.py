"""The music kind, which trains a decoder to write MIDI notes, given an accompaniment and a description.

A record passes through these modules, which `kind` ties together:

1. `midi_records` or `json_records` parses it into a `records.Example`, which `augmenters` may vary.
2. `encoding` turns its notes into the event tokens of `vocabulary`, and `tokenization` cuts those into rows.
3. `collate` builds batches, on which `learner` trains the decoder in `model`.
4. `decoding` turns tokens back into notes, for `generation` and `viewer`.
"""
