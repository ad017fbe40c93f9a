"""Reading and validating a job file."""

from headrace.job.job import Job

__all__ = ["Job"]
