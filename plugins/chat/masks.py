"""Computes the loss mask of a conversation: its rendered text, and the character span of each trained reply.

A reply's span is exactly what the model would generate at inference, through its stop token, and the text
before it is exactly the prompt that the model would get. This needs no `{% generation %}` tags and no list of
known templates. The algorithm, in order:

1. Probe the template, once. `ChatTemplate` learns the message format that it expects. `ReplyFinder` learns
   its stop tokens, and its reply header, which is the text between a user's message and a reply.
2. Describe each reply's context by what templates branch on: the roles and features of the messages around
   it, whether there are tools, and so on. This is its context key.
3. The first time that a key occurs, check that the template omits nothing in that context (`omissions.py`).
4. Try the fast path. Render the conversation once, and take each reply from its header to the next stop
   token. The first reply with each key is compared with the result of step 5, and the outcome is remembered.
5. If that differed for any key of the conversation, or the fast path does not apply, try it on each run of
   replies between system messages. Where that fails too, use the reference path.
   For each reply, render its history with the generation prompt, and again with the reply. The span is what
   the second text adds, through the stop token (`ReplyFinder.find_last`). This defines the right answer, but
   its cost is quadratic in the number of turns.
6. Merge the replies into sequences. A reply joins the previous one's sequence if its text continues that
   sequence. If the template rewrites history, as Qwen3's does by dropping old reasoning, it starts a new one.

Where the fast path is right for plain conversations, `skeletons.py` soon takes over, with the same result.

The tokenize step later turns the character spans into a loss weight for each token.
"""

from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, groupby

from msgspec import Struct

from headrace.plugins.chat import omissions
from headrace.plugins.chat.conversation import Conversation, Message
from headrace.plugins.chat.reply_finder import ReplyFinder, ReplySpan
from headrace.plugins.chat.skeletons import Skeletons
from headrace.plugins.chat.template import RenderError
from headrace.tokenizer.vocabulary import compile_literals

_Features = tuple[Hashable, ...]
"""A message's role, whether it has text, reasoning and images, its calls (0, 1 or more), and its markup.

A plain tuple, because one is built for every message of the data.
"""


class MaskedText(Struct, array_like=True, gc=False):
    """One training sequence as text, with the spans that the loss covers."""

    text: str
    spans: list[tuple[int, int, float]]
    """(start, end, loss weight) of each trained reply, in characters."""
    images: list[list[str]] = []
    """For each span, the digests of the images before its end. Empty if the conversation has no images."""


