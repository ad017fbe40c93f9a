# Fine-tunes a cross-encoder on SciFact (Wadden et al. 2020), and scores it over BM25's top 100 on the test split.
# To tune without looking at test: --set eval_split=holdout --set holdout=0.25
name: scifact-reranker
kind: reranking
model: cross-encoder/ms-marco-MiniLM-L6-v2
sources:
  - path: https://public.ukp.informatik.tu-darmstadt.de/thakur/BEIR/datasets/scifact.zip
group_size: 6
train:
  epochs: 2
  rows_per_step: 8
  lr: 4.0e-5
  warmup: 0.1
  decay: linear
  precision: auto
  checkpoint_every: 20
