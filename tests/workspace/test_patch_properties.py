"""A patch made from any two texts turns one into the other. Any patch is all or nothing."""

import difflib
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from patching import folder_in, snapshot, wrap

AWKWARD = [
    "",
    " ",
    "a",
    " a",
    "a ",
    "b",
    "-",
    "+",
    "@@",
    "--- a",
    "*** End Patch",
    "\x0c",
    "\u2028",
]
# At the start of a file, U+FEFF and NUL would be signs of another encoding.
LETTERS = st.characters(exclude_categories=["Cs"], exclude_characters="\r\n\0\ufeff")
LINES = st.lists(st.sampled_from(AWKWARD) | st.text(LETTERS, max_size=8), max_size=14)
TEXTS = st.builds(lambda lines, end: "\n".join(lines) + end, LINES, st.sampled_from(["", "\n"]))
FORMS = st.tuples(
    st.sampled_from(["\n", "\r\n", "\r"]), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with folder_in(tmp_path_factory.mktemp("patch")) as folder:
        yield folder


def lines_of(text):
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def chunks_between(old, new, context):
    """From difflib. With no `context`, one chunk has the whole file, and needs no line numbers."""
    diff = difflib.unified_diff(lines_of(old), lines_of(new), n=100 if context is None else context)
    lines = list(diff)[3 if context is None else 2 :]
    ended = [
        line if line[-1] == "\n" else f"{line}\n\\ No newline at end of file\n" for line in lines
    ]
    return "".join(ended).removesuffix("\n")


@given(TEXTS, TEXTS, st.none() | st.integers(0, 3), FORMS)
def test_a_patch_between_two_texts_turns_one_into_the_other(folder, old, new, context, form):
    if old == new:
        new += "more"
    end, encoding = form
    before, after = (text.replace("\n", end if "\n" in old else "\n") for text in (old, new))
    chunks = chunks_between(old, new, context)
    assert folder.updated(before.encode(encoding), chunks) == after.encode(encoding)


START = {"a": b"1\n2\n3\n", "d/b": b"x\r\ny\r\n", "c": b"\xff"}
SECTIONS = [
    ["*** Update File: a", "@@ 1", "-2", "+two", " 3", "*** End of File"],
    ["*** Add File: n/new", "+new"],
    ["*** Update File: d/b", "*** Move to: e/b", "@@ -1,2 +1,2 @@", " x", "-y", "+z"],
    ["*** Delete File: c"],
]
NOISE = st.one_of(
    st.sampled_from([*AWKWARD, *(line for section in SECTIONS for line in section)]),
    st.builds(
        "*** {}: {}".format,
        st.sampled_from(["Add File", "Update File", "Delete File", "Move to"]),
        st.sampled_from(["a", "a/x", "c", "d", "d/b", "n", "e/b/x", "../out", ".", "x" * 300]),
    ),
    st.sampled_from(["\\ No newline at end of file", "@@ -9,0 +1 @@", "+\r", "-\ud800"]),
    st.text(max_size=5),
)


@st.composite
def damaged_sections(draw):
    sections = [list(section) for section in draw(st.permutations(SECTIONS))]
    for _ in range(draw(st.integers(0, 3))):
        section = draw(st.sampled_from(sections))
        at = draw(st.integers(1, len(section)))
        section[at : at + draw(st.integers(0, 1))] = draw(st.lists(NOISE, max_size=2))
    return ["\n".join(section) for section in sections]


@given(damaged_sections())
def test_a_damaged_patch_applies_whole_or_changes_nothing(folder, sections):
    def start_over():
        shutil.rmtree(folder.root)
        folder.write(START)
        return snapshot(folder.root.parent)

    before = start_over()
    call = folder.send(wrap("\n".join(sections)))
    if call.status == "failed":
        assert snapshot(folder.root.parent) == before
        return
    assert call.status == "ok"
    # Whole means that it has done what its sections do one by one.
    after = folder.files()
    start_over()
    for section in sections:
        folder.apply(section)
    assert folder.files() == after
    assert not any(".codemode-" in name for name in after)
    assert [path.name for path in folder.root.parent.iterdir()] == ["root"]
