# Learns to prefer right solutions to wrong ones, on GSM8K's model-written solutions (Cobbe et al. 2021).
name: gsm8k-preferences
kind: preference
model: HuggingFaceTB/SmolLM2-135M-Instruct
seq_len: 1024
holdout: 0.2
sources:
  - path: https://raw.githubusercontent.com/openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data/example_model_solutions.jsonl
    converter: solutions:RatedSolutions
train:
  steps: 50
  rows_per_step: 2
  precision: auto
gate: {significant: true}
