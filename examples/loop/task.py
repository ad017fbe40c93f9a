"""A task that a small model fails and can learn: to begin its reply with the last word of a list."""

import random
import re
from typing import Any

from headrace.plugin import Scorer

_WORDS = """apple bird boat book bread cat chair city cloud coat desk dog door fire fish flower garden glass
gold hand hat horse house key king lamp leaf milk moon night paper pen rain river road rock salt sea ship snow
song star stone sun table tea tree water wind window"""


def problem(chance: random.Random) -> dict[str, Any]:
    words = chance.sample(_WORDS.split(), 3)
    system = {"role": "system", "content": "Answer with one word."}
    question = {"role": "user", "content": f"Repeat the last word: {' '.join(words)}"}
    return {"messages": [system, question], "answer": words[-1]}


class FirstWord(Scorer):
    """1 if the reply's first word is the answer, in any case."""

    def score(self, record: dict[str, Any], reply: str) -> float:
        return float(re.findall(r"[a-z]+", reply.lower())[:1] == [record["answer"]])
