"""The preference kind, which trains a chat model on feedback: pairs of replies, ratings and thumbs.

A raw record (`layouts.py`, `verdicts.py`) becomes a `Feedback` (`records.py`). `comparisons.py` pairs its
replies, and `ratings.py` those that stand in records of their own. Each pair, or each reply with a thumb, is
one sample, so no packing separates it. `learner.py` trains on the batches (`collate.py`) with a loss from
`losses.py`.
"""
