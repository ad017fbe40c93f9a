"""The text kind: next-token prediction on plain documents, as in continued pretraining."""
