"""A file of the requests that a check sends, each with its share of the load."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from spillgate.files.models import Model, Tier, read_toml
from spillgate.files.reading import InputError
from spillgate.lab.plan import MAX_BODY, LoadError, Step, Stream

MOST_REQUESTS = 50


class MixedRequest(Model):
    path: str
    name: str | None = None
    method: str | None = None
    weight: float = Field(1.0, gt=0, le=1e9)
    tier: Tier | None = None
    headers: dict[str, str | int] = Field(default_factory=dict)
    body: Any = None  # text as it is; a table or a list as JSON


class MixFile(Model):
    format: Literal[1] = 1
    requests: list[MixedRequest] = Field(min_length=1, max_length=MOST_REQUESTS)


def read_mix(path: Path, headers: list[tuple[str, str]]) -> list[Stream]:
    """Each stream's one step has its share as the rate. All get the `headers` that they do not set."""
    requests, streams = read_toml(path, MixFile, MAX_BODY).requests, list[Stream]()
    total = sum(each.weight for each in requests)
    for number, each in enumerate(requests, 1):
        is_json = not isinstance(each.body, str | None)
        body = (json.dumps(each.body, default=str) if is_json else each.body or "").encode()
        pairs = [("content-type", "application/json")] * is_json + [*headers, *each.headers.items()]
        method = (each.method or ("POST" if body else "GET")).strip().upper()
        # A query may hold a secret, and names go into reports.
        name = each.name or f"{method} {each.path.partition('?')[0]}" + (
            f", {each.tier.label}" if each.tier is not None else ""
        )
        try:
            stream = Stream(
                steps=[Step(each.weight / total, 1)],
                name=f"{name} ({number})" if any(other.name == name for other in streams) else name,
                path=each.path,
                method=method,
                headers=list({key.lower(): str(value) for key, value in pairs}.items()),
                body=body,
                tier=each.tier,
            )
        except LoadError as error:
            raise InputError(f"{path}: requests[{number}]: {error}") from None
        streams.append(stream)
    return streams
