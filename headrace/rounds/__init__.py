"""Training from a queue: lease records, prepare them, train, checkpoint, and only then acknowledge."""
