"""Training. The modules here import torch, except `runs`, so steps import them only when they train."""
