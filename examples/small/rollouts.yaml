# Learns from model-written replies to sums, of which only a right and bare number is rewarded.
name: bare-sums
kind: rollouts
model: HuggingFaceTB/SmolLM2-135M-Instruct
seq_len: 256
sources:
  - sums.jsonl
holdout: 0.25
train: {steps: 6, rows_per_step: 2, lr: 5.0e-4, lora: {rank: 8}}
