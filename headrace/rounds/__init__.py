"""Training in rounds: on records that are leased from a queue, or on replies that the run samples itself."""
