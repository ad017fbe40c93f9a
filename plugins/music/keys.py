"""The names of keys, in signatures and in descriptions."""

import re

_TONICS = {False: "C Db D Eb E F F# G Ab A Bb B", True: "C C# D Eb E F F# G G# A Bb B"}
_STEPS = {"C": 0, "D": 2, "E": 4, "F": 5, "G": 7, "A": 9, "B": 11}
_MODES = "major|minor|maj|min|ionian|dorian|phrygian|lydian|mixolydian|aeolian|locrian"
_NAMED = re.compile(
    r"(?P<lead>\b(?i:in |key of |key ?[:=]? ?))?\b(?P<letter>[A-Ga-g])"
    r"(?P<sign>[#b\u266f\u266d]|[- ](?:sharp|flat))?"
    rf"(?P<mode>[ :-]?(?i:{_MODES})\b|m\b)?(?![\w'])"
)


def signature_name(sharps: int, minor: bool) -> str:
    return f"{_TONICS[minor].split()[(7 * sharps + 9 * minor) % 12]} {'minor' if minor else 'major'}"


def transposed(text: str, semitones: int) -> str:
    """Moves each key that the text names, as in `G major`, `Gb:maj`, `in Em` or `key of B flat`."""

    def moved(found: re.Match[str]) -> str:
        lead, letter, sign, mode = (found[name] or "" for name in ("lead", "letter", "sign", "mode"))
        opens = not text[: found.start("letter")].rstrip().rpartition("\n")[2].rpartition(".")[2].strip()
        article = (
            not sign
            and re.match(r" [A-Za-z]", text[found.end() :])
            and (letter == "a" or (letter == "A" and opens))
        )
        if article or not (lead or len(mode) > 1 or (sign and mode)) or (letter.islower() and len(mode) < 2):
            return found[0]
        shift = 0 if not sign else 1 if sign in "#\u266f" or sign.endswith("sharp") else -1
        minor = mode == "m" or "min" in mode.lower()
        return lead + _TONICS[minor].split()[(_STEPS[letter.upper()] + shift + semitones) % 12] + mode

    return _NAMED.sub(moved, text) if semitones % 12 else text