class Masker:
    """Computes loss masks, and remembers in which contexts the fast path is right.

    Each part needs a new instance, because a part's output must depend on that part alone.
    """

    def __init__(self, finder: ReplyFinder) -> None:
        self.finder = finder
        self._skeletons = Skeletons(finder.template)
        self._markup_pattern = compile_literals(finder.template.markup)
        self._context_ids: dict[Hashable, int] = {}
        """A number for each context key, which is quicker to hash."""
        self._context_ids_by_structure: dict[Hashable, list[int]] = {}
        """By the structure of a whole conversation, the context id of each of its trained replies."""
        self._is_fast_path_right: dict[int, bool] = {}
        """By context id, whether the fast path agreed with the reference path."""

    def mask(self, conversation: Conversation, all_text: str) -> list[MaskedText]:
        """Return the conversation's sequences, which together have one span for each trained reply.

        `all_text` is every string of the conversation, joined. A conversation without a trained reply gives
        its generation prompt, as one span of weight 0. Raises `RenderError` if the template rejects the
        conversation, and `JobError` if it omits part of it.
        """
        outline = self._skeletons.outline(conversation, all_text)
        if outline and (filled := self._skeletons.fill(outline, conversation)):
            return [MaskedText(*filled)]
        replies = conversation.reply_indices()
        if not replies:
            prompt = self.finder.template.render(
                conversation.messages, conversation.tools, add_generation_prompt=True
            )
            return [MaskedText(prompt, [(0, len(prompt), 0.0)])]
        if spans := self._find_spans_fast(conversation, replies, all_text):
            sequences = _merge_into_sequences(conversation, replies, spans)
            if outline and len(sequences) == 1:
                self._skeletons.note(outline, conversation, sequences[0].text, sequences[0].spans)
            return sequences
        spans = []
        runs = _split_at_system_messages(conversation.messages, replies)
        for run in runs:
            fast_spans = self._find_spans_fast(conversation, run, all_text) if len(runs) > 1 else None
            spans += fast_spans or self._find_spans_reference(conversation, run)
        return _merge_into_sequences(conversation, replies, spans)

    def mask_reference(self, conversation: Conversation) -> list[MaskedText]:
        """Compute the mask by the reference path (step 5), with two renderings for each reply."""
        replies = conversation.reply_indices()
        return _merge_into_sequences(conversation, replies, self._find_spans_reference(conversation, replies))

    def _find_spans_reference(self, conversation: Conversation, replies: list[int]) -> list[ReplySpan]:
        return [
            self.finder.find_last(conversation.messages[: index + 1], conversation.tools) for index in replies
        ]

    def _identify_contexts(self, conversation: Conversation, replies: list[int], all_text: str) -> list[int]:
        """Return each reply's context id, and check new contexts for omissions (steps 2 and 3)."""
        messages, tools = conversation.messages, conversation.tools
        features = self._extract_features(messages[: replies[-1] + 1], all_text)
        structure = (features, bool(tools), *replies)
        context_ids = self._context_ids_by_structure.get(structure)
        if context_ids is None:
            context_ids = []
            for index, key in zip(replies, _context_keys(features, replies, bool(tools)), strict=True):
                if (context_id := self._context_ids.get(key)) is None:
                    if key not in self.finder.checked_contexts:
                        omissions.check_structure(self.finder, messages[: index + 1], tools)
                        self.finder.checked_contexts.add(key)
                    context_id = self._context_ids[key] = len(self._context_ids)
                context_ids.append(context_id)
            self._context_ids_by_structure[structure] = context_ids
        return context_ids

    def _find_spans_fast(
        self, conversation: Conversation, replies: list[int], all_text: str
    ) -> list[ReplySpan] | None:
        """Find all replies in one rendering (step 4). Return None if the reference path is needed."""
        context_ids = self._identify_contexts(conversation, replies, all_text)
        header = self.finder.reply_header
        if header is None or False in map(self._is_fast_path_right.get, context_ids):
            return None
        messages = conversation.messages[: replies[-1] + 1]
        text = self.finder.render_through_reply(messages, conversation.tools)
        starts = {}
        position = 0
        for index, message in enumerate(messages):
            if message.role == "assistant" and index > 0:
                position = text.find(header, position)
                if position < 0:
                    return None
                position += len(header)
                starts[index] = position
        # A further header means that one was miscounted, unless it ends the text: some templates always end
        # on a generation prompt.
        if header in text[position:-1]:
            return None

        spans = []
        for index, context_id in zip(replies, context_ids, strict=True):
            stop = self.finder.stop_pattern.search(text, starts[index])
            if stop is None:
                return None
            span = ReplySpan(text, starts[index], stop.end())
            if context_id not in self._is_fast_path_right:
                is_right = self._matches_reference(span, messages[: index + 1], conversation.tools)
                self._is_fast_path_right[context_id] = is_right
                if not is_right:
                    return None
            spans.append(span)
        return spans

    def _matches_reference(self, span: ReplySpan, messages: Sequence[Message], tools: str) -> bool:
        """Return whether the reference path gives the last message the same span, after the same prompt."""
        try:
            text, start, end = self.finder.find_last(messages, tools)
        except RenderError:
            return False
        return (start, end) == (span.start, span.end) and span.text.startswith(text[:end])

    def _extract_features(self, messages: Sequence[Message], all_text: str) -> tuple[_Features, ...]:
        """Return, for each message, everything that templates are known to branch on."""
        # On long texts, several substring searches are far quicker than one search for a pattern.
        has_markup = any(map(all_text.__contains__, self.finder.template.markup))
        return tuple(
            [
                (
                    message.role,
                    bool(message.content) and not message.content.isspace(),
                    bool(message.reasoning),
                    bool(message.images),
                    min(len(message.calls), 2) if message.calls else 0,
                    has_markup and frozenset(self._markup_pattern.findall(message.content)),
                )
                for message in messages
            ]
        )


def _context_keys(features: tuple[_Features, ...], replies: list[int], has_tools: bool) -> Iterator[Hashable]:
    """Yield each reply's context key (step 2). A template is assumed to treat equal keys alike.

    A key holds whether there are tools, the first message, the set of unusual messages in the history, the
    reply with its two neighbours, and whether a user's or a system message follows later. Unusual messages
    are those that templates drop or move: any with reasoning, images, calls or markup, and a late system one.
    """
    last_indices = {message[0]: index for index, message in enumerate(features)}
    unusual = frozenset[_Features]()
    previous_reply = 0
    for reply in replies:
        for index, message in enumerate(features[previous_reply:reply], previous_reply):
            if message not in unusual and (any(message[2:]) or (index > 0 and message[0] == "system")):
                unusual |= {message}
        previous_reply = reply
        yield (
            has_tools,
            features[0],
            unusual,
            features[max(reply - 1, 0) : reply + 2],
            reply < last_indices.get("user", -1),
            reply < last_indices.get("system", -1),
        )


def _split_at_system_messages(messages: Sequence[Message], replies: list[int]) -> list[list[int]]:
    """Return the runs of replies that have no system message between them.

    Some templates move a late system message to the top. That changes the context of all earlier replies, so
    each run needs a rendering of its own.
    """
    system_counts = list(accumulate(message.role == "system" for message in messages))
    return [list(run) for _, run in groupby(replies, system_counts.__getitem__)]


def _merge_into_sequences(
    conversation: Conversation, replies: list[int], spans: list[ReplySpan]
) -> list[MaskedText]:
    """Put replies into one sequence for as long as each one's text continues the one before (step 6)."""
    sequences: list[MaskedText] = []
    for index, (text, start, end) in zip(replies, spans, strict=True):
        reply = conversation.messages[index]
        omissions.check_reply(reply, text[start:end])
        sequence = sequences[-1] if sequences else None
        if (
            sequence
            and sequence.spans[-1][1] <= start
            and (text is sequence.text or text.startswith(sequence.text[: sequence.spans[-1][1]]))
        ):
            sequence.text = text
        else:
            sequence = MaskedText(text, [])
            sequences.append(sequence)
        sequence.spans.append((start, end, reply.weight))
    return sequences
