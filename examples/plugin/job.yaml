# Trains on the rows of the table `parts` in your own shop.db, each written out as lines of `column: value`.
kind: table
model: HuggingFaceTB/SmolLM2-135M-Instruct
seq_len: 256
sources:
  - {path: "sqlite://shop.db", table: parts}
augment:
  - {use: shuffle_lines, variants: 2}
train: {steps: 4, rows_per_step: 2}
