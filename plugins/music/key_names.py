"""Names the key of a MIDI key signature, and transposes the keys that a description mentions."""

import re

# The usual spelling of each tonic, by pitch class.
_MAJOR_TONICS = ("C", "Db", "D", "Eb", "E", "F", "F#", "G", "Ab", "A", "Bb", "B")
_MINOR_TONICS = ("C", "C#", "D", "Eb", "E", "F", "F#", "G", "G#", "A", "Bb", "B")
_PITCH_CLASSES = {"C": 0, "D": 2, "E": 4, "F": 5, "G": 7, "A": 9, "B": 11}
_MODES = "major|minor|maj|min|ionian|dorian|phrygian|lydian|mixolydian|aeolian|locrian"
# Also matches any lone letter from A to G, so `_is_key_name` checks each match.
_KEY_PATTERN = re.compile(
    r"(?P<prefix>\b(?i:in |key of |key ?[:=]? ?))?\b(?P<letter>[A-Ga-g])"
    r"(?P<accidental>[#b\u266f\u266d]|[- ](?:sharp|flat))?"
    rf"(?P<mode>[ :-]?(?i:{_MODES})\b|m\b)?(?![\w'])"
)


def key_signature_name(sharps: int, mode: int) -> str | None:
    """Return a name such as `G major` for a key signature, or None if MIDI has no such key.

    A negative `sharps` counts flats. `mode` is 0 for major and 1 for minor.
    """
    if abs(sharps) > 7 or mode not in (0, 1):
        return None
    is_minor = bool(mode)
    # Each sharp raises the tonic by a fifth, and the relative minor is 9 semitones above its major.
    tonic = _spell_tonic(7 * sharps + 9 * is_minor, is_minor)
    return f"{tonic} {'minor' if is_minor else 'major'}"


def transpose_key_names(text: str, semitones: int) -> str:
    """Transpose each key that `text` names, as in `G major`, `Gb:maj`, `in Em` or `key of B flat`."""

    def transpose_match(match: re.Match[str]) -> str:
        if not _is_key_name(match):
            return match[0]
        prefix, letter, accidental, mode = match.groups("")
        pitch_class = _PITCH_CLASSES[letter.upper()]
        if accidental:
            pitch_class += 1 if accidental in "#\u266f" or accidental.endswith("sharp") else -1
        is_minor = mode == "m" or "min" in mode.lower()
        return prefix + _spell_tonic(pitch_class + semitones, is_minor) + mode

    return _KEY_PATTERN.sub(transpose_match, text) if semitones % 12 else text


def _is_key_name(match: re.Match[str]) -> bool:
    """Tell a key from ordinary text, such as `Plan B`, `Am I` or `A major hit`."""
    prefix, letter, accidental, mode = match.groups("")
    before, after = match.string[: match.start("letter")], match.string[match.end() :]
    is_sentence_start = not before.rstrip().rpartition("\n")[2].rpartition(".")[2].strip()
    may_be_article = not accidental and (letter == "a" or (letter == "A" and is_sentence_start))
    if may_be_article and re.match(r" [A-Za-z]", after):
        return False
    has_mode_word = len(mode) > 1  # and not only the `m` of `Em`
    if letter.islower():
        return has_mode_word
    return bool(prefix or has_mode_word or (accidental and mode))


def _spell_tonic(pitch_class: int, is_minor: bool) -> str:
    return (_MINOR_TONICS if is_minor else _MAJOR_TONICS)[pitch_class % 12]
