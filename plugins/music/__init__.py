"""The music kind: trains a decoder on MIDI notes, given an accompaniment and a description."""
