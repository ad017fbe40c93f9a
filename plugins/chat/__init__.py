"""The chat kind: supervised fine-tuning on conversations, with the loss on the assistant's replies.

`kind.py` is the entry point. A record goes through three steps:

1. Parse. `layouts.py` builds a `Conversation`, with an adapter from `vendors/` where one is needed, and
   `validation.py` checks it. `batches.py` and `repeats.py` relate the records of a log to one another.
2. Convert. `template.py` renders it with the chat template, and `masks.py` finds the replies in the text.
3. Tokenize. The replies' character spans become token spans, and the sequence is truncated to `seq_len`.
"""
