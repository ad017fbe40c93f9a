# Learns a task from its prompts and a scorer alone. unseen.jsonl holds prompts that are never trained on.
name: loop
kind: rollouts
model: HuggingFaceTB/SmolLM2-135M-Instruct
seq_len: 256
sources:
  - {path: problems.jsonl, system: Answer with one word.}
  - {path: unseen.jsonl, role: eval}
scorers: [task:FirstWord]
sample: {group_size: 8, temperature: 1.0}
train:
  rows_per_step: 8
  lr: 3.0e-4
  lora: {rank: 8}
  eval_every: 8
  max_new_tokens: 2
