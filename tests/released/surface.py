"""This checkout's Python interface and command line, as JSON that can be compared with the release's."""

import importlib
import inspect
import json
import pkgutil
from pathlib import Path

import click
from pydantic import BaseModel

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def find(name):
    """What MODULE:NAME or MODULE:CLASS.METHOD names today."""
    return pkgutil.resolve_name(name)


def missing_names(module, names):
    imported = importlib.import_module(module)
    return [name for name in names if not hasattr(imported, name)]


def members_of(kind):
    """The fields, methods and properties that an instance has."""
    return {*dir(kind), *(field for base in kind.__mro__ for field in inspect.get_annotations(base))}


def signature_of(function):
    """Such as "matrix, upgrade=None, *, locked=False". A default that is no plain value is shown as "..."."""
    if inspect.isclass(function) and issubclass(function, BaseModel):
        fields = function.model_fields.items()
        return ", ".join(["*", *(name if field.is_required() else f"{name}=..." for name, field in fields)])
    words = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind in _VARIADIC:
            words.append(("*" if parameter.kind == parameter.VAR_POSITIONAL else "**") + parameter.name)
            continue
        if parameter.kind not in _POSITIONAL and not any(word.startswith("*") for word in words):
            words.append("*")
        is_plain = parameter.default == () or isinstance(parameter.default, str | int | float | Path | None)
        default = f"={parameter.default!r}" if is_plain else "=..."
        words.append(parameter.name + ("" if parameter.default is parameter.empty else default))
    return ", ".join(words)


def broken_calls(released, today):
    """Why a call that fitted the released signature may not fit today's, or may mean something else."""
    (old_order, old), (new_order, new) = _parameters(released), _parameters(today)
    return [
        *(f"{name} is gone" for name in old if name not in new),
        *(f"{name} has moved" for place, name in enumerate(old_order) if new_order[place : place + 1] != [name]),
        *(f"{name} is required" for name, default in new.items() if not default and old.get(name) != ""),
        *(
            f"{name} has another default"
            for name, default in old.items()
            if default not in ("", "...") and new.get(name) not in (None, "", default)
        ),
    ]


def _parameters(signature):
    """The names that can be passed by position, and every name with its default."""
    words = [word.partition("=") for word in signature.split(", ") if word]
    names = [name for name, _, _ in words]
    end = next((place for place, name in enumerate(names) if name.startswith("*")), len(names))
    return names[:end], {name: "()" if name[0] == "*" else default for name, _, default in words if name != "*"}


def commands():
    """For each command, the ways to use its arguments and each spelling of its options."""
    group = find("builder.cli:cli")
    context = click.Context(group)
    found = {}
    for name in group.list_commands(context):
        parameters = group.get_command(context, name).params
        options = [it for it in parameters if isinstance(it, click.Option)]
        arguments = [it for it in parameters if it not in options]
        found[name] = {
            "arguments": {str(place): _uses(argument) for place, argument in enumerate(arguments)},
            "options": {spelling: _uses(it) for it in options for spelling in (*it.opts, *it.secondary_opts)},
        }
    return found


def _uses(parameter):
    """Each entry permits something, so a later release may only add to them."""
    uses = {
        "alone": isinstance(parameter, click.Option) and _stands_alone(parameter),
        "with a value": not getattr(parameter, "is_flag", False),
        "repeated": parameter.multiple or parameter.nargs == -1,
        "left out": not parameter.required,
    }
    return [*(use for use, is_allowed in uses.items() if is_allowed), *getattr(parameter.type, "choices", ())]


def _stands_alone(option):
    command = click.Command("trial", params=[option])
    try:
        command.make_parser(click.Context(command)).parse_args(option.opts[:1])
    except click.BadOptionUsage:
        return False
    return True


def matrix_keys():
    """Such as "pools.*.slurm.partition"."""
    schema = find("builder.matrix.config:Config").model_json_schema()

    def keys(node, path):
        if "$ref" in node:
            yield from keys(schema["$defs"][node["$ref"].rpartition("/")[2]], path)
        for name, child in node.get("properties", {}).items():
            yield ".".join([*path, name])
            yield from keys(child, [*path, name])
        for child in (*node.get("anyOf", ()), *node.get("allOf", ()), *filter(None, [node.get("items")])):
            yield from keys(child, path)
        for child in (node.get("additionalProperties"), *node.get("patternProperties", {}).values()):
            if isinstance(child, dict):
                yield from keys(child, [*path, "*"])

    return sorted(set(keys(schema, [])))


def rule_ids():
    return sorted(find("builder.rules.findings:catalogue")())


def json_fields(text):
    """Such as "images[].size: number". A field that is null here is held without a type."""

    def fields(value, path):
        if isinstance(value, dict):
            for key, child in value.items():
                yield f"{path}.{key}".removeprefix(".")
                # Each check has measurements of its own, which belong to the suite that ran.
                if key != "data":
                    yield from fields(child, f"{path}.{key}".removeprefix("."))
        elif isinstance(value, list):
            for child in value:
                yield from fields(child, f"{path}[]")
        elif value is not None:
            yield f"{path}: " + {bool: "boolean", str: "string"}.get(type(value), "number")

    return set(fields(json.loads(text), ""))
