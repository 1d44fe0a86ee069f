import csv
import io
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from codemode import Limits, Runtime, sync, tool

ROWS = [{"id": "007", "name": "Zoë, Jr", "sum": "1,5"}, {"id": "8", "name": "Bob", "sum": ""}]
CLEAN = 'id,name,sum\n007,"Zoë, Jr","1,5"\n8,Bob,\n'
SEMICOLONS = "id;name;sum\n007;Zoë, Jr;1,5\n8;Bob;\n"


@pytest.fixture
def call(run):
    def call(function, *arguments):
        result = run(f"{function}(...{json.dumps(arguments)})")
        return result.error.message if result.error else result.value

    return call


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        SEMICOLONS,
        SEMICOLONS.replace(";", "\t"),
        SEMICOLONS.replace(";", " | "),
        SEMICOLONS.replace("\n", ";\n"),
        "sep=;\r\n" + SEMICOLONS,
        "\n" + CLEAN.replace("\n", "\n,,\n \n"),
        "Sales\n" + CLEAN,
        "Sales,,\n,,\n" + CLEAN,
        "Sales, May\n" + SEMICOLONS,
        "Sales\nExported:,2024-05-01\n\n" + CLEAN,
        "# made by hand, in May, for us\n" + CLEAN + "# the end\n",
        'id, name, sum\n007, "Zoë, Jr", "1,5"\n8, Bob\n',
        f"```csv\n{CLEAN}```\n",
        "\xef\xbb\xbf" + CLEAN,
        "| id | name | sum |\r\n|:---|---|--:|\r\n| 007 | Zoë, Jr | 1,5 |\r\n|8|Bob||\r\n",
        " id  | name    | sum\n-----+---------+-----\n 007 | Zoë, Jr | 1,5\n 8   | Bob     |\n",
    ],
)
def test_csv_as_people_save_it_reads_like_a_clean_one(call, text):
    assert call("CSV.parse", text) == ROWS


@pytest.mark.parametrize(
    ("text", "options", "rows"),
    [
        ("", {}, []),
        ("a,b\n", {}, []),
        ("note\nx\ny; z\nw", {}, [{"note": "x"}, {"note": "y; z"}, {"note": "w"}]),
        ("#,n\n#1,x\n#2,", {}, [{"#": "#1", "n": "x"}, {"#": "#2", "n": ""}]),
        ("a,b\n# of users,\n# a note", {}, [{"a": "# of users", "b": ""}]),
        ("|a|b|\n|---|---|\n||---|", {}, [{"a": "", "b": "---"}]),
        (" a | b\n---+---\n   | 1", {}, [{"a": "", "b": "1"}]),
        (",a,a,a_2\n0,1,2,3", {}, [{"column_1": "0", "a": "1", "a_3": "2", "a_2": "3"}]),
        ('a,__proto__\n" x\r\n""y""",1', {}, [{"a": ' x\r\n"y"', "__proto__": "1"}]),
        ("a,b\n1,x;y;z", {"skipEmptyLines": True}, [{"a": "1", "b": "x;y;z"}]),
        ("t\n1,2\n\n3", {"header": False}, [["t"], ["1", "2"], ["3"]]),
        ("1: 2", {"header": ["a", "b"], "delimiter": ":", "trim": True}, [{"a": "1", "b": "2"}]),
        ("a,2024\n\nx,1\ny,2", {}, [{"a": "x", "2024": "1"}, {"a": "y", "2024": "2"}]),
        ("a, b\nx, n/a\ny, 2", {}, [{"a": "x", "b": "n/a"}, {"a": "y", "b": "2"}]),
        ("Stock\na,b\n1,2", {"skipLines": 1}, [{"a": "1", "b": "2"}]),
        ("sum\n1,5\n2,5", {"delimiter": "\0"}, [{"sum": "1,5"}, {"sum": "2,5"}]),
    ],
)
def test_csv_loses_nothing(call, text, options, rows):
    assert call("CSV.parse", text, options) == rows


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
CHAIN = "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(300))
WIDE_ENTITY = f'<!DOCTYPE a [<!ENTITY e "{"x" * 20_000}">]><a>{"&e;" * 5000}</a>'


