"""Prefect support: the task decorator, artifacts, logs, notifications, remote training and the server."""
