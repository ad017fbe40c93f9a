"""Feedback for the tests."""

from tests.support import chat


def pair(prompt, chosen, rejected, **keys):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected, **keys}


def pairs(count, start=0):
    """Distinct pairs of varied length, in which the polite reply is the chosen one."""
    return [
        pair(
            f"{n}+{n}?" + " Please." * (n % 3),
            f"Please: {2 * n}" + "!" * (n % 4),
            f"zz {2 * n}" + "z" * (n % 9),
        )
        for n in range(start, start + count)
    ]


def thumbs(count):
    return [
        chat(each["prompt"], each["chosen" if n % 3 else "rejected"], label=bool(n % 3))
        for n, each in enumerate(pairs(count))
    ]
