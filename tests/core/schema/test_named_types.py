import re
from pathlib import Path

import pytest
from rendering import declarations, description, make_tool, record

STRING, NUMBER = {"type": "string"}, {"type": "number"}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def returning(name, first, **definitions):
    return make_tool(name, gives={**ref(first), "$defs": definitions})


def defined(text):
    return re.findall(r"^type (\w+) =", text, re.MULTILINE)


@pytest.mark.parametrize("render", [declarations, description])
def test_equal_types_are_shared_and_unused_ones_left_out(render):
    tools = [returning(name, "Item", Item=record(a=STRING), Spare=STRING) for name in "ab"]
    assert defined(render(*tools)) == ["Item"]


def test_namesakes_are_kept_apart_though_only_their_parts_differ():
    text = declarations(
        returning("a", "Item", Item=record(id=ref("Id")), Id=STRING),
        returning("b", "Item", Item=record(id=ref("Id")), Id=NUMBER),
    )
    assert "type Id_2 = number;\ntype Item_2 = { id: Id_2; };" in text
    assert "b(args?: {}): Promise<Item_2>;" in text


def test_recursive_types_are_shared_wherever_they_are_entered():
    family = {"Team": record(lead=ref("User")), "User": record(team=ref("Team"))}
    text = declarations(returning("a", "Team", **family), returning("b", "User", **family))
    assert sorted(defined(text)) == ["Team", "User"]


def test_recursive_root_is_named_after_its_tool():
    text = declarations(make_tool("walk_tree", record(next={"$ref": "#"})))
    assert text.startswith("type WalkTreeArgs = { next: WalkTreeArgs; };")


def test_recursion_compiles(tsc):
    json_value = {
        "anyOf": [
            STRING,
            {"type": "array", "items": ref("Json")},
            {"type": "array", "prefixItems": [ref("Json")], "items": ref("Json")},
            {"type": "object", "additionalProperties": ref("Json")},
        ]
    }
    forest = {"type": "array", "items": ref("Tree")}
    text = declarations(
        returning("tree", "Tree", Tree={"type": "array", "prefixItems": [STRING, forest]}),
        returning("bush", "Tree", Tree={"type": "array", "prefixItems": [STRING], "items": forest}),
        returning("json", "Json", Json=json_value),
        returning("loop", "A", A=ref("B"), B={"anyOf": [ref("A"), STRING]}),
        returning("pet", "Pet", Pet=ref("Cat"), Cat={"allOf": [ref("Pet"), record(a=NUMBER)]}),
    )
    assert "type Cat = { a: number; };" in text
    assert tsc.check({"tools.d.ts": text}) == {}


def test_awkward_names_compile(tsc):
    names = ["class", "string", "1st", "", "a.b", "Page[int]", "订单", "ŉ", "😀", "Date", "Date_"]
    tools = [returning(f"f{n}", name, **{name: {"const": n}}) for n, name in enumerate(names)]
    tools += map(make_tool, ["new", "constructor", "__proto__", "get", "readonly", "get-item"])
    tools.append(make_tool("get_item"))  # It takes the alias, so the other name is quoted.
    files = {
        "tools.d.ts": declarations(*tools),
        "cell.ts": 'tools.new(); tools.constructor(); tools.__proto__(); tools["get-item"]();',
    }
    assert len(set(defined(files["tools.d.ts"]))) == len(names)
    assert tsc.check(files, "--lib", "es2023") == {}


def test_no_name_collides_with_the_compilers_libraries(tsc):
    (tsc.folder / "empty.ts").touch()
    libraries = tsc.run("--listFilesOnly", "--lib", "esnext,dom", "empty.ts").stdout.splitlines()
    source = "\n".join(Path(tsc.folder, path).read_text("utf-8") for path in libraries)
    names = set(re.findall(r"^(?:declare )?(?:interface|type|class|var) (\w+)", source, re.M))
    assert {"Date", "Request"} <= names

    takes = record(**{name: ref(name) for name in names})
    takes["$defs"] = {name: {"const": name} for name in names}
    text = declarations(make_tool(takes=takes))
    assert tsc.check({"tools.d.ts": text}, "--lib", "esnext,dom") == {}
