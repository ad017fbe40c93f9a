"""Training from a queue, in rounds: lease records, prepare them, train, checkpoint, and then acknowledge."""
