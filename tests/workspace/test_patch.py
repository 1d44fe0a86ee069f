"""What a patch may look like, where its chunks land, and what it says when they do not."""

import codecs
import shutil

import pytest
from patching import folder_in, wrap

from codemode.workspace.patch import search

CLASSES = "class A:\n  def f():\n    pass\n  def g():\n    pass\nclass B:\n  def f():\n    pass\n"
CHANGE = "*** Update File: f\n@@\n one\n\n-two\n+2"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with folder_in(tmp_path_factory.mktemp("patch")) as folder:
        yield folder


@pytest.fixture
def folder(shared):
    shutil.rmtree(shared.root)
    shared.root.mkdir()
    return shared


def test_a_cell_adds_updates_moves_and_deletes(folder):
    folder.write({"old.py": "a\nb\n", "kept": "1\n", "unused": b"\xff\0"})
    result = folder.session.exec("""
        return await tools.apply_patch(`*** Begin Patch
        *** Delete File: unused
        *** Update File: old.py
        *** Move to: src/new.py
        @@
         a
        -b
        +  c
        *** Add File: docs/a b/é.md
        +# Title

        +Text

        *** Add File: empty
        *** End Patch
        `)""")
    assert result.value == (
        "Success. Updated the following files:\nA docs/a b/é.md\nA empty\nM src/new.py\nD unused"
    )
    assert folder.files() == {
        "src/new.py": b"a\n  c\n",
        "docs/a b/é.md": b"# Title\n\nText\n",
        "empty": b"",
        "kept": b"1\n",
    }


def test_an_object_in_place_of_the_string_is_shown_the_signature(folder):
    result = folder.session.exec("await tools.apply_patch({diff: '*** Begin Patch'})")
    assert "Signature: apply_patch(input: string): Promise<string>" in result.text


def test_each_section_sees_the_work_of_those_before_it(folder):
    folder.write({"a": "A\n", "b": "B\n", "file": "x\n"})
    moves = [("a", "t"), ("b", "a"), ("t", "b")]
    folder.apply(
        "".join(f"*** Update File: {old}\n*** Move to: {new}\n" for old, new in moves)
        + "*** Update File: ./a\n-B\n+BB\n*** Delete File: file\n*** Add File: file/inner\n+i\n"
        + "*** Add File: brief\n+b\n*** Delete File: brief"
    )
    assert folder.files() == {"a": b"BB\n", "b": b"A\n", "file/inner": b"i\n"}


