"""The public import path of `headrace.parallel.ranks.Ranks`. Project code imports that module."""

from headrace.parallel.ranks import Ranks

__all__ = ["Ranks"]
