"""The chat kind: supervised fine-tuning on conversations, with the loss on the assistant's replies.

`kind.py` is the entry point. A record goes through three steps:

1. Parse. `layouts.py`, `messages.py` and `tools.py` build a `Conversation`, and `validation.py` checks it.
2. Convert. `template.py` renders it with the chat template, and `masks.py` finds the replies in the text.
3. Tokenize. The replies' character spans become token spans, and the sequence is truncated to `seq_len`.
"""
