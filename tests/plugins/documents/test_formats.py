"""Reading documents, and cutting them into passages."""

import io
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.plugin import Drop, Notes, Piece
from headrace.plugins.documents import word
from headrace.plugins.documents.blocks import Block, parse_outline
from headrace.plugins.documents.source import Documents
from headrace.plugins.retrieval.documents.cutting import cut_passages
from tests import tiny
from tests.plugins.documents import pages
from tests.support import real


def count(texts):
    return [len(ids) for ids in tiny._word_pieces()(list(texts), add_special_tokens=False)["input_ids"]]


def read(name, data, notes=None):
    piece = Piece(name, data.encode() if isinstance(data, str) else data)
    ((_, raw),) = Documents.read(piece, Notes() if notes is None else notes)
    return raw if isinstance(raw, Drop) else parse_outline(raw).blocks


def passages(name, data, limit=100):
    return cut_passages(read(name, data), count, limit, Notes())


def texts(name, data):
    return [passage.text for passage in passages(name, data)]


def test_a_page_gives_the_same_passages_in_every_format(page):
    expected = texts("markdown", pages.markdown())
    assert expected[1] == (
        "Kettle 7 manual > Cleaning & care\nDescale it once a month, or after 2 * 30 uses if the hardness is "
        "> 14 <dH>. 1. Unplug the kettle. 2. Fill it with vinegar and water. 3. Rinse it twice."
    )
    assert expected[-1] == "Kettle 7 manual > Sizes\nModel Volume Small 1.0 l Large 1.7 l"
    assert len(expected) > 10
    assert all(text.endswith(".") for text in expected[:-2])
    menus = "<header>Shop</header><nav><a href=a>Home</a></nav><p hidden>Secret</p><footer>Imprint</footer>"
    assert texts("html", pages.html(menus)) == expected
    assert texts("word", pages.word()) == expected
    assert texts("pdf", pages.pdf()) == expected
    page.set_content(pages.html())
    for tagged in (False, True):
        printed = page.pdf(format="A6", tagged=tagged, margin=dict.fromkeys(["top", "bottom"], "2cm"))
        assert texts("pdf", printed) == expected


def test_the_steps_of_a_word_file_count_on_past_other_paragraphs():
    import docx

    document, buffer = docx.Document(), io.BytesIO()
    for text, style in (("Open it.", "List Number"), ("Take care.", None), ("Close it.", "List Number")):
        document.add_paragraph(text, style)
    document.save(buffer)
    assert texts("word", buffer.getvalue()) == texts("markdown", "1. Open it.\n\n   Take care.\n2. Close it.")


def test_a_table_over_several_pages_has_its_head_once(page):
    table = "<table><thead><th>Part<th>Price</thead>" + "".join(f"<tr><td>Lid {n}<td>{n}0" for n in range(60))
    page.set_content(table)
    printed = page.pdf(format="A6", margin=dict.fromkeys(["top", "bottom"], "2cm"))
    assert texts("pdf", printed) == texts("html", table)


def test_a_passage_knows_its_line_page_or_paragraph():
    def position(name, data):
        return passages(name, data)[-1].position

    assert pages.markdown().splitlines()[position("markdown", pages.markdown()) - 1] == "| Model | Volume |"
    assert pages.html().splitlines()[position("html", pages.html()) - 1].startswith("<table>")
    assert (position("pdf", pages.pdf()), position("word", pages.word())) == (3, 15)
    assert read("text", "a\nb\n\n\nc\r\n") == [Block("a\nb", 0, 1), Block("c", 0, 5)]


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("markdown", "---\ntitle: 007\nid: 3\n---\nText", [("007", 1), ("Text", 0)]),
        ("markdown", "T\n=\n\n```\n# no\n  heading\n```", [("T", 1), ("# no\n  heading", 0)]),
        ("markdown", "Use <script> here.\n\nMore<br>text", [("Use <script> here.", 0), ("More text", 0)]),
        ("markdown", "<script>\n\n# A\n\n<Select>\n\nList<B>", [("<script>", 0), ("A", 1), ("List<B>", 0)]),
        ("markdown", "---\nA rule.\n\n---\n</body></html>\n\nB", [("A rule.", 0), ("B", 0)]),
        ("html", "<h2><button>Q?</button></h2><button>Copy</button></html>A", [("Q?", 2), ("A", 0)]),
        ("html", "<title>T</title><div>a<p>b</p>c</div>", [("T", 1), ("a", 0), ("b", 0), ("c", 0)]),
        ("html", "<div>Menu</div><main><h1><div>A</div>b<a>¶</a></h1>c</main>", [("A b", 1), ("c", 0)]),
        ("html", "<p>caf\xe9 cr\xe8me br\xfbl\xe9e".encode("cp1252"), [("café crème brûlée", 0)]),
        ("html cp1251", "<p>Привет".encode("cp1251"), [("Привет", 0)]),
        ("markdown", "# \ufb01ne\xadr".encode("utf-16"), [("finer", 1)]),
    ],
)
def test_markup_is_read_as_it_is_shown(name, data, expected):
    assert [(block.text, block.level) for block in read(name, data)] == expected


