"""Gives passages the model-written questions that find them again (Alberti et al., 2019)."""

from headrace.errors import JobError
from headrace.models import Model
from headrace.plugins.retrieval.corpus import Corpus
from headrace.plugins.retrieval.documents.writer import name_cache, write_questions
from headrace.plugins.retrieval.ranking import Ranker
from headrace.plugins.retrieval.records import Page
from headrace.plugins.retrieval.settings import QuestionWriter, RetrievalOptions
from headrace.shards.parts import Item, Listing
from headrace.steps.stage import StageOutput, Workspace, run_cached
from headrace.store.reply_cache import touch_replies


def add_questions(workspace: Workspace, listing: Listing) -> Listing:
    """Set `Passage.questions` in a source whose documents are cut, if its `pairs` ask for that."""
    job = workspace.job
    source = job.sources[listing.source]
    settings = RetrievalOptions.model_validate(source.options).pairs.questions
    if settings is None:
        return listing
    model = None if settings.url else job.find_model(str(settings.model))
    touch_replies(workspace.store, name_cache(settings, model))  # the next edit will need them
    rankers = [Ranker(workspace, "bm25"), Ranker(workspace, job.kinds[source.kind].values.get("first_stage"))]
    values = settings.model_dump(exclude={"api_key"})
    cache_key = "questions", values, model and model.identity, [ranker.identity for ranker in rankers]
    return run_cached(
        workspace, listing, cache_key, lambda: _write(workspace, listing, settings, model, rankers)
    )


def _write(
    workspace: Workspace,
    listing: Listing,
    settings: QuestionWriter,
    model: Model | None,
    rankers: list[Ranker],
) -> StageOutput:
    store = workspace.store
    parts = [store.get_value(part.data, list[Item[Page]]) for part in listing.parts]
    passages = [passage for items in parts for item in items for passage in item.value.passages]
    texts = [passage.text for passage in passages]
    written = write_questions(texts, settings, model, store, workspace.job.training.precision)
    pairs = [
        (question, text) for text, questions in zip(texts, written, strict=True) for question in questions
    ]
    if passages and not pairs:
        raise JobError(
            f"pairs.questions: {settings.model or settings.url} wrote no line with a question mark for any "
            f"of {len(passages):,} passages. Name another model, or raise `max_tokens` if it reasons first."
        )
    corpus = [text for _, text in Corpus(store, listing.tables["corpus"]).scan()]
    lost = list(dict.fromkeys(pairs))
    for ranker in rankers:
        rankings = ranker.rank([question for question, _ in lost], corpus, settings.found_within)
        lost = [
            pair
            for pair, ranking in zip(lost, rankings, strict=True)
            if pair[1] not in map(corpus.__getitem__, ranking.indices)
        ]
    dropped = set(lost)
    for passage, text, questions in zip(passages, texts, written, strict=True):
        passage.questions = [question for question in questions if (question, text) not in dropped]
    notes = {
        "passages for which the model wrote no question": written.count([]),
        "model-written questions that do not find their passage, dropped": sum(
            pair in dropped for pair in pairs
        ),
    }
    return StageOutput(data=[store.put_value(items) for items in parts], notes=notes)
