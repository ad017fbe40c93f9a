"""The rollouts kind, which trains a chat model by policy gradient on trajectories with rewards.

A raw record (`layouts.py`) becomes a `Trajectory` (`records.py`). It is rendered and tokenized as a chat is,
with the sampler's own tokens put back (`alignment.py`). `select` then gives each reply its advantage
(`advantages.py`), and `learner.py` trains on the batches (`collate.py`) with a loss from `losses.py`.
"""
