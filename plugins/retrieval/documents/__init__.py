"""From a folder of documents to retrieval data. stage.py has the order of the work.

cutting.py makes passages, writer.py and questions.py give them model-written questions, pairs.py makes
training pairs, and matching.py finds the documents that people's questions point to.
"""
