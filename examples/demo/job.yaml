# Teaches a small model to answer as a miller would. The conversations are model-written.
name: miller
kind: chat
model: HuggingFaceTB/SmolLM2-135M-Instruct
seq_len: 256
sources:
  - path: miller.jsonl
holdout: 0.2
train:
  steps: 15
  rows_per_step: 2
  lr: 1.0e-3
  checkpoint_every: 5
  lora: {rank: 8}
