"""The `documents` source: Markdown, HTML, PDF, Word and text files, read as headings and paragraphs.

source.py finds the files. Each format's module turns one file into the blocks of blocks.py.
"""
