import json

import pytest

PAGE = """<!doctype html><title>Shop</title><style>p {}</style><h1>Tea  <i>&amp;</i>\n cake</h1>
<script type=data>{"a":  "<p>"}</script><!-- <p>no</p> --><p>One<br>t<b>w</b>o&nbsp;2<p hidden-x>3
<table><tr><th><th>Price<tr><td><div>Tea</div><td><a href="/t?a=1&amp;b">2</a></table>
<pre> a\n\n  b</pre>"""


def test_html_is_read_as_a_browser_shows_it(call, run):
    assert call("HTML.text", PAGE) == "Tea & cake\nOne\ntwo 2\n3\n\tPrice\nTea\t2\n a\n\n  b"
    assert call("HTML.select", PAGE, "a, [hidden-x], td > a, script, title") == [
        {"text": "Shop", "attributes": {}},
        {"text": '{"a":  "<p>"}', "attributes": {"type": "data"}},
        {"text": "3", "attributes": {"hidden-x": ""}},
        {"text": "2", "attributes": {"href": "/t?a=1&b"}},
    ]
    cells = (
        f"HTML.select({json.dumps(PAGE)}, 'tr').map(r => HTML.select(r, 'td, th').map(c => c.text))"
    )
    assert run(cells).value == [["", "Price"], ["Tea", "2"]]


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("a<p hidden>b</p><i style='color: red; DISPLAY : none !important'>c</i>", "a"),
        ("<dialog>a</dialog><p style='visibility:hidden'>b<i style='visibility:visible'>c", "c"),
        ("<body hidden><i aria-hidden=true>a</i><i hidden style='display:block'>b", "a\nb"),
        (
            "10<sup>6</sup> 10<sup><i>-3</i></sup> 2<sup>n</sup> $24<sup>50</sup>7",
            "10^6 10^-3 2^n $24^50 7",
        ),
        ("1<sup>st</sup> H<sub>2</sub>O 101<sub>2</sub> 5<sup>[1]</sup>", "1st H2O 101_2 5[1]"),
        ("<del>20</del>15 1<b>0</b>", "20 15 10"),
        ("<tr><td rowspan=2>a<td colspan=2>b<td>c<tr><td>d<td>e<td>f", "a\tb\t\tc\n\td\te\tf"),
        ("<tr><td>a<td rowspan=0>b<td>c<tr><td>d<td>e", "a\tb\tc\nd\t\te"),
        ("<tr><td hidden>a<td>b<br>c<td style='visibility:hidden'>d<td><p>e<p>f", "b c\t\te f"),
        ("<tr><td><p>a<p>b<tr><td><h1>c</h1>d<td>e", "a\nb\nc\nd\te"),
    ],
)
def test_text_keeps_the_meaning_of_what_is_shown(call, html, text):
    assert call("HTML.text", html) == text


@pytest.mark.parametrize(
    ("rows", "records"),
    [
        (
            "<tr><th>Team<th>Name<tr><td rowspan=2>Red<td>Ann<tr><td>Bo<tr hidden><td>x<tr><td>007",
            [
                {"Team": "Red", "Name": "Ann"},
                {"Team": "Red", "Name": "Bo"},
                {"Team": "007", "Name": ""},
            ],
        ),
        (
            "<tr><th colspan=3>Title<tr><th rowspan=2>k<th colspan=2>Q1"
            "<tr><th>a<th>b<tr><th>x<td>1<td>2",
            [{"k": "x", "Q1 a": "1", "Q1 b": "2"}],
        ),
        (
            "<tfoot><tr><td colspan=99>all<thead><tr><td><td>n<tbody><tr><td>a<br>b<td>1",
            [{"column_1": "a\nb", "n": "1"}, {"column_1": "all", "n": "all"}],
        ),
        ("<tr><th>Born<td>1815", [{"column_1": "Born", "column_2": "1815"}]),
        ("<tr><th>a<th>a<tr><td>1<td>2", [{"a": "1", "a_2": "2"}]),
        ("<tr><th>a", []),
    ],
)
def test_a_table_becomes_records(call, rows, records):
    assert call("HTML.tables", f"<div hidden><table></table></div><table>{rows}") == [records]


def test_a_match_inside_another_has_its_own_text_and_markup(run):
    page = "<div>😀 <div> a<div></div><b>b</b> </div>c</div><div hidden>d"
    cell = f"const page = {json.dumps(page)}; const all = () => HTML.select(page, 'div');"
    matches = run(f"{cell} all(); all().map((m) => [m.text, m.html, HTML.text(m)])").value
    assert [(text, html) for text, html, again in matches if again == text] == [
        ("😀\na\nb\nc", page.removesuffix("<div hidden>d")),
        ("a\nb", "<div> a<div></div><b>b</b> </div>"),
        ("", "<div></div>"),
        ("d", '<div hidden="">d</div>'),
    ]


@pytest.mark.parametrize(
    ("css", "texts"),
    [
        ("p > :nth-child(n + 4)", "45"),
        ("p > :nth-child(ODD)", "135"),
        ("p > :not(:nth-last-child(-n+2))", "123"),
        ("i:nth-of-type(2), b:nth-last-of-type(1)", "34"),
        ("[title=':nth-child(2)']", "1"),
    ],
)
def test_places_among_siblings(call, css, texts):
    page = "<p><i title=':nth-child(2)'>1</i><b>2</b><i>3</i><b>4</b><i>5</i>"
    matches = call("HTML.select", page, css)
    assert "".join(match["text"] for match in matches) == texts
    assert {name for match in matches for name in match["attributes"]} <= {"title"}


def test_rows_that_nest_by_mistake_fit_in_memory(run):
    cell = "HTML.select('<div class=r><a href=x>item</a>'.repeat(3000), 'div.r').at(-2).text"
    assert run(cell).value == "item\nitem"
