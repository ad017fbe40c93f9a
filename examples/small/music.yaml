# Learns to write scales and broken chords from model-written examples.
#   headrace generate examples/small/music.yaml "A rising scale in D major." --out scale.mid
name: scales
kind: music
model: google-t5/t5-small
seq_len: 128
sources:
  - scales.jsonl
augment:
  - {use: transpose, variants: 36}
holdout: 0.1
train:
  steps: 1000
  decoder: {layers: 2, width: 64, heads: 4, dropout: 0}
  log_every: 100
