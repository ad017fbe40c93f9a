"""The `text` kind, which is also a base class for kinds that turn their records into plain text."""

from pydantic import Field, field_validator

from headrace.plugin import Guess, Invalid, Notes, Peek, Settings, Tokenized
from headrace.plugins.documents.blocks import parse_outline
from headrace.plugins.fields import RawRecord, check_fields, read_group
from headrace.plugins.guessing import (
    LANGUAGE_LR,
    SMALL_LANGUAGE_MODEL,
    describe_unused_keys,
    describe_unused_labels,
    guess_fields,
    guess_split_by,
    try_parse,
)
from headrace.plugins.language.documents import TEXT_KEYS, Document, documents_to_sequences, parse_document
from headrace.plugins.language.kind import LanguageKind


class TextOptions(Settings):
    """The keys that each text source may set."""

    fields: dict[str, str] = Field(default_factory=dict)
    """Maps `text` to the key that holds it in your records, as in `{text: body}`. `group` names the key that
    keeps records [in one split](held-out.md#topics)."""

    @field_validator("fields")
    @classmethod
    def _check_fields(cls, fields: dict[str, str]) -> dict[str, str]:
        return check_fields(fields, ["text"])


class Text(LanguageKind[Document, Document]):
    """Plain text documents. Trains on every token after the first.

    A document gets the tokenizer's BOS token, if it adds one, and ends with EOS. Text that spells a special
    token is encoded as ordinary text. A document longer than `seq_len` is split into sequences that overlap
    by one token, so that every target is trained once. The objective is `next_token`.

    To train on other records as text, subclass this and override `parse`, which is the only stable member:

        class Articles(Text):
            @classmethod
            def parse(cls, raw, options, notes):
                if not isinstance(raw, dict) or not {"title", "body"} <= raw.keys():
                    raise Invalid("not an article")
                return Document(raw["title"] + ": " + raw["body"])

    The subclass inherits tokenizing, packing, `inspect` and `generate`. Deduplication, decontamination and
    the held-out split use the document's text, and augmenters of `Document` apply. To add source options,
    derive `Options` from `Text.Options`, since its `fields` is read after parsing.

    examples/plugin/headrace_tables.py has a complete example.
    """

    Options = TextOptions
    record_type = sample_type = Document

    @classmethod
    def parse(cls, raw: object, options: TextOptions, notes: Notes) -> Document:
        """Return the document in one raw record, which is under `text` or `content` once `fields` is applied.

        An override gets the record as the source or converter gave it, so it may be of any type. Raise
        `Invalid` for a malformed record, which counts towards `max_invalid`, and `Drop` to leave out a
        well-formed one. Count anything else that the user should know with `notes["what happened"] += 1`.
        Results are cached, so they must depend only on `raw` and `options`.
        """
        if outline := parse_outline(raw):
            return Document(outline.to_text())
        with RawRecord(raw, options.fields, notes) as record:
            if record.keys().isdisjoint(TEXT_KEYS):
                advice = "Name the text with `fields: {text: KEY}`, or use `kind: chat`"
                raise Invalid("unknown layout", f"{record.describe()}. {advice}")
            return parse_document(record)

    @classmethod
    def named_group(cls, raw: object, options: TextOptions, notes: Notes) -> bytes | None:
        return read_group(raw, options.fields, notes)

    @classmethod
    def recognise(cls, peek: Peek) -> Guess | None:
        """Try the records as they are, and then with other usual names for the text."""
        if try_parse(cls, peek):
            return Guess(
                1,
                SMALL_LANGUAGE_MODEL,
                guess_split_by(peek),
                remark=describe_unused_labels(peek),
                lr=LANGUAGE_LR,
            )
        fields = guess_fields(peek, text=("body", "document", "article", "story", "passage", "sentence"))
        if fields and try_parse(cls, peek, fields=fields):
            remark = f"{describe_unused_keys(peek, fields)} {describe_unused_labels(peek)}".strip()
            return Guess(1, SMALL_LANGUAGE_MODEL, {"fields": fields}, remark=remark, lr=LANGUAGE_LR)
        return None

    @classmethod
    def prose(cls, record: Document, notes: Notes) -> str:
        return record.text

    def convert(self, record: Document, notes: Notes) -> list[Document]:
        return [self.escape_document(record, notes)]

    def tokenize(self, samples: list[Document], notes: Notes, *, exact: bool) -> Tokenized:
        encoded = self.encode([sample.text for sample in samples], exact=exact)
        sequences = documents_to_sequences(
            encoded, list(range(len(samples))), self.encoder.vocabulary, self.capacity, notes
        )
        return sequences.to_tokenized({}, encoded.has_mismatch)
