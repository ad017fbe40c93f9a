"""The text kind."""

from pydantic import Field, field_validator

from headrace.plugin import Guess, Invalid, Notes, Peek, Settings, Tokenized
from headrace.plugins.fields import as_record, check_fields, keys_of
from headrace.plugins.guessing import SMALL_LANGUAGE_MODEL, likely_fields, likely_split, parsed, unused_keys
from headrace.plugins.language.documents import TEXT_KEYS, Document, frame, parse_document
from headrace.plugins.language.kind import LanguageKind


class TextOptions(Settings):
    fields: dict[str, str] = Field(default_factory=dict)
    """Maps the names that the kind knows to your own keys, as in `{prompt: question, completion:
    answers.text.0}`."""

    @field_validator("fields")
    @classmethod
    def _known(cls, fields: dict[str, str]) -> dict[str, str]:
        return check_fields(fields, ["text"])


class Text(LanguageKind[Document, Document]):
    """Documents. Every token after the first is trained."""

    Options = TextOptions
    record_type = sample_type = Document

    @classmethod
    def parse(cls, raw: object, options: TextOptions, notes: Notes) -> Document:
        record = as_record(raw, options.fields, notes)
        if not any(key in record for key in TEXT_KEYS):
            advice = "Name the text with `fields: {text: KEY}`, or use `kind: chat`"
            raise Invalid("unknown layout", f"{keys_of(record)}. {advice}")
        return parse_document(record)

    @classmethod
    def recognise(cls, peek: Peek) -> Guess | None:
        if parsed(cls, peek):
            return Guess(1, SMALL_LANGUAGE_MODEL, likely_split(peek))
        fields = likely_fields(peek, text=("body", "document", "article", "story", "passage", "sentence"))
        if fields and parsed(cls, peek, fields=fields):
            return Guess(1, SMALL_LANGUAGE_MODEL, {"fields": fields}, remark=unused_keys(peek, fields))
        return None

    @classmethod
    def prose(cls, record: Document, notes: Notes) -> str:
        return record.text

    def convert(self, record: Document, notes: Notes) -> list[Document]:
        return [self.escaped(record, notes)]

    def tokenize(self, samples: list[Document], notes: Notes, *, exact: bool) -> Tokenized:
        encoded = self.encode([sample.text for sample in samples], exact=exact)
        sequences = frame(encoded, list(range(len(samples))), self.encoder.vocabulary, self.capacity, notes)
        return sequences.tokenized({}, encoded.suspect)
