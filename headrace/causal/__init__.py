"""Forward passes of a causal language model on packed samples, each computed as if it were alone.

A batch (`batch.py`) is cut into micro-batches without padding (`micro_batch.py`), whose samples may share
their common prefixes (`prefix_tree.py`). `forward.py` runs the model on a micro-batch, while `attention.py`
and `tree_attention.py` keep its samples from attending to each other.
"""
