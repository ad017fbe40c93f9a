"""What the kinds that train a language model share: token rows, documents and packed batches."""
