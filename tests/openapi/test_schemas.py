"""Valid calls go through, whatever a generator made of their schemas. Invalid ones do not."""

import json

import pytest
from rest_apis import (
    INTEGER,
    TEXT,
    array,
    content,
    document,
    one,
    record,
    ref,
    refusal,
    sent,
    session_for,
    started,
)

from codemode._core.schema.typescript.declare import declare

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

CLOSED, BARE = {"additionalProperties": False}, {"type": "object"}
MERGE_PATCH = "application/merge-patch+json"
STORED = record(name=TEXT, id=INTEGER | {"readOnly": True}) | CLOSED | {"required": ["id"]}
TAG = {"propertyName": "via", "mapping": {"sms": "#/components/schemas/Sms", "mms": "Mms"}}
ALERTS = {
    "Alert": record(via=TEXT) | CLOSED | {"required": ["via"], "discriminator": TAG},
    "Sms": {"allOf": [ref("Alert"), record(phone=TEXT) | CLOSED]},
    "Mms": {"allOf": [ref("Sms")]} | record(picture=TEXT, reply=ref("Alert")) | CLOSED,
    "Mail": {"allOf": [ref("Alert"), record(address=TEXT)]},
}
LISTED = {
    "Pet": record(kind=TEXT) | CLOSED | {"oneOf": [ref("Cat")]},
    "Cat": {"allOf": [ref("Pet"), record(lives=INTEGER) | CLOSED]},
}


def taking(schema, media_type="application/json", **types):
    body = content(schema, media_type)
    return one("post /x", requestBody=body, root={"components": {"schemas": types}})


@pytest.mark.parametrize(
    ("spec", "valid", "invalid"),
    [
        (taking(STORED), [{"name": "a", "id": 1}, {}], [{"nmae": "a"}]),
        (taking(array(ref("S")), S=STORED), [[{"id": None}]], [[{"name": 1}]]),
        (taking(STORED | {"additionalProperties": TEXT}), [{"id": 1, "a": "b"}], [{"a": 1}]),
        (taking(record(a=TEXT)), [{}], [{"a": None}]),
        (
            taking(
                record(a=TEXT | {"enum": ["x"]}, s=ref("S"), all=array(ref("S"))),
                MERGE_PATCH,
                S=record(n=INTEGER) | {"required": ["n"], "additionalProperties": TEXT},
            ),
            [{"a": None, "s": None, "all": None}, {"s": {"n": None, "k": None}}, {"s": {}}],
            [{"a": "y"}, {"all": [{}]}, {"all": [{"n": None}]}],
        ),
        (
            taking(record(value=BARE, map=BARE | {"additionalProperties": BARE})),
            [{"value": 1, "map": {"a": "b", "c": [], "d": {}}}],
            [{"map": 1}],
        ),
        (taking(BARE | {"oneOf": [TEXT, INTEGER]}), ["a", 1], [[]]),
        (
            taking(record(owner=TEXT, n=INTEGER) | CLOSED | {"required": ["Owner", "n"]}),
            [{"owner": "o", "n": 1}, {"Owner": "o", "n": 1}],
            [{"owner": "o"}, {"n": 1, "other": 1}],
        ),
        (
            taking(
                {"allOf": [ref("B"), record(b=TEXT) | {"required": ["a", "B"]}]}, B=record(a=TEXT)
            ),
            [{"a": "", "b": ""}],
            [{"b": ""}],
        ),
        (taking(record(b=TEXT) | {"required": ["a"]}), [{"a": 1}], [{}]),
        (taking(TEXT | {"pattern": "/^[a-z]+$/i"}), ["a"], [1]),
        (
            taking(ref("Alert"), **ALERTS),
            [
                {"via": "sms", "phone": "1"},
                {"via": "mms", "phone": "1", "picture": "p", "reply": {"via": "sms", "phone": "2"}},
                {"via": "Mail", "address": "a"},
                {"via": "other"},
            ],
            [{"phone": "1"}, {"via": "sms", "phone": 1, "address": 1}],
        ),
        (taking(ref("Pet"), **LISTED), [{"kind": "cat", "lives": 9}], [{"lives": "9"}]),
    ],
)
async def test_what_is_accepted(server, spec, valid, invalid, caplog):
    async with session_for(spec, server) as session:
        calls = [await session.call("op", {"body": body}) for body in valid + invalid]
    assert [call.success for call in calls] == [True] * len(valid) + [False] * len(invalid)
    assert ([json.loads(each.body) for each in server.requests], caplog.messages) == (valid, [])


