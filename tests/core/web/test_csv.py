import csv
import io
import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

ROWS = [{"id": "007", "name": "Zoë, Jr", "sum": "1,5"}, {"id": "8", "name": "Bob", "sum": ""}]
CLEAN = 'id,name,sum\n007,"Zoë, Jr","1,5"\n8,Bob,\n'
SEMICOLONS = "id;name;sum\n007;Zoë, Jr;1,5\n8;Bob;\n"


def table(names, *rows):
    """In a name, _ stands for a space. Alone, it stands for an empty value."""
    keys = [name if name.startswith("column") else name.replace("_", " ") for name in names.split()]
    return [dict(zip(keys, row.replace("_", "").split(" "), strict=True)) for row in rows]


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
        ("id,,\n1,a,b\n2,c", {}, table("id column_2 column_3", "1 a b", "2 c _")),
        ("# Units sold,Region\n10,N\n30,S", {}, table("#_Units_sold Region", "10 N", "30 S")),
        ("# From: us\n# On: Monday\nto\nal", {}, table("to", "al")),
        (
            'id,code\n1,"a; b; c\nd; e; f\ng; h; i"',
            {},
            [{"id": "1", "code": "a; b; c\nd; e; f\ng; h; i"}],
        ),
        ("1,5;2,5\n3,5;4", {"header": False}, [["1,5", "2,5"], ["3,5", "4"]]),
        ('to\nal\n""\nbo\n\n', {}, table("to", "al", "_", "bo")),
        ("to\r\r\nal\r\r\nbo\r\r\n", {}, table("to", "al", "bo")),
        ('a\tb\n1\t"x\ny"', {}, [{"a": "1", "b": "x\ny"}]),
        ('|a|b|\n|-|-|\n|"x|y\\|z|\n|1"|2|', {}, table("a b", '"x y|z', '1" 2')),
        (" a | b\n---+---\n 1 | 2\n(1 row)\n", {}, table("a b", "1 2")),
        ("GDP\n\nland,2020,2021\nNO,5,6", {}, table("land 2020 2021", "NO 5 6")),
        (
            "firm,sales\nShell,5\nBP,7\nTotal,9",
            {},
            table("firm sales", "Shell 5", "BP 7", "Total 9"),
        ),
        ("plan,fee\nA,free\nB,5\nC,9", {}, table("plan fee", "A free", "B 5", "C 9")),
        ("sum\n1,5\n2,5", {"delimiter": "\0"}, [{"sum": "1,5"}, {"sum": "2,5"}]),
    ],
)
def test_csv_loses_nothing(call, text, options, rows):
    assert call("CSV.parse", text, options) == rows


@pytest.mark.parametrize("title", ["Sales, May", "Account,123\n", "Made:,me\nFor:,you\n,"])
def test_a_title_as_wide_as_the_header_is_not_taken_for_it(run, title):
    cell = f"CSV.parse(`{title}\ncity,total\nOslo,5`, OPTIONS)"
    lines = title.count("\n") + 1
    assert f"{{skipLines: {lines}}}" in run(cell.replace("OPTIONS", "{}")).error.message
    rows = run(cell.replace("OPTIONS", f"{{skipLines: {lines}}}")).value
    assert rows == [{"city": "Oslo", "total": "5"}]


def test_a_long_run_of_empty_rows_is_passed_over(run):
    assert run(r"CSV.parse('a,b\n' + ',\n'.repeat(5e4) + '1,2')").value == table("a b", "1 2")


STRAY_QUOTES = 'n\tname\n1\t"Big\n2\tpipe12"\n3\tlid\n'
TOTALS = "k;n\na;1,5\nb;1.000\nSubtotal;1.001,5\nc;2\nSubtotal;2\nTotal:;1.003,5"


