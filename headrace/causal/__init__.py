"""Runs a causal language model on packed samples, each as if it were alone."""
