import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from codemode import Runtime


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
        "values": ["010", 8, 31, 1000, -0.5, None, True, 1],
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


def test_a_number_that_a_float_would_change_stays_text(call):
    text = "[0.12345678901234567890, 9007199254740993.0, 1e999, 1e-999, 0.10000000000000001, 1.50]"
    long = ["0.12345678901234567890", "9007199254740993.0", "1e999", "1e-999"]
    assert call("YAML.parse", text) == [*long, 0.1, 1.5]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("run: |\n  \tcc x\n  k:\tv\n", {"run": "\tcc x\nk:\tv\n"}),
        ("a:\t1\n\t\nb:\n-\tc", {"a": 1, "b": ["c"]}),
        ("a: [\n  1, # it's\n]\nb: |\n  c: [\n  ]\n", {"a": [1], "b": "c: [\n]\n"}),
        ("a:\n  b: 'x\n  y'", {"a": {"b": "x y"}}),
        ("stages:\n- a\n.job:\n  b: 1", {"stages": ["a"], ".job": {"b": 1}}),
        (r'["\n\L\L", "\ud83d\ude00", C:\Logs]', ["\n\u2028\u2028", "😀", r"C:\Logs"]),
        ('a: "x\\\n\n  y"\nb: |\n  x\\\n\n  y\n', {"a": "x\ny", "b": "x\\\n\ny\n"}),
        ("a: b ! ! ! & & &\rc: 1", {"a": "b ! ! ! & & &", "c": 1}),
    ],
)
def test_yaml_as_people_type_it(call, text, value):
    assert call("YAML.parse", text) == value


MANIFEST = """\
replicas: 1
on:
  200: ok
  "404": gone
volumes:
- mode: 0440
  live: yes
- name: b
  mode: "0440"
  answer: 'no'
versions:
- 3.10
- 1.0
- 1e3
- 0x1F
- 1_000
- 22:22
- 2024-05-01
id: 12345678901234567890123
rate: 0.12345678901234567890
key: !!binary 'aGk='
"""


@pytest.mark.parametrize(
    "edit",
    [
        "d.replicas = 2",
        "d = {...d, replicas: 2, volumes: d.volumes.map((each) => ({...each}))}",
        "d.replicas = 2; d.volumes[0] = structuredClone(d.volumes[0]); d.volumes[0].mode = 288",
    ],
)
def test_changing_one_key_leaves_the_meaning_of_the_others(run, edit):
    text = run(f"let d = YAML.parse({json.dumps(MANIFEST)}); {edit}; YAML.stringify(d)").value
    assert text.replace("288", "0440") == MANIFEST.replace("replicas: 1", "replicas: 2")


def test_a_new_value_is_written_in_the_style_of_the_old(run):
    cell = "YAML.stringify({...YAML.parse(`a: yes\nb: 'yes'`), a: 'no', b: 'no', c: 'no'})"
    assert run(cell).value == "a: no\nb: 'no'\nc: 'no'\n"


def test_a_copy_that_could_have_either_spelling_is_refused(run):
    copy = f"const d = structuredClone(YAML.parse({json.dumps(MANIFEST)}));"
    assert 'both "0440" and 0440' in run(f"{copy} YAML.stringify(d)").error.message
    decided = f"{copy} d.volumes[0].mode = 0o440; d.volumes[1].mode = {{'!!str': '0440'}};"
    assert yaml.safe_load(run(f"{decided} YAML.stringify(d)").value) == yaml.safe_load(MANIFEST)


@pytest.mark.anyio
async def test_spellings_last_into_a_later_cell_and_reach_no_tool():
    def send(value: dict) -> dict:
        return value

    async with Runtime([send]) as runtime, runtime.session(keep_variables=True) as session:
        await session.exec(f"const d = YAML.parse({json.dumps(MANIFEST)})")
        result = await session.exec("[YAML.stringify(d), await tools.send({value: d.volumes[0]})]")
    assert result.value == [MANIFEST, {"mode": "0440", "live": "yes"}]


TEXT = st.text('ab1 ,;|\t"\r\n#é:-.eE')


@settings(max_examples=25)
@given(st.dictionaries(TEXT, st.lists(TEXT | st.sampled_from(["no", "1e3", "089", "<<", 1, None]))))
def test_yaml_that_a_cell_writes_reads_back_in_both_versions(run, value):
    text, parsed = run(f"const t = YAML.stringify({json.dumps(value)}); [t, YAML.parse(t)]").value
    assert parsed == yaml.safe_load(text) == value


def untagged(value):
    if isinstance(value, list):
        return list(map(untagged, value))
    if not isinstance(value, dict):
        return value
    if len(value) == 1 and next(iter(value)).startswith("!"):
        return untagged(*value.values())
    return {key: untagged(item) for key, item in value.items()}


def test_the_yaml_test_suite(run, corpus):
    cases = json.loads((corpus / "yaml-suite/cases.json").read_text())
    texts = json.dumps([case["yaml"] for case in cases])
    read = run(
        f"{texts}.map((t) => {{ try {{ return YAML.parseAll(t) }} catch {{ return null }} }})"
    )
    accepted = []
    for case, documents in zip(cases, read.value, strict=True):
        if not case.get("invalid"):
            assert documents is not None, case["id"]
            got, wanted = (
                [d for d in each if d is not None] for each in (documents, case["documents"])
            )
            assert untagged(got) == wanted, case["id"]
        elif documents is not None:
            accepted.append(case["id"])
    # Three leave the rest of a value unindented, as people do. One has an undeclared tag prefix.
    assert (len(cases), accepted) == (279 + 94, ["9C9N", "QB6E", "QLJ7", "VJP3/00"])
