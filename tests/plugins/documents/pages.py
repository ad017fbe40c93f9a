"""One model-written page in every format, and a folder of short ones."""

import io

from tests.plugins.retrieval.data import WORDS

FILLER = " ".join(
    f"The {a} valve needs a {b} washer, which you can order from the shop."
    for a in WORDS[:4]
    for b in WORDS[4:9]
)
PAGE = [
    ("h1", "Kettle 7 manual"),
    ("p", "The Kettle 7 boils a litre in 90 seconds. It's for indoor use only, e.g. in an office or a café."),
    ("h2", "Cleaning & care"),
    ("p", "Descale it once a month, or after 2 * 30 uses if the hardness is > 14 <dH>."),
    ("ol", ["Unplug the kettle.", "Fill it with vinegar and water.", "Rinse it twice."]),
    ("h3", "Spare parts"),
    ("p", FILLER),
    ("p", FILLER.replace("order", "get")),
    ("p", FILLER.replace("shop", "maker")),
    ("ul", ["A filter of fine mesh", "A lid with a spring"]),
    ("h2", "Sizes"),
    ("table", [["Model", "Volume"], ["Small", "1.0 l"], ["Large", "1.7 l"]]),
]


def markdown():
    def render(tag, value):
        if tag == "table":
            return "\n".join(f"| {' | '.join(row)} |" for row in [value[0], ["---"] * 2, *value[1:]])
        if tag in ("ol", "ul"):
            return "\n".join(f"{'1.' if tag == 'ol' else '+'} {item}" for item in value)
        text = value.replace("*", r"\*").replace("indoor use", "[**indoor** use](a.md)")
        return text if tag == "p" else f"{'#' * int(tag[1])} {text}<a name='x'></a>"

    return "\n\n".join(render(*block) for block in PAGE) + "\n"


def html(furniture=""):
    from html import escape

    def render(tag, value):
        if tag == "table":
            return "".join(f"<tr>{''.join(f'<td>{cell}' for cell in row)}" for row in value)
        return escape(value) if isinstance(value, str) else "".join(f"<li>{item}" for item in value)

    body = "\n".join(f"<{tag}>{render(tag, value)}</{tag}>" for tag, value in PAGE)
    return f"<!doctype html><meta charset=utf-8><title>Shop</title><script>a<b</script>{furniture}\n{body}"


def word():
    import docx

    document, buffer = docx.Document(), io.BytesIO()
    document.sections[0].header.paragraphs[0].text = "Confidential"
    for tag, value in PAGE:
        if tag == "table":
            for row, cells in zip(document.add_table(len(value), 2).rows, value, strict=True):
                row.cells[0].text, row.cells[1].text = cells
        elif tag in ("ol", "ul"):
            for item in value:
                document.add_paragraph(item, "List Number" if tag == "ol" else "List Bullet")
        elif tag == "p":
            document.add_paragraph(value)
        else:
            document.add_heading(value, int(tag[1]) - 1)  # level 0 is Word's `Title`
    document.save(buffer)
    return buffer.getvalue()


def pdf(**options):
    """Without tags, on small pages that have a running header and a number."""
    from html import escape

    from reportlab.lib.pagesizes import A5
    from reportlab.lib.styles import getSampleStyleSheet
    from reportlab.platypus import ListFlowable, Paragraph, SimpleDocTemplate, Table

    styles, buffer = getSampleStyleSheet(), io.BytesIO()

    def render(tag, value):
        if tag == "table":
            return Table(value)
        if tag in ("ol", "ul"):
            items = [Paragraph(item, styles["Normal"]) for item in value]
            marks = {"bulletFormat": "%s."} if tag == "ol" else {"bulletType": "bullet"}
            return ListFlowable(items, bulletFontSize=10, **marks)
        return Paragraph(escape(value), styles["BodyText" if tag == "p" else f"Heading{tag[1]}"])

    def decorate(canvas, document):
        canvas.drawString(40, A5[1] - 30, "Kettles Ltd")
        canvas.drawString(200, 25, f"Page {document.page}")

    template = SimpleDocTemplate(buffer, pagesize=A5, **options)
    template.build([render(*block) for block in PAGE], onFirstPage=decorate, onLaterPages=decorate)
    return buffer.getvalue()


def scan():
    from PIL import Image

    buffer = io.BytesIO()
    Image.new("RGB", (40, 40), "grey").save(buffer, "PDF")
    return buffer.getvalue()


def topic(n):
    return f"{WORDS[n % 14]} {WORDS[(n // 14 + 5) % 14]}"


def manual(n):
    return (
        f"# The {topic(n)} guide\n\nThis guide is about part{n} and how to look after it at home. "
        f"Every {topic(n)} lasts for many years if you keep it dry. Ask your dealer to open the case.\n\n"
        f"## Repairs to the lid\n\nA broken {topic(n)} goes back to depot{n} in its own box. "
        "We pay for the postage in the first two years after the sale. Keep the receipt in a safe place.\n"
    )


def folder(project, count=24, questions=12, **keys):
    """A job on `manuals/`, whose questions name their pages."""
    for n in range(count):
        project.write(f"manuals/{'ab'[n % 2]}/page{n}.md", manual(n))
    rows = (
        f"Where does a broken one go to reach depot{n}?,{'ab'[n % 2]}/page{n}.md\n" for n in range(questions)
    )
    project.write("questions.csv", "Question,Page\n" + "".join(rows))
    fields = {"query": "Question", "document": "Page"}
    sources = [
        {"path": "manuals/", "use": "documents"},
        {"path": "questions.csv", "role": "eval", "fields": fields},
    ]
    return project.job(**{"sources": sources, "train": {"steps": 3, "lr": 0.01}} | keys)
