"""The steps, as plain functions. `headrace.tasks` has a Prefect task of the same name for each."""

from headrace.evaluation.gate import check_gate, promote
from headrace.evaluation.scoring import evaluate
from headrace.steps.augment import augment
from headrace.steps.convert import convert
from headrace.steps.download import download
from headrace.steps.hash_words import words
from headrace.steps.parse import parse
from headrace.steps.select import select
from headrace.steps.stage import stage, stages
from headrace.steps.tokenize import tokenize
from headrace.steps.train import finish, starting_run, train, unfinished

__all__ = [
    "augment",
    "check_gate",
    "convert",
    "download",
    "evaluate",
    "finish",
    "parse",
    "promote",
    "select",
    "stage",
    "stages",
    "starting_run",
    "tokenize",
    "train",
    "unfinished",
    "words",
]
