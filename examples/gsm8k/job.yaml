# Trains on GSM8K's worked answers (Cobbe et al. 2021), without any problem that overlaps its test set.
name: gsm8k
kind: chat
model: HuggingFaceTB/SmolLM2-135M-Instruct
sources:
  - path: https://raw.githubusercontent.com/openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data/train.jsonl
    fields: {prompt: question, completion: answer}
  - path: https://raw.githubusercontent.com/openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data/test.jsonl
    role: exclude
train: {steps: 20, rows_per_step: 2, lora: {rank: 8}}