@pytest.mark.parametrize(
    ("function", "arguments", "cause"),
    [
        ("CSV.parse", ["a,b\n1,2\n3,4,5"], "line 3 has 3 fields, but the header has 2"),
        ("CSV.parse", ['a,b\n1,"2\n3,4'], "line 2 has a quote that is never closed"),
        ("CSV.parse", ["sum\n1,5\n2,5"], "line 1 has one field and line 2 has 2"),
        ("CSV.parse", ["full name\nLee, Al\nWu, Bo"], "If it names the only column"),
        ("CSV.parse", ["a;b,c\n1;2,3"], 'could be "," or ";"'),
        ("CSV.parse", ["a\0,\0b\0"], "UTF-16"),
        ("CSV.parse", ["a", {"dynamicTyping": True}], "convert them with Number()"),
        ("CSV.parse", [{"content": []}], "not an object with the keys content"),
        ("((t) => CSV.parse(Buffer.from(t, 'latin1')))", ["é"], "not UTF-8"),
        ("CSV.stringify", [[1]], "an array of rows"),
        ("YAML.parse", ["a:\n\tb: 1"], "not tabs"),
        ("YAML.parse", ["a: 1\nb: 2\na: 3"], 'line 3, column 1: the key "a" is there twice'),
        ("YAML.parse", ["a: 1\n---\nb: 2"], "YAML.parseAll"),
        ("YAML.parse", ["a: {{ name }}"], "Quote text"),
        ("YAML.parse", ["a: \0"], "control characters"),
        ("YAML.parse", ["é: 1\nb: \x1b[0m"], "line 2: unacceptable character #x001b"),
        ("YAML.parse", ['{\n\t"a": "\\q"}'], "unknown escape character. The line is"),
        ("YAML.parse", ["&a [*a]"], "*a names no anchor"),
        pytest.param("YAML.parse", [BOMB], "aliases expand to over 10,000,000", id="aliases"),
        pytest.param("YAML.parse", [CHAIN], "nested over 200", id="deep aliases"),
        pytest.param("YAML.parse", ["- " * 5000], "nested over 200", id="deep YAML"),
        ("XML.parse", ["\n<a>\n<b></a>"], "line 3, column 6: mismatched tag"),
        ("XML.parse", ["<a>R&D</a>"], "write & as &amp;"),
        ("XML.parse", ['<!DOCTYPE a [<!ENTITY e SYSTEM "e.txt">]><a>&e;</a>'], "never read"),
        ("XML.parse", ['<!DOCTYPE a SYSTEM "a.dtd"><a>&e;</a>'], "never read"),
        ("XML.parse", ['<!DOCTYPE a [<!ENTITY e "x"><!ENTITY f "&e;&e;">]><a/>'], "to another"),
        pytest.param("XML.parse", [WIDE_ENTITY], "over 100 times", id="entities"),
        pytest.param("XML.parse", ["<a>" * 5000], "nested over 200", id="deep XML"),
        ("HTML.select", ["<p>", "p:contains(x)"], "is no CSS selector"),
        ("HTML.parse", ["<p>"], "Use HTML.select"),
    ],
)
def test_a_bad_document_names_its_cause(call, function, arguments, cause):
    assert cause in call(function, *arguments)


@pytest.mark.parametrize(
    ("source", "hint"),
    [
        ("Papa.parse('')", "CSV.parse(text)"),
        ("new DOMParser()", "HTML.select(html, css)"),
        ("yaml.load('')", "YAML.parse(text)"),
        ("new XMLParser()", "XML.parse(text)"),
        ("require('js-yaml')", "YAML.parse"),
        ("import Papa from 'papaparse'", "CSV, YAML, XML and HTML are globals"),
    ],
)
def test_a_library_s_name_leads_to_the_global(run, source, hint):
    assert hint in run(source).text


@pytest.mark.parametrize("title", ["Sales, May", "Account,123\n", "Made:,me\nFor:,you\n,"])
def test_a_title_as_wide_as_the_header_is_not_taken_for_it(run, title):
    cell = f"CSV.parse(`{title}\ncity,total\nOslo,5`, OPTIONS)"
    lines = title.count("\n") + 1
    assert f"{{skipLines: {lines}}}" in run(cell.replace("OPTIONS", "{}")).error.message
    rows = run(cell.replace("OPTIONS", f"{{skipLines: {lines}}}")).value
    assert rows == [{"city": "Oslo", "total": "5"}]


def test_yaml_has_the_values_of_version_1_2(call, run):
    text = """\ufeff%YAML 1.2
---
words: [no, on, 1:30, 2024-01-02, 1_000, "1", !!str 2, "\\0n1"]
values: [010, 0o10, 0x1F, 1e3, -.5, ~, TRUE, !!float 1]
1.10: a
1.1: b
base: &base {x: 1, y: 1}
merged: {y: 2, <<: [*base, {x: 3, z: 3}], "<<": 4}
tagged: [!Ref x, !!python/name:os.getcwd ""]
lines: |\r
  a\r
  b\r
---
"""
    assert call("YAML.parse", text) == {
        "words": ["no", "on", "1:30", "2024-01-02", "1_000", "1", "2", "\0n1"],
        "values": [10, 8, 31, 1000, -0.5, None, True, 1],
        "1.10": "a",
        "1.1": "b",
        "base": {"x": 1, "y": 1},
        "merged": {"x": 1, "y": 2, "z": 3, "<<": 4},
        "tagged": [{"!Ref": "x"}, ""],
        "lines": "a\nb\n",
    }
    exact = run("YAML.parse('[9007199254740993, -.inf, .nan]').map(String)")
    assert exact.value == ["9007199254740993", "-Infinity", "NaN"]
    assert call("YAML.parseAll", "---\na: 1\n---\n# none\n---\nnull") == [{"a": 1}, None]


