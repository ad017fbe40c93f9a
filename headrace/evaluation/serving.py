"""Scores a model that a server hosts, on the same examples as a local one."""

import logging

from headrace.evaluation.examples import digest_scoring, load_examples
from headrace.evaluation.rating import Rater
from headrace.evaluation.scoring import evaluation_folder, save_evaluation
from headrace.models.server import Server
from headrace.plugin.reply import read_message
from headrace.scores import Scores
from headrace.store.paths import StorePath
from headrace.workspace import Workspace

log = logging.getLogger(__name__)


def evaluate_server(workspace: Workspace, manifest: StorePath, server: Server) -> StorePath:
    """Score the server's replies, and return the folder of the evaluation. It has no loss."""
    examples = load_examples(workspace, manifest)
    rater = Rater(workspace, examples)
    requests = [
        examples.kind.build_request(example) | {"max_tokens": prompt.max_new_tokens}
        for example, prompt in zip(examples.examples, examples.prompts, strict=True)
    ]

    def report_reuse(count: int) -> None:
        log.warning(
            "%d of %d replies are from the cache. If the model at %s has changed, pass --no-cache.",
            count,
            len(requests),
            server.url,
        )

    choices = server.complete(requests, workspace.store, on_reuse=report_reuse)
    replies = [read_message(choice.message, is_truncated=choice.is_truncated) for choice in choices]
    if empty := sum(not (reply.content or reply.tool_calls or reply.error) for reply in replies):
        log.warning(
            "%d of the %d replies of %s have neither text nor calls.", empty, len(replies), server.url
        )
    scoring = digest_scoring(workspace, manifest)
    folder = evaluation_folder(workspace, server.url, server.model_name, manifest.stem, scoring, choices)
    save_evaluation(folder, server.url, manifest, rater.rate(replies, folder, Scores()))
    return folder
