"""What a job has trained: run folders, history, model cards and garbage collection."""
