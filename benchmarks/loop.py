"""The task of examples/loop: the reward that it reaches on three seeds, and a round's time beside TRL's.

    python -m benchmarks.loop [reward|speed]

A round samples eight replies to each of eight prompts, rewards them, and takes one step on all 64.
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml

from benchmarks.comparing import RUNS, Figures, Line, apart, medians, serve
from benchmarks.driving import EXAMPLES, headrace, lines, logged

JOB = EXAMPLES / "loop/job.yaml"
ROUNDS, MIN_REWARD, MAX_TIME_SHARE = 5, 0.9, 0.5
# The replies in one of TRL's passes, and its precision. Headrace keeps the job's fp32.
TRL_SETTINGS = ("8 fp32", "16 fp32", "64 fp32", "16 bf16", "64 bf16")


def measure_reward(seed: int) -> float:
    with tempfile.TemporaryDirectory() as store:
        report = headrace("run", JOB, "--store", store, "--direct", "--set", f"seed={seed}")
        during = [line["held_out/reward"] for line in logged(report) if "held_out/reward" in line]
    rewards = [report["metrics"]["before"]["reward"], *during, report["metrics"]["after"]["reward"]]
    print(f"Seed {seed}: {', '.join(f'{reward:.2f}' for reward in rewards)}", flush=True)
    return float(rewards[-1])


def trl_side(folder: str, setting: str) -> float:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    sys.path.insert(0, str(JOB.parent))
    from task import FirstWord

    job, (size, precision) = yaml.safe_load(JOB.read_text()), setting.split()
    train, group_size = job["train"], job["sample"]["group_size"]
    system = {"role": "system", "content": job["sources"][0]["system"]}
    problems = [
        each | {"prompt": [system, {"role": "user", "content": each["prompt"]}]}
        for each in lines(JOB.with_name("problems.jsonl"))
    ]

    def reward(completions: list[Any], answer: list[str], **_: object) -> list[float]:
        pairs = zip(completions, answer, strict=True)
        return [FirstWord().score({"answer": word}, reply[0]["content"]) for reply, word in pairs]

    options = trl.GRPOConfig(
        folder,
        per_device_train_batch_size=int(size),
        gradient_accumulation_steps=train["rows_per_step"] * group_size // int(size),
        num_generations=group_size,
        max_completion_length=train["max_new_tokens"],
        max_steps=ROUNDS,
        learning_rate=train["lr"],
        optim="adamw_torch_fused",
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        save_strategy="no",
        use_cpu=True,
        bf16=precision == "bf16",
    )
    rank = train["lora"]["rank"]
    trainer = trl.GRPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32),
        reward,
        options,
        datasets.Dataset.from_list(problems),
        peft_config=peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"),
    )
    start = time.perf_counter()
    trainer.train()
    return time.perf_counter() - start


def headrace_side(folder: str) -> float:
    from headrace.flows.prepare import prepare_data
    from headrace.rounds.sampling import SamplingFeed
    from headrace.training.builder import RunBuilder
    from headrace.workspace import open_workspace

    # TRL trains the groups without variance too.
    overrides = [f"train.steps={ROUNDS}", "drop_zero_advantage=false"]
    with open_workspace(JOB, folder, overrides, workers=1) as workspace:
        builder = RunBuilder(
            workspace, prepare_data(workspace).manifest, workspace.base_model, workspace.job.training
        )
        run, _ = Path(folder, "run"), builder.learner
        start = time.perf_counter()
        builder.fit(SamplingFeed(workspace, builder, run), run, lambda _: {})
        return time.perf_counter() - start


def one(side: str) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        return {"seconds": (headrace_side(folder) if side == "headrace" else trl_side(folder, side)) / ROUNDS}


def compare_speed() -> Line:
    """Each setting of TRL gets one run. The fastest then takes turns with Headrace."""
    trials = {each: apart("benchmarks.loop", each) for each in TRL_SETTINGS}
    setting = min(trials, key=lambda each: trials[each]["seconds"])
    runs = [
        trials[setting],
        *(apart("benchmarks.loop", side) for side in (("headrace", setting) * RUNS)[:-1]),
    ]
    theirs, ours = medians(runs[::2])["seconds"], medians(runs[1::2])["seconds"]
    figures = f"TRL, {setting.split()[1]}: {theirs:.1f} s", f"{ours:.1f} s", f"{theirs / ours:.2f}x"
    return Line(
        "A round of GRPO on the loop's task",
        *figures,
        f"{1 / MAX_TIME_SHARE:g}x",
        ours <= MAX_TIME_SHARE * theirs,
    )


def compare(*chosen: str) -> list[Line]:
    if "speed" not in chosen and min(map(measure_reward, range(3))) < MIN_REWARD:
        raise SystemExit(f"A seed stayed below a reward of {MIN_REWARD}.")
    return [] if "reward" in chosen else [compare_speed()]


if __name__ == "__main__":
    serve(one, compare)
