"""`headrace init`: detects what the data is, and drafts a job for it."""
