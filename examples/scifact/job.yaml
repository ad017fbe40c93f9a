# Fine-tunes an embedder on SciFact (Wadden et al. 2020), in BEIR's layout, and scores it on the test split.
# To tune without looking at test: --set eval_split=holdout --set holdout=0.25
name: scifact
kind: retrieval
model: sentence-transformers/all-MiniLM-L6-v2
seq_len: 256
sources:
  - path: https://public.ukp.informatik.tu-darmstadt.de/thakur/BEIR/datasets/scifact.zip
mine: {model: sentence-transformers/all-MiniLM-L6-v2, ranks: [0, 20], count: 15}
group_size: 2
train:
  epochs: 3
  rows_per_step: 32
  lr: 5.0e-5
  warmup: 0.1
  decay: linear
  checkpoint_every: 10
