"""The reranking kind: trains a cross-encoder on retrieval's sources, and scores it after a first stage.

Start at kind.py. Reading, mining, teachers and the measures are those of `headrace.plugins.retrieval`.
"""
