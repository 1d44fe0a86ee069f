"""Gather the site's pages in .docs_cache, since Zensical reads one folder and has no hooks.

The manual links to the changelog and the examples where they lie in the repository. Here each of
those becomes a page, and the links follow it.
"""

import os
import re
import shutil
from pathlib import Path

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
STAGE = ROOT / ".docs_cache"
LINK = re.compile(r"(?<=\]\()(?!\w+:)[\w./-]+(?=[#)])")


def places() -> dict[Path, Path]:
    """Map each file of the site to its place in the stage."""
    files = [path for path in DOCS.rglob("*") if path.suffix in (".md", ".css", ".png", ".svg")]
    examples = [path for path in (ROOT / "examples").rglob("*") if path.suffix in (".py", ".js")]
    return {
        **{path: STAGE / path.relative_to(DOCS) for path in files},
        **{path: STAGE / f"{path.relative_to(ROOT)}.md" for path in examples},
        **{ROOT / name: STAGE / name for name in ("CHANGELOG.md", "CONTRIBUTING.md")},
    }


def page_of(source: Path, staged: dict[Path, Path]) -> str:
    text = source.read_text(encoding="utf-8")
    if source.suffix != ".md":
        return f"# `{source.relative_to(ROOT)}`\n\n````{source.suffix[1:]}\n{text}````\n"

    def relink(link: re.Match[str]) -> str:
        target = staged.get((source.parent / link[0]).resolve())
        return os.path.relpath(target, staged[source].parent) if target else link[0]

    return LINK.sub(relink, text)


def main() -> None:
    shutil.rmtree(STAGE, ignore_errors=True)
    staged = places()
    for source, place in staged.items():
        place.parent.mkdir(parents=True, exist_ok=True)
        if place.suffix == ".md":
            place.write_text(page_of(source, staged), encoding="utf-8")
        else:
            shutil.copyfile(source, place)


if __name__ == "__main__":
    main()
