"""Reading a recipe and changing its keys, with errors in the recipe's own words."""

import copy
import hashlib
import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from layerkeep.apps.research.runs import limits
from layerkeep.apps.research.runs.recipe import Recipe, RecipeTable
from layerkeep.system.errors import LayerkeepError, unknown_choice

_Parsed = TypeVar("_Parsed", bound=RecipeTable)
_TABLES = [table for base in RecipeTable.__subclasses__() for table in (base, *base.__subclasses__())]
_KEYS = {key for table in _TABLES for key in table.model_fields}


def load_recipe(path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Read a TOML recipe. `overrides` maps dotted keys to values; None removes a key or a table."""
    tables = overridden(read_tables(path), overrides or {})
    if "sweep" in tables:
        raise LayerkeepError(
            f"{path} has a [sweep] table. Use `layerkeep sweep`, or run the rest alone with --set sweep="
        )
    recipe = parse_recipe(tables, f"The recipe {path}")
    limits.check_sizes(recipe)
    return recipe


def read_tables(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        if Path(path).stat().st_size > limits.MAX_RECIPE_BYTES:
            raise LayerkeepError(f"{path} is larger than a recipe may be (1 MiB). Give a recipe's TOML file.")
        text = Path(path).read_text(encoding="utf-8-sig")
        if limits.LONG_KEY.search(text):
            raise limits.too_deep(path)
        tables = tomllib.loads(text)
    except LayerkeepError:
        raise
    except RecursionError:
        raise limits.too_deep(path) from None
    except OSError as error:
        raise LayerkeepError(
            f"Cannot read the recipe {path}: {error.strerror}. Give the path of a TOML file."
        ) from error
    except ValueError as error:  # also for a number of thousands of digits
        raise LayerkeepError(f"{path} is not valid TOML in UTF-8: {error}.") from error
    limits.check_depth(tables, path)
    return tables


def fingerprint(recipe: Recipe) -> str:
    """Stored folders are found by it. A new key leaves it as it is; reordering a table's fields would not."""
    return hashlib.sha256(json.dumps(recipe.model_dump(exclude_defaults=True)).encode()).hexdigest()


def keys_of_kind(name: object) -> set[str]:
    """The keys of the model, method or schedule table with this name."""
    named = (table for table in _TABLES if "name" in table.model_fields)
    fields = (each.model_fields for each in named if name in get_args(each.model_fields["name"].annotation))
    return set(next(fields, ()))


def override(recipe: Recipe, overrides: Mapping[str, Any]) -> Recipe:
    """A validated copy of `recipe` with other values, as in `{"seed": 1, "protection.strength": 30}`."""
    return parse_recipe(overridden(recipe.model_dump(exclude_none=True), overrides))


def parse_recipe(tables: Mapping[str, Any], source: str = "The recipe") -> Recipe:
    return parse_table(Recipe, tables, source)


def parse_table(kind: type[_Parsed], tables: Mapping[str, Any], source: str) -> _Parsed:
    try:
        return kind.model_validate(dict(tables))
    except ValidationError as error:
        problems = "".join(f"\n  {_describe(details, tables)}" for details in error.errors())
        raise LayerkeepError(f"{source} is not valid:{problems}") from None


def differences(first: Recipe, second: Recipe) -> dict[str, tuple[Any, Any]]:
    """The dotted keys on which two recipes disagree, with both values."""
    return dict(_differences(first.model_dump(), second.model_dump(), ""))


def _differences(first: Any, second: Any, key: str) -> Iterator[tuple[str, tuple[Any, Any]]]:
    if isinstance(first, dict) and isinstance(second, dict):
        for name in first | second:
            yield from _differences(first.get(name), second.get(name), f"{key}.{name}" if key else name)
    elif first != second:
        yield key, (first, second)


def overridden(tables: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    tables = copy.deepcopy(tables)
    for key, value in overrides.items():
        *parents, name = key.split(".")
        limits.check_depth(value, f"The setting of {key[:40]}", len(parents))
        table = tables
        for parent in parents:
            table = table.get(parent, {}) if value is None else table.setdefault(parent, {})
            if not isinstance(table, dict):
                raise LayerkeepError(
                    f"Cannot set {key}: {parent} is a value, not a table. Set it as a whole."
                )
        if value is None:
            if name not in table and name not in _KEYS:
                raise unknown_choice("key", name, table)
            table.pop(name, None)
        else:
            table[name] = copy.deepcopy(value)
    return tables


def _describe(details: ErrorDetails, tables: Mapping[str, Any]) -> str:
    key = _dotted_key(details, tables)
    context = details.get("ctx", {})
    match details["type"]:
        case "missing":
            problem = "This is required. Add it."
        case "union_tag_not_found":
            problem = "This table needs a name. Add the key 'name'."
        case "value_error":
            problem = str(context["error"])
        case "literal_error":
            problem = str(unknown_choice("value", details["input"], _quoted(context["expected"])))
        case "union_tag_invalid":
            problem = str(unknown_choice("name", context["tag"], _quoted(context["expected_tags"])))
        case "model_type" | "model_attributes_type":
            problem = f"This should be a table, not {details['input']!r}."
        case _:
            problem = f"{details['msg']}, not {details['input']!r}."
    return f"{key}: {problem}" if key else problem


def _dotted_key(details: ErrorDetails, tables: Mapping[str, Any]) -> str:
    """Pydantic's location also names the members of unions, which the user never wrote."""
    parts = []
    table: Any = tables
    for part in details["loc"]:
        if isinstance(table, Mapping) and part in table:
            parts.append(str(part))
            table = table[part]
    if details["type"] == "missing":
        parts.append(str(details["loc"][-1]))
    return ".".join(parts)


def _quoted(text: str) -> list[str]:
    return re.findall(r"'([^']*)'", text)
