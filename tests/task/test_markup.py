import html
import random

import numpy as np
import pytest
from tiny import coded, tagged, wrap

from batchicl import analysis
from batchicl.task.markup import show, without_markup
from batchicl.task.spec import TaskSpec
from batchicl.task.task import Task

OUTLOOK = """<!DOCTYPE html>
<html xmlns:o="urn:schemas-microsoft-com:office:office"><head><meta charset=utf-8><title>Re: hello</title>
<style><!-- p.MsoNormal {{margin:0cm}} --></style><!--[if gte mso 9]><xml><o:shapedefaults v:ext="edit" /></xml>
<![endif]--></head>
<body lang=EN-GB link="#0563C1"><div style="display:none">Preview</div><div class=WordSection1>
<p class=MsoNormal><![if !supportLists]><span style='font-family:"Calibri"'>{}<o:p></o:p></span><![endif]></p>
<p class=MsoNormal><o:p>&nbsp;</o:p></p></div><script>if (a<b) go("</p>")</script></body></html>"""
WRAPPERS = [OUTLOOK, '<div dir="ltr"><p><span style="color:#1f497d">{}&nbsp;</span></p></div>', "<P>{}", "{}<br />"]


def wrapped(texts):
    return [WRAPPERS[row % len(WRAPPERS)].format(html.escape(text)) for row, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("Tom &amp; Jerry", "Tom & Jerry"),
        ("I&#39;m at the caf&eacute;, or cafe&#x301;", "I'm at the café, or café"),
        ("&lt;p&gt;Tom &amp;amp; Jerry&lt;/p&gt;", "Tom & Jerry"),
        ("Great.<br /><br />Then it broke.", "Great.\n\nThen it broke."),
        ("Hello, <BR>\nit is late", "Hello,\nit is late"),
        ("Hello,\nit <b>never</b> came.", "Hello,\nit never came."),
        ('See <a href="/a?b=1&c=2" title="a > b">my order</a> please', "See my order please"),
        ("<p>It came\n  late.</p>\n<p>&nbsp;</p>\n<p>Ann</p>", "It came late.\n\nAnn"),
        ("<div>One</div><div><br></div><div>Two</div>", "One\n\nTwo"),
        ("<ul><li>One<li>Two</ul>", "One\nTwo"),
        ("<table><tr><td>Total</td><td>5</td></tr><tr><td>Tax</td><td>1</td></tr></table>", "Total 5\nTax 1"),
        ("Hi,<br>my HTML export fails", "Hi,\nmy HTML export fails"),
        ("<p>in&shy;voice&#8203; <b> due</b></p>", "invoice due"),
        ("<pre>a\n  b</pre>", "a\n  b"),
        ("<p>Ask <ann@example.com> if a < b <3</p>", "Ask <ann@example.com> if a < b <3"),
        ("<p>A List<String> at x.com/?a=1&copy=2 &notes;</p>", "A List<String> at x.com/?a=1&copy=2 &notes;"),
        ('<div class="a">It was cut <span style="col', "It was cut"),
        ("Subject: Late\n\n<html><body><p>Where is it?</p></body></html>", "Subject: Late\n\nWhere is it?"),
        ("<html><head><title>A</title><body>Hello</body></html>", "Hello"),
        ("<p>Hello</p><!-- sent by a robot -->", "Hello"),
        ("<div><br></div>", ""),
        ('<img src="a.png">', ""),
        ("&nbsp;", ""),
    ],
)
def test_html_is_read_as_the_text_that_it_shows(source, shown):
    assert without_markup((source,)) == (shown,)


@pytest.mark.parametrize(
    "text",
    [
        "How do I centre a <div>?",
        "<div> is not centred",
        "Why has <div></div> no height?",
        'Why is <div class="a">this</div> not centred?',
        "<div></div> has no height",
        "Two  spaces stay.",
        "Put a <span> in a <p>",
        "Should I write <br> or <br/>?",
        "Is <b>this</b> valid HTML?",
        "I wrote `<b>bold</b>` there",
        "How do I stop <script>alert(1)</script> from running?",
        "I forgot the </div> again",
        "What does &nbsp; mean?",
        "Convert & to &amp; in Java",
        "a < b and c > d",
        "if a<b and c>d",
        "Ann <ann@example.com> wrote",
        "List<String>, Vec<U>, Box<P> and List<Button>",
        "I <3 AT&T; really <3",
        "x.com/?a=1&copy=2",
        "<order><title>Tea</title></order>",
        "Dear <name>, see <https://example.com>",
    ],
)
def test_a_text_that_mentions_markup_stays_as_it_is_also_when_it_is_wrapped(text):
    assert without_markup((text,)) == (text,)
    assert [show(source).text for source in wrapped([text] * 3)] == [text] * 3


def test_any_soup_of_markup_keeps_its_offsets_in_order_and_reads_the_same_twice():
    tags = ["<p>", "</p>", "<b>", "</b>", "<br>", "<td>", "<pre>", "<style>", "</style>", "<!--", "-->", "<![x]>"]
    parts = [*tags, "<a", "b='", '"', "<", ">", "&amp;", "&#0;", "&", "ab", "é"]
    chance = random.Random(0)
    for _ in range(2_000):
        source = "".join(chance.choices([*parts, " ", "\n", "&nbsp;"], k=chance.randrange(12)))
        text, starts, ends = show(source)
        assert list(starts) == sorted(starts) and list(ends) == sorted(ends) and show(text).text == text
        for character, start, end in zip(text, starts, ends, strict=True):
            assert character.isspace() or source[start] == "&" or source[start:end] == character


