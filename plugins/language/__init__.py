"""What the kinds that train a causal language model share: token sequences, batches and the learner."""
