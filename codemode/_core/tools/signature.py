"""What a Python function's annotations say about its arguments and its result."""

import functools
import inspect
import re
import sys
import threading
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from inspect import Parameter
from types import SimpleNamespace, UnionType
from typing import Any, NamedTuple

from pydantic import BaseModel, PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from codemode._core.tools.coercion import Coercer
from codemode._core.tools.defaults import Defaults
from codemode._core.tools.filters import result_filter
from codemode._core.tools.returns import as_collected, holds_other_objects, read_attributes
from codemode._core.tools.tables import is_table_class
from codemode._core.tools.tool import (
    DECIMAL,
    Completed,
    InvalidArguments,
    RegexSyntax,
    Schema,
    ToolContext,
)
from codemode._core.tools.values import dump_with

_RESHAPING = ("serialization_alias", "serialization_exclude", "serialization_exclude_if")
_NAMES_CONTEXT = re.compile(r"""['"]?(?:\w+\.)*ToolContext\b""")
_UNUSABLE_TYPE = (PydanticUserError, PydanticUndefinedAnnotation, NameError)
_patching = threading.RLock()


def innermost(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function whose name, docstring and globals count."""
    while isinstance(function, functools.partial):
        function = function.func
    return function


def _local_names(function: Any, annotations: list[Any]) -> dict[str, Any]:
    """What string annotations name in the function or class whose body is defining `function`."""
    code, frame = getattr(function, "__code__", None), inspect.currentframe()
    wanted = set(re.findall(r"\w+", str(annotations)))
    found: dict[str, Any] = {}
    while code and frame:
        is_definer = any(constant is code for constant in frame.f_code.co_consts)
        if is_definer and frame.f_locals is not frame.f_globals:
            found = {
                k: v for k, v in frame.f_locals.items() if k in wanted and v is not function
            } | found
            code = frame.f_code
        frame = frame.f_back
    return found


class _DeclaredResult(NamedTuple):
    schema: Schema | None = None
    adapter: Any = None
    models: tuple[type, ...] = ()
    """Those that it names, if any of them has `from_attributes`."""
    is_reshaped: bool = False
    filter: Callable[[Any], Any] | None = None


class Signature:
    """Reads annotations on first use, so that they may name classes that are defined later."""

    regex_syntax: RegexSyntax = "engine"

    def __init__(self, name: str, function: Callable[..., Any], notes: Mapping[str, str]) -> None:
        self._name = name
        self._notes = notes
        signature = inspect.signature(function)
        self._result = function if isinstance(function, type) else signature.return_annotation
        # What a partial has bound is the programmer's, and the model may not override it.
        self._bound = set(getattr(function, "keywords", None) or ())
        self._parameters = [p for p in signature.parameters.values() if p.name not in self._bound]
        self.needs_instance = inspect.isfunction(function) and (
            next(iter(signature.parameters), "") in ("self", "cls")
        )
        if self.needs_instance:
            del self._parameters[0]
        if any(p.kind is Parameter.VAR_POSITIONAL for p in self._parameters):
            raise TypeError(f"Tool {name!r} takes *args. Tools take named arguments: use a list.")
        self._positional = [p.name for p in self._parameters if p.kind is p.POSITIONAL_ONLY]
        source = inspect.unwrap(innermost(function))
        self._globals = getattr(source, "__globals__", None) or vars(
            sys.modules.get(source.__module__, typing)
        )
        self._locals = _local_names(
            source, [self._result, *(p.annotation for p in self._parameters)]
        )

    @cached_property
    def input(self) -> Schema:
        with self._explaining_failure():
            schema = self._validator.json_schema(schema_generator=_SchemaWriter)
            notes = {**self._notes, **self._annotated_notes()}
        for name, field in schema.get("properties", {}).items():
            if note := notes.get(name):
                field.setdefault("description", note)
        return schema

    @property
    def output(self) -> Schema | None:
        return self._declared_result.schema

    def as_declared(self, result: Any) -> Any:
        """Read objects into the models that are declared for them, with `from_attributes`.

        Also apply aliases and exclusions that only the annotation knows of, as in a `TypedDict`,
        and leave out the fields that it does not declare.
        """
        _, adapter, models, is_reshaped, filter = self._declared_result
        if models and holds_other_objects(result, models):
            result = read_attributes(adapter, result)
        result = dump_with(adapter.serializer, result) if is_reshaped else result
        return filter(result) if filter else result

    @cached_property
    def _declared_result(self) -> _DeclaredResult:
        if self._result is Parameter.empty:
            return _DeclaredResult()
        writer = _SchemaWriter()
        try:
            adapter = _adapter_for(as_collected(self._resolve(self._result)))
            adapter.rebuild()
            schema = writer.generate(adapter.core_schema, mode="serialization")
        except _UNUSABLE_TYPE:
            return _DeclaredResult()  # The values that it returns may still be serialisable.
        reads_attributes = any(m.model_config.get("from_attributes") for m in writer.models)
        models = tuple(writer.models) if reads_attributes else ()
        return _DeclaredResult(
            schema or None,
            adapter,
            models,
            writer.saw_reshaped_field,
            result_filter(adapter.core_schema),
        )

    def complete(self, arguments: Any, *, has_steps: bool) -> Completed:
        return self._defaults.complete(self._coerce(arguments, has_steps), arguments)

    @cached_property
    def _defaults(self) -> Defaults:
        return Defaults(self._coercer.spellings)

    def _coerce(self, arguments: Any, has_steps: bool) -> Any:
        if not self._reserved.isdisjoint(arguments):
            raise InvalidArguments("an argument has a name that the tool keeps for itself")
        return self._coercer.coerce(arguments, has_steps=has_steps)

    def bind(
        self, arguments: Any, ctx: ToolContext, *, has_steps: bool = False
    ) -> tuple[list[Any], dict[str, Any]]:
        """Turn JSON arguments into the function's own types."""
        keywords = self._coerce(arguments, has_steps)
        if ctx._defaults:
            self._defaults.pin(keywords, arguments, ctx._defaults)
        for name in self._contexts:
            keywords[name] = ctx
        return [keywords.pop(name) for name in self._positional], keywords

    def _annotated_notes(self) -> dict[str, str]:
        """As in `Annotated[str, "A city"]`."""
        return {
            p.name: note
            for p in self._parameters
            if p.name not in self._contexts
            for note in getattr(self._resolve(p.annotation), "__metadata__", ())
            if isinstance(note, str)
        }

    @cached_property
    def _coercer(self) -> Coercer:
        self._validator.rebuild()
        return Coercer(self._validator.core_schema)

    @cached_property
    def _reserved(self) -> frozenset[str]:
        return frozenset([*self._bound, *self._contexts])

    @cached_property
    def _contexts(self) -> list[str]:
        return [p.name for p in self._parameters if self._is_context(p.annotation)]

    @cached_property
    def _validator(self) -> TypeAdapter[Any]:
        def collect(**keywords: Any) -> dict[str, Any]:
            return keywords

        visible = [
            p.replace(
                kind=p.kind if p.kind is p.VAR_KEYWORD else p.KEYWORD_ONLY,
                annotation=Any if p.annotation is p.empty else self._resolve(p.annotation),
            )
            for p in self._parameters
            if p.name not in self._contexts
        ]
        collect.__signature__ = inspect.Signature(visible)  # type: ignore[attr-defined]
        collect.__annotations__ = {p.name: p.annotation for p in visible}
        return _adapter_for(collect)

    def _resolve(self, annotation: Any) -> Any:
        holder = SimpleNamespace(__annotations__={"it": annotation})
        return typing.get_type_hints(holder, self._globals, self._locals, include_extras=True)["it"]

    def _is_context(self, annotation: Any) -> bool:
        if isinstance(annotation, str) and _NAMES_CONTEXT.match(annotation):
            return True  # Its type argument may exist only for a type checker.
        if isinstance(annotation, str):
            annotation = self._resolve(annotation)
        origin = typing.get_origin(annotation)
        if origin in (typing.Union, UnionType, typing.Annotated):
            return any(ToolContext in (typing.get_origin(a), a) for a in annotation.__args__)
        return ToolContext in (origin, annotation)

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except _UNUSABLE_TYPE as error:
            raise TypeError(
                f"Tool {self._name!r} has a parameter whose type has no JSON Schema: "
                f"{str(error).partition('. ')[0].splitlines()[0]}. Use a type that pydantic knows "
                "and the module can name, or pass the object in `deps` and take a ToolContext."
            ) from error


def _adapter_for(annotation: Any) -> TypeAdapter[Any]:
    """On Python 3.11 pydantic refuses `typing.TypedDict`, since it does not record its bases.

    Nothing public lifts that refusal, so private names are used, and only for such a type.
    """
    try:
        return TypeAdapter(annotation)
    except PydanticUserError as error:
        if error.code != "typed-dict-version":
            raise
    with _patching:
        try:
            from pydantic._internal import _decorators, _generate_schema

            supported, get_bases = _generate_schema._SUPPORTS_TYPEDDICT, _decorators.get_bases
        except (ImportError, AttributeError) as error:
            raise TypeError(
                "This pydantic cannot read typing.TypedDict on Python 3.11. "
                "Import TypedDict from typing_extensions."
            ) from error

        def known_bases(tp: Any) -> tuple[Any, ...]:
            return getattr(tp, "__orig_bases__", ()) if typing.is_typeddict(tp) else get_bases(tp)

        _generate_schema._SUPPORTS_TYPEDDICT, _decorators.get_bases = True, known_bases
        try:
            return TypeAdapter(annotation)
        finally:
            _generate_schema._SUPPORTS_TYPEDDICT, _decorators.get_bases = supported, get_bases


class _SchemaWriter(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012
    saw_reshaped_field = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.models: list[type[BaseModel]] = []

    def model_schema(self, schema: Any) -> dict[str, Any]:
        self.models.append(schema["cls"])
        return super().model_schema(schema)

    def is_instance_schema(self, schema: Any) -> dict[str, Any]:
        if self.mode == "serialization" and is_table_class(schema["cls"]):
            return {"type": "array", "items": {"type": "object", "additionalProperties": True}}
        return super().is_instance_schema(schema)

    def typed_dict_schema(self, schema: Any) -> dict[str, Any]:
        self._note_reshaping(schema["fields"].values())
        return super().typed_dict_schema(schema)

    def dataclass_args_schema(self, schema: Any) -> dict[str, Any]:
        self._note_reshaping(schema["fields"])
        return super().dataclass_args_schema(schema)

    def _note_reshaping(self, fields: Iterable[Any]) -> None:
        self.saw_reshaped_field |= any(field.get(key) for field in fields for key in _RESHAPING)

    def arguments_schema(self, schema: Any) -> dict[str, Any]:
        written = super().arguments_schema(schema)
        if schema.get("var_kwargs_mode") == "unpacked-typed-dict":
            # pydantic describes `**kwargs: Unpack[T]` as if each keyword were a T.
            unpacked = self.resolve_ref_schema(written["additionalProperties"])
            written["properties"] |= unpacked["properties"]
            written["required"] = [*written.get("required", ()), *unpacked.get("required", ())]
            written["additionalProperties"] = False
        return written

    def field_is_required(self, field: Any, total: bool) -> bool:
        # A result has every field of its class, whether or not the field has a default.
        always_written = field["type"] != "typed-dict-field" and not field.get(
            "serialization_exclude_if"
        )
        if self.mode == "serialization" and always_written:
            return True
        return super().field_is_required(field, total)

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        written = super().decimal_schema(schema)
        for member in written.get("anyOf", [written]):
            if member.get("type") == "string":
                member["format"] = DECIMAL
        return written
