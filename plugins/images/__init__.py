"""Images in conversations: fetched during preparation, stored once, and read by the model's processor."""