@pytest.mark.parametrize("aggregator", ["reader", "mean"])
def test_wrapped_texts_get_exactly_the_answers_of_plain_ones(aggregator):
    (texts, labels), queries = coded(9), coded(24, start=100)[0]
    extras = {"unlabelled": queries, "off_topic": ["Any jobs?", "Rain & sun"]} if aggregator == "reader" else {}
    plain = wrap(aggregator=aggregator).fit(texts, labels, **extras)
    marked = wrap(aggregator=aggregator).fit(wrapped(texts), labels, **{k: wrapped(v) for k, v in extras.items()})
    assert np.array_equal(marked.predict_proba(wrapped(queries + texts)), plain.predict_proba(queries + texts))
    assert [example.text for example in marked.examples_] == wrapped(texts)
    assert marked.suggest(wrapped(queries + texts), 6) == plain.suggest(queries + texts, 6)
    assert marked.suggest(wrapped(queries), 3, like="login") == plain.suggest(queries, 3, like="login")
    assert len(marked.add_examples(texts[:1], ["login"]).examples_) == len(texts)


def test_the_limit_on_length_is_for_the_shown_text():
    model = wrap().fit(*coded(6))
    mail = f'<p>my invoice<img src="data:image/png;base64,{"A" * 200_000}"></p>'
    assert np.array_equal(model.predict_proba([mail]), model.predict_proba(["my invoice"]))


def test_students_and_summaries_read_the_shown_text():
    model, texts = wrap(aggregator="reader").fit(*coded(9, start=900)), coded(66)[0]
    plain, marked = model.distill(texts), model.distill(wrapped(texts))
    assert np.array_equal(marked.predict_proba(wrapped(texts)), plain.predict_proba(texts))
    assert marked.add_examples(wrapped(texts[:1]), ["login"]).predict(texts[:1])[0] == "login"
    for source in (plain, wrap(aggregator="reader")):
        ours, theirs = (analysis.summarise(source, rows) for rows in (wrapped(texts), texts))
        assert ours.shares.equals(theirs.shares) and ours.unfamiliar == theirs.unfamiliar


def test_spans_are_learned_and_found_in_the_shown_text_and_count_in_the_source():
    (texts, spans), queries = tagged(12), tagged(4, start=50)[0]
    sources = wrapped(texts)
    moved = [
        [span | {edge: span[edge] + source.index(text) for edge in ("start", "end")} for span in row]
        for text, source, row in zip(texts, sources, spans, strict=True)
    ]
    expected = wrap(aggregator="auto").fit(texts, spans).extract(queries)
    model = wrap(aggregator="auto").fit(sources, moved)
    assert [example.label for example in model.examples_] == moved and any(expected)
    for text, source, found, wanted in zip(
        queries, wrapped(queries), model.extract(wrapped(queries)), expected, strict=True
    ):
        assert found == [span | {edge: span[edge] + source.index(text) for edge in ("start", "end")} for span in wanted]


def test_copied_fields_have_the_shown_value_and_the_offsets_of_the_source():
    names = [f"Ann & Co{letter}" for letter in "abcdefghijkl"]
    texts = [(f"Order {row}", f"Bill {name} now") for row, name in enumerate(names)]
    sources = [(f"<b>{subject}</b>", f"<p>{html.escape(body)}</p>") for subject, body in texts]
    model = wrap(aggregator="auto").fit(sources, [{"firm": name} for name in names])
    assert model.generate([sources[0], texts[0]]) == [{"firm": "Ann & Coa"}] * 2
    ((span,),) = model.extract(sources[:1])
    assert "\n".join(sources[0])[span["start"] : span["end"]] == span["text"] == "Ann &amp; Coa"


LINKS = ['<a href="a.com">One</a>', '<a href="b.org">Two</a>']


@pytest.mark.parametrize(
    ("texts", "labels", "kind", "is_kept"),
    [
        (LINKS, [[(9, 14, "link")]] * 2, "spans", True),
        (LINKS, [[(16, 19, "title")]] * 2, "spans", False),
        (LINKS, [{"link": "a.com"}, {"link": "b.org"}], "generation", True),
        (LINKS, [{"title": "One"}, {"title": "Two"}], "generation", False),
        (LINKS, ["[One](a.com)", "[Two](b.org)"], "generation", True),
        (["hot", "wet"], ["<b>hot</b>", "<b>wet</b>"], "generation", True),
        (["hot", "wet"], ["cold", "dry"], "generation", False),
        (["<p>hot</p>", "<p>wet</p>"], ["cold", "dry"], "generation", False),
    ],
)
def test_markup_is_kept_where_the_examples_show_that_it_is_the_content(texts, labels, kind, is_kept):
    support = Task.parse(texts, labels, TaskSpec(kind)).as_support()
    assert support.shared.without((LINKS[0],)) == (LINKS[0] if is_kept else "One",)
