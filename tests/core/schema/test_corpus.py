"""Real catalogs and the JSON Schema Test Suite, judged by tsc. Run with `-s` for the figures."""

import json
from collections import Counter

from rendering import declarations, make_tool, type_of

DIALECTS = {
    "draft7": "http://json-schema.org/draft-07/schema#",
    "draft2020-12": "https://json-schema.org/draft/2020-12/schema",
}
UNLISTED_KEY = "Object literal may only specify known properties"


def tools_of(listing, prefix=""):
    return [
        make_tool(
            prefix + entry["name"],
            entry["inputSchema"],
            entry.get("outputSchema"),
            entry.get("description", ""),
        )
        for entry in listing
    ]


def json_size(listing):
    keys = ("name", "description", "inputSchema", "outputSchema")
    entries = ({key: entry[key] for key in keys if key in entry} for entry in listing)
    return sum(
        len(json.dumps(entry, separators=(",", ":"), ensure_ascii=False).encode())
        for entry in entries
    )


def test_catalogs_compile_and_are_smaller_than_their_json(corpus, tsc, caplog):
    paths = sorted((corpus / "catalogs").glob("*.json"))
    catalogs = {path.stem: json.loads(path.read_bytes())["tools"] for path in paths}
    texts = {name: declarations(*tools_of(listing)) for name, listing in catalogs.items()}
    sizes = {name: json_size(listing) for name, listing in catalogs.items()}
    apart = sum(len(text.encode()) for text in texts.values()) / sum(sizes.values())
    sizes["together"] = sum(sizes.values())
    texts["together"] = declarations(
        *(tool for name in catalogs for tool in tools_of(catalogs[name], f"{name}__"))
    )
    ratios = {name: round(len(texts[name].encode()) / sizes[name], 3) for name in texts}
    print(f"\nsize against JSON: {apart:.3f} one by one;", ratios)

    assert tsc.check_apart(texts) == {}
    assert max(apart, ratios["together"]) <= 0.70
    assert caplog.messages == []


def suite_groups(corpus):
    for draft, dialect in DIALECTS.items():
        for path in sorted((corpus / "json-schema-suite" / draft).glob("*.json")):
            for number, group in enumerate(json.loads(path.read_bytes())):
                schema = group["schema"]
                schema = {"$schema": dialect, **schema} if isinstance(schema, dict) else schema
                yield f"{draft}.{path.stem}.{number}", schema, group["tests"]


def test_types_admit_the_valid_instances_of_the_suite(corpus, tsc):
    files, instances, count = {}, {}, Counter()
    for name, schema, tests in suite_groups(corpus):
        count["schemas"] += 1
        count["unknown"] += type_of(schema) == "unknown"
        lines = declarations(make_tool(gives=schema)).splitlines()
        lines.append("declare function take(value: Awaited<ReturnType<typeof tools.f>>): void;")
        for test in tests:
            lines.append(f"take({json.dumps(test['data'])});")
            instances[f"{name}.ts", len(lines)] = test
        files[name] = "\n".join(lines) + "\n"
    complaints = tsc.check_apart(files)

    unsound = {}
    for place, test in instances.items():
        verdict = "valid" if test["valid"] else "invalid"
        count[verdict] += 1
        count[f"{verdict}, refused"] += place in complaints
        if test["valid"] and place in complaints:
            unsound[place] = complaints[place]
    print(f"\n{dict(count)}", *unsound.items(), sep="\n")

    assert complaints.keys() <= instances.keys()
    assert {place: text for place, text in unsound.items() if UNLISTED_KEY not in text} == {}
    assert count["invalid, refused"] / count["invalid"] >= 0.45
