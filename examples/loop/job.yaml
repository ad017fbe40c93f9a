# Trains on what sampler.py writes, for as long as that runs. unseen.jsonl holds prompts that it never asks.
name: loop
kind: rollouts
model: HuggingFaceTB/SmolLM2-135M-Instruct
seq_len: 256
sources:
  - {path: "mongodb+env://ROLLOUTS", follow: true, round_size: 64}
  - {path: unseen.jsonl, role: eval}
train:
  rows_per_step: 8
  lr: 3.0e-4
  lora: {rank: 8}
  eval_every: 3
  scorer: task:FirstWord
  max_new_tokens: 2
