"""Samples replies from the newest weights, rewards them, and writes them to MongoDB in the AgentRL layout.

export ROLLOUTS=mongodb://127.0.0.1/loop
python examples/loop/sampler.py &
headrace run examples/loop/queue.yaml
"""

import argparse
import json
import os
import random
import time
from pathlib import Path
from typing import Any

import pymongo
import torch
from bson import DBRef
from task import FirstWord, problem
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

PROMPTS, GROUP, TOKENS = 8, 8, 2  # the first two make the job's `round_size`


@torch.no_grad()
def sample(model: Any, tokenizer: Any, messages: list[Any]) -> list[dict[str, Any]]:
    """A group of completions, as an OpenAI server would give them. The prompt is computed once for all."""
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = model(**prompt, logits_to_keep=1)
    cache, logits = output.cache, output.logits[:, -1].expand(GROUP, -1)
    cache.batch_repeat_interleave(GROUP)
    ids, logprobs = [], []
    for number in range(TOKENS):
        if number:
            logits = model(ids[-1], cache=cache).logits[:, -1]
        ids.append(torch.multinomial(logits.softmax(-1), 1))
        logprobs.append(logits.log_softmax(-1).gather(1, ids[-1]))

    choices = []
    for own, chances in zip(torch.cat(ids, 1).tolist(), torch.cat(logprobs, 1).tolist(), strict=True):
        stopped = tokenizer.eos_token_id in own
        size = own.index(tokenizer.eos_token_id) + 1 if stopped else TOKENS
        message = {"role": "assistant", "content": tokenizer.decode(own[: size - stopped])}
        tokens = {"token_ids": own[:size], "logprobs": chances[:size]}
        choices.append({"message": message, "finish_reason": "stop" if stopped else "length", **tokens})
    return choices


def write_group(database: Any, asked: dict[str, Any], choices: list[dict[str, Any]], step: int) -> float:
    """Records go last, since the trainer may take them at once. Returns the mean reward."""
    scores = [FirstWord().score(asked, choice["message"]["content"]) for choice in choices]
    task = DBRef("Task", database.Task.insert_one({"split": "train", "scores": scores}).inserted_id)
    call = {"status": "completed", "request": {"messages": asked["messages"]}, "created_at_step": step}
    calls = database.DispatchedSamplingTask.insert_many(
        call | {"response": {"choices": [c]}} for c in choices
    )
    database.Record.insert_many(
        {
            "task": task,
            "traj": [DBRef("DispatchedSamplingTask", key)],
            "split": "train",
            "status": "ready",
            "score": score,
        }
        for key, score in zip(calls.inserted_ids, scores, strict=True)
    )
    return sum(scores) / len(scores)


def run(database: Any, rounds: int, seed: int) -> None:
    chance = random.Random(seed)
    torch.manual_seed(seed)
    unseen = list(map(json.loads, Path(__file__).with_name("unseen.jsonl").read_text().splitlines()))
    for number in range(rounds):
        # Waiting until all is trained keeps the samples on-policy. A faster sampler would run ahead.
        untrained = {"status": "ready", "trained_count": {"$exists": False}}
        while database.Record.find_one(untrained) or not (
            newest := database.HeadraceWeights.find_one("train")
        ):
            time.sleep(0.1)
        model = AutoModelForCausalLM.from_pretrained(newest["path"], dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(newest["path"])
        rewards = []
        while len(rewards) < PROMPTS:
            if (asked := problem(chance)) not in unseen:
                choices = sample(model, tokenizer, asked["messages"])
                rewards.append(write_group(database, asked, choices, newest["global_step"]))
        print(f"Sampled round {number + 1}: mean reward {sum(rewards) / PROMPTS:.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    disable_progress_bar()
    database = pymongo.MongoClient(os.environ["ROLLOUTS"]).get_default_database()
    database.DistributedCounter.update_one({"name": "train-running"}, {"$inc": {"n": 1}}, upsert=True)
    try:
        run(database, given.rounds, given.seed)
    finally:
        database.DistributedCounter.update_one({"name": "train-running"}, {"$inc": {"n": -1}})
