"""FastMCP runs a background task in a worker of its Docket queue, after the call has been answered.

It has no hook at either end of that queue, so two of its functions are wrapped.
"""

from functools import cache, wraps
from importlib import import_module
from typing import Any

from spillgate.runtime.context import current
from spillgate.runtime.detached import detach
from spillgate.server.handover import Handover
from spillgate.system.log import logger

_ENDED = ("completed", "failed", "cancelled")


@cache
def hold_slots_for_tasks() -> None:
    try:
        creation, workers = import_module("fastmcp_tasks.creation"), import_module("docket").Worker
        enqueue, execute = creation.add_component_to_docket, workers._execute
    except (ImportError, AttributeError):
        logger.warning(
            "background tasks hold no slots in this version of fastmcp-tasks; "
            "decorate their tools with @shedder.admit(wait=True)"
        )
        return
    handover = Handover()

    @wraps(enqueue)
    async def enqueue_with_slot(component: Any, docket: Any, *args: Any, **options: Any) -> Any:
        async def has_ended() -> bool:
            execution = await docket.get_execution(key)
            return execution is None or execution.state.value in _ENDED

        enqueueing, key = enqueue(component, docket, *args, **options), options.get("task_key")
        if key is None or not current().is_admitted:
            return await enqueueing
        return await handover.submit(key, detach(), enqueueing, has_ended)

    @wraps(execute)
    async def execute_in_slot(worker: Any, execution: Any, *args: Any, **options: Any) -> Any:
        if (work := handover.take(execution.key)) is None:
            return await execute(worker, execution, *args, **options)
        with work:
            return await execute(worker, execution, *args, **options)

    vars(creation)["add_component_to_docket"], workers._execute = enqueue_with_slot, execute_in_slot
