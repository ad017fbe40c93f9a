# Teaches an embedder to find the answers to the demo's model-written questions.
name: mill-search
kind: retrieval
model: sentence-transformers/all-MiniLM-L6-v2
sources:
  - path: ../demo/miller.jsonl
    fields: {query: messages.0.content, pos: messages.1.content}
holdout: 0.25
train: {steps: 12, rows_per_step: 8}
