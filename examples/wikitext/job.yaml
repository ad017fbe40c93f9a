# Goes on pretraining with WikiText-2 (Merity et al. 2016), from the Hugging Face hub, and scores its validation split.
name: wikitext
kind: text
model: HuggingFaceTB/SmolLM2-135M-Instruct
seq_len: 1024
sources:
  - {path: "hf://Salesforce/wikitext", subset: wikitext-2-raw-v1, split: train, name: train}
  - {path: "hf://Salesforce/wikitext", subset: wikitext-2-raw-v1, split: validation, name: validation, role: eval}
dedup: near
train: {steps: 20, rows_per_step: 2}
