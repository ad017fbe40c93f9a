"""A kind and an objective with no tokens at all, written against the stable interface alone."""

import pyarrow as pa
import torch
from safetensors.torch import load_file, save_file

from headrace.plugin import Invalid, Kind, Objective, Tokenized, View
from headrace.training.learner import Learner, Term


class Points(Kind):
    record_type = sample_type = tuple[float, float]
    objective = "points:Line"
    batch_keys = frozenset({"points"})

    @classmethod
    def resolve(cls, job, settings, store):
        return {"capacity": job.seq_len}

    @property
    def capacity(self):
        return self.recipe["capacity"]

    @classmethod
    def parse(cls, raw, options, notes):
        if not {"x", "y"} <= set(raw):
            raise Invalid("not a point")
        return float(raw["x"]), float(raw["y"])

    def convert(self, record, notes):
        return [record]

    def tokenize(self, samples, notes, *, exact):
        ones = [1] * len(samples)
        return Tokenized(pa.table({"point": samples, "length": ones, "targets": ones}), range(len(samples)))

    def collator(self, manifest):
        def collate(mine, step):
            samples = [each for row in mine for each in row.samples]
            return {
                "points": torch.tensor([shard.value("point", n) for shard, n in samples]).reshape(-1, 2),
                "ids": [shard.value("record_id", n).hex() for shard, n in samples],
                "denominator": sum(row.targets for row in step),
            }

        return collate

    def show(self, source, row):
        ((shard, index),) = row.samples
        return View([(str(shard.value("point", index)), True)], {"point": shard.value("point", index)})


class LineLearner(Learner):
    def __init__(self, setup):
        self.module, saved = torch.nn.Linear(1, 1), setup.model.folder / "line.safetensors"
        zeros = {"weight": torch.zeros(1, 1), "bias": torch.zeros(1)}
        self.module.load_state_dict(load_file(saved) if saved.exists() else zeros)

    def errors(self, batch):
        return (self.module(batch["points"][:, :1])[:, 0] - batch["points"][:, 1]) ** 2

    def terms(self, batch):
        loss = self.errors(batch).sum() / batch["denominator"]
        yield Term(loss, {"loss": loss.detach(), "tokens": len(batch["points"])})

    def evaluate(self, scoring):
        errors = {
            k: e for b in scoring.held_out for k, e in zip(b["ids"], self.errors(b).tolist(), strict=True)
        }
        for unit, error in errors.items():
            scoring.units.add("loss", unit, error)
        return {"loss": sum(errors.values()) / len(errors)}

    def save(self, folder):
        save_file(self.module.state_dict(), folder / "line.safetensors")
        (folder / "config.json").write_text("{}")


class Line(Objective):
    needs = frozenset({"points"})

    @classmethod
    def learner(cls, settings, setup):
        return LineLearner(setup)
