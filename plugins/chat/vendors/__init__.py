"""One adapter for each vendor's format. docs/reference/data/chat.md says what each reads.

An adapter pops the keys that it understands from a `RawObject`, so that all others are reported as unread.
"""