def test_yaml_that_is_read_and_written_keeps_its_tags_and_values(run):
    text = "a: !Ref 'x'\nb: !GetAtt\n- c\nd: !If\n  e: !Sub \"1\"\nf: -.inf\n'!g': 1\n"
    assert run(f"YAML.stringify(YAML.parse({json.dumps(text)}))").value == text


def test_yaml_is_written_of_maps_and_sets(run):
    assert run("YAML.stringify(new Map([['b', new Set([1])], [2, 2n]]))").value == (
        'b:\n- 1\n"2": 2\n'
    )


def test_xml_keeps_the_spaces_that_it_is_told_to(call):
    text = '<p><t xml:space="preserve">a </t><t xml:space="preserve"> </t><t> b </t></p>'
    kept = [{"@xml:space": "preserve", "#text": spaced} for spaced in ("a ", " ")]
    assert call("XML.parse", text) == {"p": {"t": [*kept, "b"]}}


def test_xml_becomes_plain_objects(call):
    text = """
        <?xml version="1.0" encoding="ISO-8859-1"?>
        <!DOCTYPE feed [<!ENTITY us "A &amp; B">]>
        <feed xmlns:dc="urn:dc"><!-- no text -->
            <dc:by>&us;</dc:by> <n>007</n> <n/> <one id="é"><![CDATA[<x>]]></one>
            <p>Hello <b>big</b> world</p>
        </feed>"""
    assert call("XML.parse", text, {"arrays": ["one"]})["feed"] == {
        "@xmlns:dc": "urn:dc",
        "dc:by": "A & B",
        "n": ["007", ""],
        "one": [{"@id": "é", "#text": "<x>"}],
        "p": {"b": "big", "#text": "Hello big world"},
    }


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


TEXT = st.text('ab1 ,;|\t"\r\n#é:-.eE')


@settings(max_examples=40)
@given(st.lists(st.fixed_dictionaries({"id": st.just("007"), "a b": TEXT, "c": TEXT}), min_size=1))
def test_csv_that_a_cell_writes_reads_back(run, rows):
    cell = f"const t = CSV.stringify({json.dumps(rows)}); [t, CSV.parse(t)]"
    text, parsed = run(cell).value
    assert parsed == list(csv.DictReader(io.StringIO(text, newline=""))) == rows


@settings(max_examples=25)
@given(st.dictionaries(TEXT, st.lists(TEXT | st.sampled_from(["no", "1e3", "089", "<<", 1, None]))))
def test_yaml_that_a_cell_writes_reads_back_in_both_versions(run, value):
    text, parsed = run(f"const t = YAML.stringify({json.dumps(value)}); [t, YAML.parse(t)]").value
    assert parsed == yaml.safe_load(text) == value


@pytest.mark.parametrize(
    ("limits", "cell", "kind"),
    [
        (Limits(cpu_seconds=0.2), r"CSV.parse('a,b\n' + '1,2\n'.repeat(3e6))", "timeout"),
        (Limits(memory_bytes=8 << 20), "HTML.select('<p>'.repeat(3e5), 'a')", "memory"),
    ],
)
def test_a_parser_is_held_to_the_cell_s_limits(limits, cell, kind):
    with sync.Runtime(limits=limits) as runtime:
        assert runtime.run(cell).error.kind == kind


@pytest.mark.anyio
@pytest.mark.parametrize("isolation", ["best", "spawn"])
async def test_a_cell_that_parsed_documents_resumes(isolation):
    @tool(approval=True)
    def send(parts: list) -> list:
        return parts

    cell = r"""await tools.send({parts: [
        CSV.parse("a\n1"), YAML.parse("a: 1"), XML.parse("<a/>"), HTML.text("<p>a")]})"""
    async with Runtime([send], isolation=isolation) as runtime, runtime.session() as session:
        paused = await session.exec(cell)
        result = await session.resume(paused.cell_id, approve=[paused.approvals[0].id])
    assert result.value == [[{"a": "1"}], {"a": 1}, {"a": ""}, "a"]