def test_files_that_cannot_be_read_are_counted_with_their_cause(search):
    pages.folder(search, 8, 4)
    locked = b"\xd0\xcf\x11\xe0" + "EncryptedPackage".encode("utf-16-le")
    files = {
        "scan.pdf": pages.scan(),
        "locked.pdf": pages.pdf(encrypt="secret"),
        "cut.pdf": pages.pdf()[:900],
    }
    files |= {"locked.docx": locked, "cut.docx": pages.word()[:900], "empty.html": "", "a.png": "x"}
    for name, data in (files | {"README.md": pages.markdown(), "same.docx": pages.word()}).items():
        search.write(f"manuals/{name}", data)
    assert {drop["record"].removeprefix("manuals/"): drop["reason"] for drop in search.drops()} == {
        "scan.pdf": "scanned document",
        "locked.pdf": "encrypted document",
        "locked.docx": "encrypted document",
        "cut.pdf": "broken document",
        "cut.docx": "broken document",
        "empty.html": "empty text",
        "same.docx": "duplicate",
    }
    search.write("questions.csv", "Question,Page\nWhy?,locked.pdf\nHow?,README.md\n")
    assert "questions.csv:2: locked.pdf was not read: encrypted document" in search.cli("prepare").err
    assert search.prepare()["notes"]["files that are not documents, skipped (.png)"] == 1


def test_a_word_file_that_unpacks_to_too_much_is_refused(monkeypatch):
    monkeypatch.setattr(word, "MAX_XML_BYTES", 1 << 20)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", " " * (2 << 20))
    assert "more than 1 MiB" in read("word", buffer.getvalue()).detail


def test_text_jobs_read_documents_and_other_sources_say_how(fresh):
    fresh.write("d/a.pdf", pages.pdf())
    (text,) = fresh.job(kind="text", seq_len=8192, sources=[{"path": "d", "use": "documents"}]).texts()[
        "train"
    ]
    assert "# Kettle 7 manual\n\nThe Kettle 7 boils" in text
    assert "Kettles Ltd" not in text
    assert "`use: documents` reads" in fresh.job(kind="text", sources=["d"]).refusal()


def test_a_real_page_loses_its_escapes_and_anchors():
    file = real("documents/aws-docs/amazon-forecast-developer-guide/API_TagResource.md")
    first, second, *_ = passages("markdown", file.read_bytes())
    assert (first.headings, first.position, second.headings[-1]) == (["TagResource"], 3, "Request Syntax")
    assert "\\" not in first.body


WORD = st.sampled_from(["a", "river.", "1.", "e.g.", "水流。", "x" * 90, "(end.)", "a-b/c" * 30]) | st.text(
    "ab. é", min_size=1
)
BLOCKS = st.lists(st.tuples(st.lists(WORD, min_size=1, max_size=40), st.integers(0, 4)), max_size=8)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(BLOCKS, st.integers(12, 80))
def test_passages_fit_and_hold_all_text_wherever_paragraphs_end(drawn, limit):
    blocks = [
        Block(" ".join(words), level, n) for n, (words, level) in enumerate(drawn) if "".join(words).strip()
    ]
    cut = cut_passages(blocks, count, limit, Notes())
    assert all(tokens <= limit for tokens in count([passage.text for passage in cut] or [""]))
    left = "".join("".join(passage.body for passage in cut).split())
    for block in (block for block in blocks if not block.level):
        _, found, left = left.partition("".join(block.text.split()))
        assert found
    shredded = [
        block._replace(text=text)
        for block in blocks
        for text in ([block.text] if block.level else block.text.split())
    ]
    assert cut_passages(shredded, count, limit, Notes()) == cut


MARKUP = st.lists(
    st.sampled_from(
        [*"#*`|>-[]\n\\ a1.", "<li>", "<ol start=x>", "</ol>", "<h2>", "<pre>", "<td>", "---\n", "&#0;"]
    )
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sampled_from(["markdown", "html", "text", "pdf", "word"]), MARKUP.map("".join) | st.binary())
def test_any_file_gives_blocks_with_text_or_a_cause(name, data):
    result = read(name, data)
    assert result.reason if isinstance(result, Drop) else all(block.text.strip() for block in result)
