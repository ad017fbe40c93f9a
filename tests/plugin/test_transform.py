import pytest

PLUGINS = """
from headrace.plugin import Augmenter, Drop
from headrace.plugins.language.documents import Document

class DropOdd(Augmenter):
    record_type = Document

    def augment(self, record, rng):
        if int(record.text) % 2:
            raise Drop("odd")
        yield record

class DropOddEverywhere(DropOdd):
    random = False
"""


@pytest.mark.parametrize(("augmenter", "remainders"), [("DropOdd", {0, 1}), ("DropOddEverywhere", {0})])
def test_a_filter_reaches_held_out_records_only_if_it_is_not_random(fresh, augmenter, remainders):
    fresh.write("mine.py", PLUGINS)
    records = [{"text": str(n)} for n in range(40)]
    samples = fresh.job(records, kind="text", holdout=0.5, augment=[f"mine:{augmenter}"]).inspect()
    lines = {split: [s["record"] for s in samples if s["split"] == split] for split in ("train", "held_out")}
    found = {split: {(int(r.partition(":")[2]) - 1) % 2 for r in records} for split, records in lines.items()}
    assert found == {"train": {0}, "held_out": remainders}
