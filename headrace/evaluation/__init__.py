"""Scoring a model on held-out data, comparing two models, and the gate."""
