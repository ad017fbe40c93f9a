"""Erasure: finds records wherever the store has them, and takes them out."""
