"""The retrieval kind: trains a text embedder contrastively, and evaluates it on relevance judgments.

Start at kind.py, which lists the stages in order. The data passes through these modules:

1. Reading: collection.py, tables.py and qrels.py for BEIR and TREC collections, layouts.py for the rest.
   documents/ turns a folder of documents into passages, pairs and a corpus.
2. Stages over a whole source: mining.py, teacher.py, clustering.py, batching.py and passages.py.
3. Shards and batches: rows.py, sampling.py and collate.py.
4. Training and evaluation: learner.py, embedder.py, losses.py, benchmark.py and evaluation.py.
"""
