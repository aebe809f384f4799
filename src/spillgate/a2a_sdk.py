"""All that differs between a2a-sdk 0.3, whose types are pydantic models, and 1.x, whose types are protobuf's.

The private attributes of the SDK that we use are here too. Importing this fails for any other version.
"""

from copy import deepcopy
from importlib import import_module
from importlib.metadata import version
from inspect import signature
from typing import Any
from uuid import uuid4

from spillgate.extras import needs
from spillgate.wire.a2a import state_name

with needs("a2a"):
    types: Any = import_module("a2a.types")

VERSION = version("a2a-sdk")
IS_OLD = VERSION.startswith("0.3.")
if not (IS_OLD or VERSION.startswith("1.")):
    raise ImportError(f"Spillgate works with a2a-sdk 0.3 and 1.x, but {VERSION} is installed")

# A handler's methods, with the names that the SDK's plugins know them by. Some are in only one version.
HANDLER_METHODS = {
    "on_message_send": "send_message",
    "on_message_send_stream": "send_message_streaming",
    "on_get_task": "get_task",
    "on_list_tasks": "list_tasks",
    "on_cancel_task": "cancel_task",
    "on_subscribe_to_task": "subscribe",
    "on_resubscribe_to_task": "subscribe",
    "on_create_task_push_notification_config": "create_task_push_notification_config",
    "on_set_task_push_notification_config": "create_task_push_notification_config",
    "on_get_task_push_notification_config": "get_task_push_notification_config",
    "on_list_task_push_notification_configs": "list_task_push_notification_configs",
    "on_list_task_push_notification_config": "list_task_push_notification_configs",
    "on_delete_task_push_notification_config": "delete_task_push_notification_config",
    "on_get_extended_agent_card": "get_extended_agent_card",
}
# Those that report each error which a handler raises.
ERROR_LOGGERS = (
    "a2a.server.routes.jsonrpc_dispatcher",
    "a2a.compat.v0_3.jsonrpc_adapter",
    "a2a.server.apps.jsonrpc.jsonrpc_app",
    "a2a.utils.error_handlers",
)

# What a handler raises for a fault of the request's, and what a client raises for any failed call.
ServerError: type[Exception] = getattr(
    import_module("a2a.utils.errors"), "ServerError" if IS_OLD else "A2AError"
)
CallError: type[Exception] = import_module("a2a.client.errors").A2AClientError if IS_OLD else ServerError


def internal_error(text: str) -> Exception:
    error = types.InternalError(message=text)
    return ServerError(error) if IS_OLD else error


def add_plugin(handler: Any, plugin: Any) -> None:
    """After those that it has. The SDK takes plugins only when a handler is made."""
    plugins = handler._plugins = import_module("a2a.plugins").sequential(handler.plugins, plugin)
    if handler.plugins is not plugins:
        raise RuntimeError(f"Spillgate cannot guard a handler of a2a-sdk {VERSION}")


def executes_in_turn(handler: Any) -> bool:
    """Whether the messages for one task are executed one at a time. The older handler runs them together."""
    return hasattr(handler, "_active_task_registry")


async def stored_task(store: Any, task_id: str, context: Any) -> Any:
    takes_context = not IS_OLD or len(signature(store.get).parameters) > 1  # not in the first releases
    stored = await (store.get(task_id, context) if takes_context else store.get(task_id))
    return getattr(stored, "task", stored)  # a versioned store wraps it


def returns_at_once(params: Any) -> bool:
    if IS_OLD:
        return params.configuration is not None and params.configuration.blocking is False
    return bool(params.configuration.return_immediately)


def state_of(task_or_update: Any) -> str:
    state = task_or_update.status.state
    return state_name(state.value if IS_OLD else types.TaskState.Name(state))


def _status(state: str) -> Any:
    return types.TaskStatus(state=state if IS_OLD else f"TASK_STATE_{state.upper()}")


def submitted_task(request: Any) -> Any:
    history = [request.message] if request.message else []
    return types.Task(
        id=request.task_id, context_id=request.context_id, status=_status("submitted"), history=history
    )


def failed_update(request: Any) -> Any:
    final = {"final": True} if IS_OLD else {}
    ids = {"task_id": request.task_id, "context_id": request.context_id}
    return types.TaskStatusUpdateEvent(**ids, status=_status("failed"), **final)


def with_note(task_or_update: Any, text: str, metadata: dict[str, Any]) -> Any:
    """A copy, whose status message ends with this text and also has this metadata."""
    event = deepcopy(task_or_update)
    if IS_OLD:
        message = event.status.message or types.Message(message_id=str(uuid4()), role="agent", parts=[])
        message.parts.append(types.Part(root=types.TextPart(text=text)))
        message.metadata, event.status.message = {**(message.metadata or {}), **metadata}, message
    else:
        message = event.status.message
        message.message_id, message.role = message.message_id or str(uuid4()), types.Role.ROLE_AGENT
        message.parts.add(text=text)
        message.metadata.update(metadata)
    return event


def status_metadata(event: Any) -> dict[str, Any]:
    """Of the status message of a task or an update; empty for any other event."""
    message = getattr(getattr(event, "status", None), "message", None)
    if message is None or not message.metadata:
        return {}
    to_dict = dict if IS_OLD else import_module("google.protobuf.json_format").MessageToDict
    return dict(to_dict(message.metadata))


def interface_of(client: Any) -> tuple[str | None, str, str]:
    """The URL that it sends to, which is None over gRPC; how it speaks; and the tenant that it names."""
    outer = client._transport
    transport = getattr(outer, "_base", outer)
    return getattr(transport, "url", None), type(transport).__name__, getattr(outer, "_tenant", "")


def message_in(request: Any) -> Any:
    """The message that a client's call sends, if it sends one."""
    return request if isinstance(request, types.Message) else getattr(request, "message", None)


def event_in(result: Any) -> Any:
    """The task, message or update in what a client's call returns or yields."""
    if isinstance(result, tuple):
        return result[0]
    if hasattr(result, "DESCRIPTOR") and "payload" in result.DESCRIPTOR.oneofs_by_name:
        return getattr(result, result.WhichOneof("payload") or "message")
    return result


def question_about(task_id: str, request: Any) -> Any:
    """For `get_task`, with the same tenant as this request."""
    if IS_OLD:
        return types.TaskQueryParams(id=task_id, history_length=1)
    return types.GetTaskRequest(id=task_id, history_length=0, tenant=getattr(request, "tenant", ""))


def is_not_found(error: Any) -> bool:
    if IS_OLD:
        code = getattr(getattr(error, "error", None), "code", None) or getattr(error, "status_code", None)
        return code in (-32001, 404)
    return isinstance(error, types.TaskNotFoundError)
