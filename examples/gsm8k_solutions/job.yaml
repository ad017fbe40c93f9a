# Trains on scored GSM8K solutions (Cobbe et al. 2021), which a converter plugin beside this file reads.
name: gsm8k-solutions
kind: rollouts
model: HuggingFaceTB/SmolLM2-135M-Instruct
seq_len: 2048
sources:
  - path: https://raw.githubusercontent.com/openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data/example_model_solutions.jsonl
    converter: solutions:Solutions
train:
  steps: 20
  rows_per_step: 2
  lora: {rank: 8}
