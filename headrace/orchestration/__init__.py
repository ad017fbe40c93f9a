"""Prefect support: the task decorator, artifacts, logs, notifications, deployments and the server."""
