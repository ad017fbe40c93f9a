# Learns folk melodies from the Nottingham Music Database (as cleaned by Jukedeck), given their chords and a description.
#   headrace generate examples/music/job.yaml "A tune in D major. In 6/8 time." --out jig.mid
name: nottingham
kind: music
model: google-t5/t5-small
seq_len: 512
sources:
  - path: https://github.com/jukedeck/nottingham-dataset/archive/0992bb6cd864f6d4b90d6663e08c0ef53ffaa08f.zip
    description: ["A tune in {key}.", "In {metre} time."]
augment:
  - {use: transpose, variants: 12}
  - {use: choose_accompaniments, drop: 0.5}
holdout: 0.15
train:
  steps: 600
  rows_per_step: 8
  lr: 2.0e-3
  weight_decay: 0.1
  decoder: {layers: 3, width: 128, heads: 4, dropout: 0}
  log_every: 25
