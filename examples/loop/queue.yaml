# The same task with a sampler of its own: trains on what sampler.py writes to MongoDB, for as long as that runs.
name: loop-queue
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
