"""Tasks that nobody waits for. An event loop refers to a task only weakly, so it must be kept here."""

import asyncio
from collections.abc import Coroutine
from contextvars import Context
from typing import Any

_running: set[asyncio.Task[Any]] = set()


def in_background(work: Coroutine[Any, Any, Any], context: Context | None = None) -> None:
    _running.add(task := asyncio.create_task(work, context=context))
    task.add_done_callback(_running.discard)