@pytest.mark.parametrize(
    ("text", "option", "rows"),
    [
        (STRAY_QUOTES, "{quote: false}", table("n name", '1 "Big', '2 pipe12"', "3 lid")),
        (STRAY_QUOTES, "{quote: true}", table("n name", "1 Big\n2\tpipe12", "3 lid")),
        ('a\tb\n"Big"box\t1', "{quote: false}", table("a b", '"Big"box 1')),
        ("to\nal\n\nbo", "{skipEmptyLines: false}", table("to", "al", "_", "bo")),
        ("tags\na|b\nc|d", '{delimiter: "\\0"}', table("tags", "a|b", "c|d")),
        ("id,,\na,b,c\nd,e,f", "{skipLines: 0}", table("id column_2 column_3", "a b c", "d e f")),
        ("a,b\n1,2\n3,4\n\nc,d,e\n5,6,7", "{skipLines: 4}", table("c d e", "5 6 7")),
        (
            "# Full name,team\nAl,Red",
            "{skipLines: 0, headerRows: 1}",
            table("#_Full_name team", "Al Red"),
        ),
        ("k,mass\n,kg\na,1\nb,2", "{headerRows: 2}", table("k mass_kg", "a 1", "b 2")),
        ("Who,Sales\nk,total\na,1\nb,2", "{skipLines: 1}", table("k total", "a 1", "b 2")),
        (TOTALS, '{totals: "drop"}', table("k n", "a 1,5", "b 1.000", "c 2")),
        ("k,n\nTotal,3\na,1\nb,2", '{totals: "keep"}', table("k n", "Total 3", "a 1", "b 2")),
    ],
)
def test_a_text_with_two_readings_names_the_option_that_decides(run, text, option, rows):
    assert option in run(f"CSV.parse({json.dumps(text)})").error.message
    assert run(f"CSV.parse({json.dumps(text)}, {option})").value == rows


@pytest.mark.parametrize("text", ["=A1", "@SUM(A1)", "+A1+A2", "-2+3", "\t=1", "-5+cmd|' /C x'!A0"])
def test_a_formula_is_written_only_for_a_stated_reader(call, text):
    assert "{formulas: " in call("CSV.stringify", [{"a": text}])
    assert "{formulas: " in call("CSV.stringify", [{text: "a"}])
    for formulas, written in (("keep", text), ("escape", f"'{text}")):
        lines = io.StringIO(call("CSV.stringify", [[text]], {"formulas": formulas}))
        assert list(csv.reader(lines)) == [[written]]


def test_numbers_and_phone_numbers_are_no_formulas(call):
    row = [-5, "-1.5", "+3", "-1e-5", "-5%", "-$4", "-3 kg", "+1 (555) 010-0100", "-", "a=b"]
    line = ",".join(map(str, row)) + "\n"
    assert (
        call("CSV.stringify", [row]) == call("CSV.stringify", [row], {"formulas": "escape"}) == line
    )


def test_rows_may_be_maps_and_numbers_keep_their_digits(run):
    cell = "CSV.stringify([new Map([['a', 2n ** 64n], [1, '007']]), {a: -Infinity}])"
    assert run(cell).value == "a,1\n18446744073709551616,007\n-Infinity,\n"


VALUE = st.text('ab1 ,;|\t"\r\n#é:.') | st.sampled_from(["", "1", "2", "3", "Total", "kg", "# a b"])
NAMES = st.lists(st.sampled_from(["id", "a b", " c", "#", "x,y", "2024"]), min_size=1, unique=True)
TABLE = NAMES.flatmap(
    lambda names: st.lists(st.fixed_dictionaries(dict.fromkeys(names, VALUE)), min_size=1)
)


@settings(max_examples=60)
@given(TABLE, st.sampled_from(",;\t|"))
@example(table("k n", "a 1", "b 2", "Total 3"), ",")
@example(table("k n", "_ kg", "a 1", "b 2", "_ _"), ",")
@example(table("k n", "1 x\n2\ty"), "\t")
def test_what_a_cell_writes_reads_back(run, rows, delimiter):
    options = json.dumps({"delimiter": delimiter})
    cell = f"const t = CSV.stringify({json.dumps(rows)}, {options}); [t, CSV.parse(t)]"
    text, parsed = run(cell).value
    assert (
        parsed == list(csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter)) == rows
    )
