"""The retrieval kind: trains a text embedder contrastively, and scores it on relevance judgments."""