SHAPES = {
    "heredoc": f"apply_patch <<'EOF'\n{wrap(CHANGE)}EOF\n",
    "bare heredoc": f'<<"PATCH"\n{wrap(CHANGE)}PATCH',
    "fence": f"\n```diff\n{wrap(CHANGE)}```\n",
    "crlf": wrap(CHANGE).replace("\n", "\r\n"),
    "cr": wrap(CHANGE).replace("\n", "\r"),
    "bom": "\ufeff" + wrap(CHANGE),
    "tabs": "\n\t" + wrap(CHANGE).replace("\n", "\n\t"),
    "indented but for an interpolation": wrap("    *** Update File: f\n    @@\n-two\n+2"),
    "indented header": wrap("  " + CHANGE),
    "no @@": wrap(CHANGE.replace("@@\n", "")),
    "empty @@": wrap(CHANGE.replace("@@", "@@ ... @@") + "\n@@"),
    "unified": wrap(CHANGE.replace("@@", "--- a/f\n+++ b/f\n@@ -7,3 +7,3 @@ def cut_sho")),
    "closed markers": f"*** Begin Patch ***\n{CHANGE}\n*** End Patch ***",
    "quoted path": wrap(CHANGE.replace(": f", ": `f` ")),
    "spacing": wrap(f"\n{CHANGE}\n\n"),
    "two patches": wrap("*** Update File: f\n-two\n+II") + wrap("*** Update File: f\n-II\n+2"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_shapes_that_models_write(folder, shape):
    folder.write({"f": "one\n\ntwo\nthree\n"})
    assert folder.send(SHAPES[shape]).success
    assert folder.files() == {"f": b"one\n\n2\nthree\n"}


@pytest.mark.parametrize(
    ("patch", "advice"),
    [
        ("", "starts with the line `*** Begin Patch`"),
        ("--- a/f\n+++ b/f\n@@ -1 +1 @@\n-one\n+1\n", "`*** Update File: path`"),
        (wrap(CHANGE).replace("\n", "\\n"), "needs real line ends"),
        ("*** Begin Patch\n*** Add File: g\n+half of", "may be cut short"),
        (f"cd sub && apply_patch <<EOF\n{wrap(CHANGE)}EOF", "Line 1 of the patch is 'cd sub"),
        (wrap(CHANGE) + "*** Delete File: f", "Send only"),
        (wrap(""), "1 to 1,000"),
        (wrap("*** Add File: g\n" * 1001), "not 1,001"),
        (wrap("*** Add File: g" + "\n+" * 500_000), "limit of 500,000 lines"),
        (wrap("*** Add File: g\n+a\nb"), "Line 4 of the patch is 'b'. Each line of a new file"),
        (wrap("*** Add File:"), "A path has to follow"),
        (wrap("*** Update File: f"), "A chunk has to follow"),
        (wrap("*** Update File: f\none\n+1"), "starts with a space if it stays"),
        (wrap("*** Update File: f\n" + "@@ one\n" * 17 + "+1"), "at most 16"),
        (wrap(f"{CHANGE}\n*** Move to: g"), "comes right after"),
        (wrap("*** Rename File: f"), "A patch goes on with"),
        (wrap("*** Delete File: f\n-one"), "takes no lines"),
        (wrap("*** Delete File: g"), "Cannot delete g: There is no such file"),
        (wrap(f"*** Delete File: f\n{CHANGE}"), "This patch has removed it"),
        (wrap("*** Update File: f\n*** Move to: d/e"), "put `*** Delete File: d/e` first"),
        (wrap("*** Add File: f\n+a"), "put `*** Delete File: f` first"),
        (wrap("*** Add File: g\n+a\n*** Add File: ./g\n+b"), "Cannot add ./g, which exists"),
        (wrap("*** Add File: f/g\n+a"), "Cannot write f/g: f is not a folder"),
        (wrap("*** Add File: n/g\n*** Add File: n"), "Cannot write n:"),
        (wrap("*** Add File: d"), "Cannot add d: It is a folder"),
        (wrap("*** Delete File: d"), "Cannot delete d: It is a folder"),
        (wrap("*** Add File: n/"), "n/ is a folder"),
        (wrap("*** Add File: a\0b"), "is no path"),
        (wrap("*** Add File: " + "n/" * 200 + "g"), "over 128 folders deep"),
        (wrap(f"{CHANGE}\n*** Add File: n/" + "g" * 300), "File name too long"),
    ],
    ids=lambda value: ascii(value[:40]),
)
def test_a_bad_patch_says_how_to_fix_it(folder, patch, advice):
    folder.write({"f": "one\n\ntwo\n", "d/e": ""})
    assert advice in folder.refusal(patch)


PLACINGS = {
    "one place above the next chunk": ("x\nb\nx\n", "-x\n+y\n@@\n-b", "y\nx\n"),
    "below its anchor": ("a\nb\n", "@@ a\n+c\n@@ b\n+d", "a\nc\nb\nd\n"),
    "below its anchor, with spacing": ("a\nb\n", "@@ a\n+c\n ", "a\nc\nb\n"),
    "below stacked anchors": (
        CLASSES,
        "@@ class A:\n@@ def f():\n+    x",
        CLASSES.replace("pass", "x\n    pass", 1),
    ),
    "in the second of two namesakes": (
        "def f():\n  a\ndef g():\n  c\ndef f():\n  b\n",
        "@@ def f():\n-  b",
        "def f():\n  a\ndef g():\n  c\ndef f():\n",
    ),
    "from the next definition on": (
        "def f():\n  a\ndef g():\n  b\n",
        "@@ def f():\n def g():\n-  b",
        "def f():\n  a\ndef g():\n",
    ),
    "moves forward": ("x\nx\n", "-x\n+1\n@@\n-x\n+2", "1\n2\n"),
    "exact beats loose": (" x\nx \nx\n", "-x\n+y", " x\nx \ny\n"),
    "loose context is kept": ("\ta  \n  b\n", " a\n-  b\n+  c", "\ta  \n  c\n"),
    "punctuation": (
        "\u201ca\u201d \u2014\xa0b\nc\n",
        ' "a" - b\n-c',
        "\u201ca\u201d \u2014\xa0b\n",
    ),
    "decomposed": ("e\u0301\nc\n", " \xe9\n-c", "e\u0301\n"),
    "anchor": ("x\nb\nx\n", "@@ b\n-x\n+y", "x\nb\ny\n"),
    "part of an anchor": (
        "def ab():\nx\ndef a():\nx\n",
        "@@ def a\n-x",
        "def ab():\nx\ndef a():\n",
    ),
    "anchor as first line": ("a\nx\na\ny\n", "@@ a\n a\n-x", "a\na\ny\n"),
    "anchor twice": ("a\nx\nx\n", "@@ a\n-x\n+1\n@@ a\n-x\n+2", "a\n1\n2\n"),
    "stacked": (CLASSES, "@@ class B:\n@@ def f():\n-    pass", CLASSES.removesuffix("    pass\n")),
    "shared context": ("a\nb\nc\n", "-a\n+1\n b\n@@\n b\n-c\n+3", "1\nb\n3\n"),
    "end of file": ("x\nx\n", "-x\n+y\n*** End of File", "x\ny\n"),
    "end of file but for a blank": ("x\nx\n\n", "-x\n+y\n*** End of File", "x\ny\n\n"),
    "only additions": ("a\nb\n", "-a\n@@\n+c\n\n+d\n", "b\nc\n\nd\n"),
    "into an empty file": ("", "+a", "a\n"),
    "to an empty file": ("a\n", "-a", ""),
    "nearest to a line number": (
        "x\na\na\nx\na\na\na\nx\n",
        "@@ -5 +5,0 @@\n-x",
        "x\na\na\na\na\na\nx\n",
    ),
    "after a line number": ("a\nb\n", "@@ -1,0 +2 @@\n+c", "a\nc\nb\n"),
    "a last line that is not there": ("a\n", "-a\n-\n+b\n+", "b\n"),
    "markers as text": (
        "*** End Patch\n@@\n",
        " *** End Patch\n-@@\n+*** x",
        "*** End Patch\n*** x\n",
    ),
    "crlf": ("a\r\nb\r\n", " a\n+x\n b\n+y", "a\r\nx\r\nb\r\ny\r\n"),
    "crlf copied into the patch": ("a\r\nb\r\n", " a\r\n-b\r\n+x", "a\r\nx\r\n"),
    "cr": ("a\rb\r", "-a\n+x\n+y", "x\ry\rb\r"),
    "mixed": ("a\nb\r\nc\nd\r\n", " a\n-b\n-c\n+B\n+C\n d", "a\nB\r\nC\nd\r\n"),
    "cr inside a line": ("a\rb\nc\n", " a\rb\n-c\n+d\re", "a\rb\nd\re\n"),
    "no other line ends": (
        "a\x0cb\u2028c\x85\nb\n",
        "-b\n+\x0b\u2028",
        "a\x0cb\u2028c\x85\n\x0b\u2028\n",
    ),
    "nul": ("a\0b\nc\n", "-c\n+\0", "a\0b\n\0\n"),
    "no final newline": ("a\r\nb", " b\n+c", "a\r\nb\r\nc"),
    "final newline added": ("a", "-a\n\\ No newline at end of file\n+a", "a\n"),
    "final newline removed": ("a\n", "-a\n+a\n\\ No newline at end of file", "a"),
    "bom copied into the patch": ("\ufeffa\n", "-\ufeffa\n+\ufeffb", "\ufeffb\n"),
    "latin-1": (b"caf\xe9\n\x81\nx\n", " caf\xe9\n@@\n-x\n+th\xe9", b"caf\xe9\n\x81\nth\xe9\n"),
    "seen with U+FFFD": (b"# \x93\xfa\x96{\nx\n", " # \ufffd\ufffd{\n-x", b"# \x93\xfa\x96{\n"),
    "a stray byte": (
        b"\xc3\xa9\xc3\xa9\xff\nx\n",
        "-x\n+\xe9",
        b"\xc3\xa9\xc3\xa9\xff\n\xc3\xa9\n",
    ),
}


@pytest.mark.parametrize("case", PLACINGS)
def test_a_chunk_changes_its_own_lines_and_no_other_byte(folder, case):
    before, chunks, after = PLACINGS[case]
    assert folder.updated(before, chunks) == after


@pytest.mark.parametrize("mark", ["", "\ufeff", "\ufeff\ufeff"], ids=ascii)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_the_encoding_is_kept(folder, encoding, mark):
    mark = mark or "\ufeff" * ("32" in encoding)
    before, after = (f"{mark}{first}\r\nsecond é\r\n".encode(encoding) for first in ("first", "😀"))
    assert folder.updated(before, "-first\n+😀\n second é") == after


@pytest.mark.parametrize(
    ("before", "body"),
    [
        ("ёж\nx\n".encode("cp1251"), "*** Update File: f\n-x\n+«x»"),
        ("край\nx\n".encode("cp1251"), "*** Update File: f\n-x\n+é"),  # That byte is its й.
        ("café\n".encode("cp850"), "*** Update File: f\n-café\n+le café"),
        (b"caf\xe9\n", "*** Delete File: f\n*** Add File: f\n+thé"),
        (b"\xc3\xa9\xc3\xa9\n\xff = 1\n", "*** Update File: f\n-\ufffd = 1\n+\ufffd = 2"),
    ],
)
def test_a_character_whose_bytes_are_unknown_is_refused(folder, before, body):
    folder.write({"f": before})
    assert "is not valid UTF-8" in folder.refusal(wrap(body))


def test_a_file_that_is_written_anew_keeps_its_form(folder):
    folder.write({"a": codecs.BOM_UTF8 + b"old\r\n", "b": b"caf\xe9\n"})
    deletions = "*** Delete File: a\n*** Delete File: b\n"
    folder.apply(
        f"{deletions}*** Add File: a\n+new\n*** Add File: b\n+tea\n*** Add File: c.bat\n+cls\r"
    )
    assert folder.files() == {
        "a": codecs.BOM_UTF8 + b"new\r\n",
        "b": b"tea\n",
        "c.bat": b"cls\r\n",
    }


def test_a_mismatch_names_the_file_and_chunk_and_shows_the_nearest_lines(folder):
    folder.write({"g": "", "src/f.py": "".join(f"item_{n} = {n}\n" for n in range(1, 41))})
    chunks = "-item_1 = 1\n@@\n item_29 = 29\n-item_30 = 31\n+x"
    said = folder.refusal(wrap(f"*** Delete File: g\n*** Update File: src/f.py\n{chunks}"))
    assert said.splitlines() == [
        "src/f.py: chunk 2 of 2 does not match. Read the file again, and copy its lines.",
        "It expects 'item_30 = 31' where line 30 is 'item_30 = 30'. The nearest lines:",
        *(f"   {n} | item_{n} = {n}" for n in range(25, 36)),
        "No file was changed.",
    ]


@pytest.mark.parametrize(
    ("chunks", "advice"),
    [
        ("-class Bee:", "where line 6 is 'class B:'"),
        ("@@ class C:\n-    pass", "has 'class C:' after its @@, but the file has no such line"),
        ("@@ class B:\n@@ def g():\n-    pass", "no such line below 'class B:'"),
        ("-class B:\n@@\n-class A:", "Its lines are at line 1, but"),
        ("-class B:\n@@ def g():\n-    pass", "Give chunks in order"),
        ("-    pass\n+    x", "fits both at line 3 and at line 5"),
        ("@@ def f():\n-    pass", "fits both at line 3 and at line 8"),
        ("@@ def f():\n+    x", "fits both at line 3 and at line 8"),
        ("@@ -4 +4 @@\n-    pass\n+    x", "fits both at line 3 and at line 5"),
        ("@@ -20,0 +21 @@\n+x", "past the end of the file"),
        ("@@ def g():\n-    pass\n@@ def g():\n+    x", "only + lines. Give it a line that stays"),
        ("+import os\n@@\n-class B:", "would go to the end of the file"),
        ("@@ def g():\n-pass\n+x", "has 'pass' where line 5 is '    pass'. Indent"),
        (" def g():\n+  x", "has 'def g():' where line 4 is '  def g():'. Indent"),
        ("-\tdef g():\n+\tdef h():", "Indent all of its lines"),
        ("-class A:\n*** End of File", "pinned to the end"),
        (" class B:\n-  def h():\n+  def f():", "may be applied already"),
        (" class B:\n   def f():\n     pass\n-more", "the file ends at line 8"),
    ],
)
def test_a_mismatch_gives_its_cause(folder, chunks, advice):
    folder.write({"f": CLASSES})
    assert advice in folder.refusal(wrap(f"*** Update File: f\n{chunks}"))


@pytest.mark.parametrize("form", ["def {}():", "export function {}() {{", "int {}(void) {{"])
def test_a_chunk_stays_in_the_definition_that_it_names(folder, form):
    a, b = form.format("a"), form.format("b")
    folder.write({"f": f"{a}\n  one\n\n{b}\n  two\n"})
    for chunks in (f"@@ {a}\n-  two", f"@@ {a}\n-  one\n@@ {a}\n-  two"):
        assert f"at line 5, in {b!r}" in folder.refusal(wrap(f"*** Update File: f\n{chunks}"))


def test_a_large_file_that_repeats_itself_is_searched_once(folder, monkeypatch):
    monkeypatch.setattr(search, "MAX_STEPS", 300_000)
    assert folder.updated("x\n" * 200_000 + "y\n", " x\n" * 50_000 + "-y") == "x\n" * 200_000
    loose = "".join(f"@@\n-{n}\n" for n in range(0, 20_000, 2))
    after = folder.updated("".join(f"  {n}\n" for n in range(20_000)), loose)
    assert after == "".join(f"  {n}\n" for n in range(1, 20_000, 2))


def test_searching_has_a_limit(folder, monkeypatch):
    monkeypatch.setattr(search, "MAX_STEPS", 10_000)
    folder.write({"f": "x\n" + " x\n" * 1000})
    assert "too much searching" in folder.refusal(wrap("*** Update File: f\n" + "@@\n-x\n" * 100))
    folder.write({"f": "a " * 1000 + "b\n"})
    assert "too much searching" in folder.refusal(wrap(f"*** Update File: f\n@@ {'a ' * 50}b\n+x"))


def test_files_have_limits(folder):
    folder.write({"long": "\n" * 2_000_001, "large": b"x" * ((32 << 20) + 1)})
    assert "limit of 2,000,000 lines" in folder.refusal(wrap("*** Update File: long\n+x"))
    assert "limit of 32 MiB" in folder.refusal(wrap("*** Update File: large\n+x"))
    folder.apply("*** Delete File: long\n*** Delete File: large\n*** Add File: large\n+x")
    assert folder.files() == {"large": b"x\n"}
