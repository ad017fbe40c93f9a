"""The training loop, with its optimizer, checkpoints, metrics and multi-rank launch.

Most modules here import torch, so code that pool workers load imports them only when it trains.
"""
