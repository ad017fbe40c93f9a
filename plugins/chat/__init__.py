"""The chat kind: layouts become conversations, a template renders them, and replies are masked."""