async def test_subtypes_are_declared_both_ways():
    declared = declare((await started(taking(ref("Alert"), **ALERTS))).tools)
    assert all(text in declared for text in ['via?: "mms"', "picture?", 'Usually "Mail"'])
    types = {"Pet": record(kind=TEXT) | {"discriminator": "kind"}}
    types["Cat"] = {"allOf": [pet := {"$ref": "#/definitions/Pet"}, record(lives=INTEGER)]}
    paths = one(responses={200: {"schema": pet}})["paths"]
    provider = await started({"swagger": "2.0", "paths": paths, "definitions": types})
    assert "lives?: number" in declare(provider.tools)


async def test_a_merge_patch_that_is_offered_beside_json(server):
    both = {key: {"schema": record(a=TEXT)} for key in ("application/json", MERGE_PATCH)}
    arguments = {"body": {"a": None}, "content_type": MERGE_PATCH}
    request = await sent(server, one("patch /x", requestBody={"content": both}), arguments)
    assert (request.headers["content-type"], request.body) == (MERGE_PATCH, b'{"a":null}')


async def test_schemas_that_would_refuse_every_value(server):
    types = {
        "Id": TEXT | {"readOnly": True},
        "Base": record(id=ref("Id"), level=TEXT | {"enum": [1, 2]}),
        "Pet": {"oneOf": [ref("Cat"), ref("Dog")], "discriminator": {"propertyName": "kind"}},
        "Cat": {"allOf": [ref("Base"), {"required": ["id", "level"]}]},
        "Dog": {"allOf": [ref("Base"), ref("Pet")]},
    }
    spec = one("post /x", requestBody=content(ref("Pet")), root={"components": {"schemas": types}})
    assert json.loads((await sent(server, spec, {"body": {"level": "1"}})).body) == {"level": "1"}


async def test_types_that_all_of_merges_take_each_others_fields(server):
    closed = {"additionalProperties": False}
    types = {
        "Pet": record(kind=TEXT) | closed,
        "Stored": {"required": ["id"]},
        "Dog": {"allOf": [ref("Pet"), ref("Stored")]} | record(n=INTEGER, id={"readOnly": True}),
    }
    body = content(record(dog=ref("Dog"), pet={"allOf": [ref("Pet")]}))
    spec = one("post /x", requestBody=body, root={"components": {"schemas": types}})
    assert "pet.n is not a known" in await refusal(server, spec, {"body": {"pet": {"n": 1}}})
    assert "dog.kind: expected" in await refusal(server, spec, {"body": {"dog": {"kind": 1}}})
    dog = {"dog": {"kind": "pug", "n": 1}}
    assert json.loads((await sent(server, spec, {"body": dog})).body) == dog


async def test_types_that_all_lead_to_each_other_are_checked_in_every_operation(server):
    types = {f"T{n}": record(id=INTEGER, next=ref(f"T{(n + 1) % 500}")) for n in range(500)}
    paths = {f"/{n}": {"post": {"requestBody": content(ref(f"T{n}"))}} for n in (0, 450)}
    async with session_for(document(paths, components={"schemas": types}), server) as session:
        for name in "post_0", "post_450":
            calls = [await session.call(name, {"body": {"next": {"id": id}}}) for id in (1, "x")]
            assert [call.success for call in calls] == [True, False]
