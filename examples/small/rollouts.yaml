# Learns to answer a sum with just its equation, by imitating the model-written replies that were rewarded.
name: brief-sums
kind: rollouts
model: HuggingFaceTB/SmolLM2-135M-Instruct
seq_len: 256
sources:
  - sums.jsonl
positive_only: true
holdout: 0.25
train: {objective: cross_entropy, steps: 12, rows_per_step: 1, lr: 5.0e-4, lora: {rank: 8}}
