"""Reads a scenario file, the user's own or one that ships with Spillgate."""

import tomllib
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from spillgate.lab.sim.reading import read_bytes, suggest
from spillgate.lab.sim.scenario import Bottleneck, Change, Model, Route, Scenario, ScenarioError, Trace

MAX_BYTES = 1_000_000

_TABLES: dict[object, type[Model]] = {"bottlenecks": Bottleneck, "routes": Route, "changes": Change}


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).with_name("scenarios").glob("*.toml"))}


def find_scenario(name: str) -> Path:
    """A shipped scenario's name, or else a path."""
    names, path = shipped(), Path(name)
    if name in names:
        return names[name]
    if name == path.stem and len(name) < 100 and not path.exists():
        raise ScenarioError(f"there is no file or shipped scenario named {name!r}; {suggest(name, names)}")
    return path


def read_scenario(path: Path) -> Scenario:
    try:
        text = read_bytes(path, MAX_BYTES).decode("utf-8-sig")
        scenario = Scenario.model_validate(tomllib.loads(text + "\n"))  # so that the last line has a number
    except UnicodeDecodeError:
        raise ScenarioError(f"{path}: TOML must be saved as UTF-8") from None
    except ValidationError as error:
        # A misspelt key also leaves the right one missing, and a newer format explains all the rest.
        first = min(error.errors(), key=lambda e: (e["loc"] != ("format",), e["type"] != "extra_forbidden"))
        raise ScenarioError(f"{path}: {_explain(first)}") from None
    except (ValueError, RecursionError) as error:
        raise ScenarioError(f"{path}: not valid TOML: {error}") from None
    return scenario.model_copy(update={"routes": [_anchored(r, path.parent) for r in scenario.routes]})


def _anchored(route: Route, folder: Path) -> Route:
    if route.trace is None:
        return route
    trace = route.trace.model_copy(update={"file": folder / route.trace.file})
    return route.model_copy(update={"trace": trace})


def _explain(error: ErrorDetails) -> str:
    place = error["loc"]
    key = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in place).lstrip(".")
    match error["type"]:
        case "extra_forbidden":
            cause = _unknown(place)
        case "missing":
            cause = "this key is required"
        case "value_error":
            cause = str(error["ctx"]["error"])
        case "list_type":
            cause = f"start each one with [[{key}]], in double brackets"
        case "model_type" | "dict_type":
            cause = "must be a table" + (", as in [bottlenecks.NAME]" if place[0] == "bottlenecks" else "")
        case "too_long" | "too_short":
            cause = error["msg"].replace(" after validation", "").replace("List should", "must")
        case _:
            cause = f"{error['msg'].replace('Input should', 'must')}; got {error['input']!r:.60}"
    return f"{key}: {cause}" if key else cause


def _unknown(place: tuple[int | str, ...]) -> str:
    key = str(place[-1])
    table = Scenario if len(place) == 1 else _TABLES[place[0]] if len(place) == 3 else Trace
    if key in Scenario.model_fields and key not in _TABLES:
        return "unknown key here; it belongs at the top of the file, above the first table"
    return f"unknown key; {suggest(key, table.model_fields)}"
