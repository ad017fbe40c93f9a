"""A user's own program, which test_trainer.py runs alone and under torchrun."""

import sys

import transformers

from headrace.trainer import Trainer
from tests.torchrun import end_rank


def train(model, manifest, out, rows, resume=None):
    arguments = transformers.TrainingArguments(
        out,
        per_device_train_batch_size=int(rows),
        gradient_accumulation_steps=2,
        max_steps=4,
        save_steps=2,
        logging_steps=1,
        learning_rate=0.1,
        optim="sgd",
        max_grad_norm=0,
        seed=0,
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = Trainer(transformers.AutoModelForCausalLM.from_pretrained(model), arguments, manifest=manifest)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


if __name__ == "__main__":
    train(*sys.argv[1:])
    end_rank()
