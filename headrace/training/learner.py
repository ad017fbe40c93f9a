"""The public import path of the classes in `headrace.plugin.learner`. Project code imports that module."""

from headrace.plugin.learner import Learner, Scoring, Setup, Term

__all__ = ["Learner", "Scoring", "Setup", "Term"]
