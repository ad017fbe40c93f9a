# Goes on pretraining with a few model-written paragraphs.
name: mill-notes
kind: text
model: HuggingFaceTB/SmolLM2-135M-Instruct
seq_len: 128
sources:
  - {path: notes.txt, split_by: paragraph}
holdout: 0.25
train: {steps: 6, rows_per_step: 2, lr: 5.0e-4, lora: {rank: 8}}
