import pytest

from codemode import Limits, Runtime, sync, tool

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
        ("CSV.parse", ["a", {"totals": True}], 'must be "keep" or "drop"'),
        ("((v) => CSV.stringify([[Promise.resolve(v)]]))", [1], "await it first"),
        ("CSV.stringify", [[1]], "an array of rows"),
        ("YAML.parse", ["a:\n\tb: 1"], "not tabs"),
        ("YAML.parse", ["a: 1\nb: 2\na: 3"], 'line 3, column 1: the key "a" is there twice'),
        ("YAML.parse", ["a: 1\n---\nb: 2"], "YAML.parseAll"),
        ("YAML.parse", ["a: {{ name }}"], "Quote text"),
        ("YAML.parse", ["a: \0"], "control characters"),
        ("YAML.parse", ["é: 1\nb: \x1b[0m"], "line 2, column 4: YAML does not allow control"),
        ("YAML.parse", ['a: "\\q"'], "unknown character 'q' after"),
        ("YAML.parse", ["-\t- a"], "not tabs"),
        ("YAML.parse", ["a:\xa01\nb: 2"], "no-break space"),
        ("YAML.parse", ["a: [1,\nb: 2"], "line 2"),
        ("YAML.parse", ["a: !!int x"], 'line 1, column 1: "x" is no !!int'),
        ("YAML.parse", ["a: [!t !t !t !t !t [b]]"], "line 1"),
        ("YAML.parse", ["&a [*a]"], "*a names no anchor"),
        pytest.param("YAML.parse", [BOMB], "aliases stand for over 1,000,000", id="aliases"),
        pytest.param("YAML.parse", [CHAIN], "nested over 200", id="deep aliases"),
        pytest.param("YAML.parse", ["- " * 5000], "nested over 200", id="deep YAML"),
        ("XML.parse", ["\n<a>\n<b></a>"], "line 3, column 6: mismatched tag"),
        ("XML.parse", ["<a>R&D</a>"], "write & as &amp;"),
        ("XML.parse", ['<!DOCTYPE a [<!ENTITY e SYSTEM "e.txt">]><a>&e;</a>'], "never read"),
        ("XML.parse", ['<!DOCTYPE a SYSTEM "a.dtd"><a>&e;</a>'], "never read"),
        ("XML.parse", ['<!DOCTYPE a SYSTEM "a.dtd"><a t="&e;"/>'], "undefined entity"),
        ("XML.parse", ['<?xml version="1.0"\n?><!DOCTYPE a [%p;]>\n<a t="&e;"/>'], "line 3"),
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
