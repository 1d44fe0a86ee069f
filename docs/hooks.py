"""What the site needs beyond mkdocs.yml: links to the rest of the repository, and less noise."""

import os
import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
OUTSIDE = [
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    *sorted(path for path in (ROOT / "examples").rglob("*") if path.suffix in (".py", ".js")),
]
LINK = re.compile(r"(?<=\]\()(?!\w+:)[\w./-]+(?=[#)])")


def place_of(path):
    """Where the page for a file of the repository would be, if it were under docs/."""
    if path not in OUTSIDE:
        return path
    place = DOCS / path.relative_to(ROOT)
    return place if path.suffix == ".md" else place.with_name(f"{path.name}.md")


def on_files(files, config):
    for path in OUTSIDE:
        text = path.read_text(encoding="utf-8")
        if path.suffix != ".md":
            text = f"# `{path.relative_to(ROOT)}`\n\n````{path.suffix[1:]}\n{text}````\n"
        files.append(File.generated(config, str(place_of(path).relative_to(DOCS)), content=text))


def on_page_markdown(markdown, page, **_):
    place = DOCS / page.file.src_uri
    source = next((path for path in OUTSIDE if place_of(path) == place), place)

    def relink(link):
        target = (source.parent / link[0]).resolve()
        return os.path.relpath(place_of(target), place.parent) if target.exists() else link[0]

    return LINK.sub(relink, markdown)


class HideNoise(griffe.Extension):
    """Leaves out special methods, and attributes that only repeat an argument of `__init__`."""

    def on_class_members(self, *, cls, **_):
        arguments = cls["__init__"].parameters if "__init__" in cls.members else ()
        for name, member in list(cls.members.items()):
            is_copy = name in arguments and member.labels == {"instance-attribute"}
            if (is_copy and not member.docstring) or (member.is_special and name != "__init__"):
                del cls[name]
