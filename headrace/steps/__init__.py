"""The work that tasks hand to pool workers and ranks, and the runner that caches that work part by part."""
