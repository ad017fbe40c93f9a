"""The preference kind, which trains a chat model on feedback: pairs of replies, ratings and thumbs.

A raw record (`layouts.py`, `verdicts.py`) becomes a `Feedback` (`records.py`). Ratings that stand in records
of their own are paired by `ratings.py`. Each pair, or each reply with a thumb, is one sample, so no packing
separates it. `learner.py` trains on the batches (`collate.py`) with a loss from `losses.py`.
"""
