"""The base class for the models of our TOML formats, and plain messages for their validation errors."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, ValidationInfo, field_validator
from pydantic_core import ErrorDetails

from spillgate.files.reading import InputError, read_bytes, suggest
from spillgate.terms import Criticality


def as_word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


Tier = Annotated[Criticality, BeforeValidator(Criticality.parse)]


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _reject_misplaced_booleans(cls, value: Any, info: ValidationInfo) -> Any:
        """Allow true and false only in a boolean field. pydantic would read `limit = true` as 1."""
        kind = cls.model_fields[str(info.field_name)].annotation
        values = value.values() if isinstance(value, dict) and not _models_in(kind) else [value]
        if any(isinstance(each, bool) for each in values) and not {bool, Any} & {kind, *get_args(kind)}:
            raise ValueError("cannot be true or false")
        return value


M = TypeVar("M", bound=Model)


def read_toml(path: Path, model: type[M], limit: int) -> M:
    data = read_bytes(path, limit)
    try:
        # With a final newline, an error in the last line is reported by its number, not as "end of document".
        values = tomllib.loads(data.decode("utf-8-sig") + "\n")
    except UnicodeDecodeError:
        raise InputError(f"{path}: TOML must be saved as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid TOML: {error}") from None
    return validate(values, model, str(path))


def validate(values: dict[str, Any], model: type[M], source: str) -> M:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        # Report one error, the likeliest cause of the others. A wrong `format` comes first, since a file in a
        # newer format may break any rule. An unknown key comes next, since a misspelt key also makes the
        # right one count as missing.
        first = min(error.errors(), key=lambda e: (e["loc"] != ("format",), e["type"] != "extra_forbidden"))
        raise InputError(f"{source}: {_explain(first, model)}") from None


def _explain(error: ErrorDetails, model: type[Model]) -> str:
    place = error["loc"]
    key = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in place).lstrip(".")
    match error["type"]:
        case "extra_forbidden":
            cause = _unknown(place, model)
        case "missing":
            cause = "this key is required"
        case "value_error":
            cause = str(error["ctx"]["error"])
        case "list_type":
            cause = f"start each one with [[{key}]], in double brackets"
        case "model_type" | "dict_type":
            named = str(model.model_fields[str(place[0])].annotation).startswith("dict") and len(place) <= 2
            nested = named and _models_in(model.model_fields[str(place[0])].annotation)
            cause = "must be a table" + (f", as in [{place[0]}.NAME]" if nested else "")
        case "too_long" | "too_short":
            cause = error["msg"].replace(" after validation", "").replace("List should", "must")
        case _:
            cause = f"{error['msg'].replace('Input should', 'must')}; got {error['input']!r:.60}"
    return f"{key}: {cause}" if key else cause


def _unknown(place: tuple[int | str, ...], top: type[Model]) -> str:
    table, key = top, str(place[-1])
    for part in place[:-1]:
        if (field := table.model_fields.get(str(part))) is not None:
            table = next(iter(_models_in(field.annotation)), table)
    if key in top.model_fields and not _models_in(top.model_fields[key].annotation):
        return "unknown key here; it belongs at the top of the file, above the first table"
    return f"unknown key; {suggest(key, table.model_fields)}"


def _models_in(kind: Any) -> list[type[Model]]:
    if isinstance(kind, type) and not get_args(kind) and issubclass(kind, Model):
        return [kind]
    return [model for inner in get_args(kind) for model in _models_in(inner)]
