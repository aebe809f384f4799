"""The promise that no work began: who may make it, and on what evidence. Only with it is a POST sent again.

1. A server makes it only for the request that it is answering, and only before it has called the app. It
   removes the promise from all that the app sends, which may be relaying a refusal from further down.
2. A client believes it only if it echoes the id of this very attempt.
3. A client assumes it only when its own attempt could not connect, or raised `Refused`.
   An error that comes out of an app in the same process, or out of another call, is no evidence.
4. A client passes it on, or makes it for a local refusal, only if it holds for the whole call: for every
   attempt, and with no redirect or challenge answered before.

Work that has begun is never answered with 408, which browsers and some libraries send again by themselves.
"""

from collections.abc import Callable
from traceback import walk_tb

REFUSED = b"spillgate-refused"

# The parameters by which an ASGI or a WSGI app is known, whichever transport calls it.
_APP_PARAMETERS = frozenset({"receive", "start_response"})
_IN_PROCESS = ("_transports.asgi", "_transports.wsgi", "testclient")
_SENDING = "_send_single_request"  # every call of httpx passes through it


def is_promised(header: Callable[[str], object], attempt_id: str | None) -> bool:
    """`header` finds a value of the answer by its name in lower case."""
    return bool(attempt_id and header(REFUSED.decode())) and header("spillgate-attempt-id") == attempt_id


def is_own_error(error: BaseException) -> bool:
    """Whether an error that an attempt has just raised is about the attempt itself."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    return sum(frame.f_code.co_name == _SENDING for frame in frames) <= 1 and not any(
        frame.f_globals.get("__name__", "").endswith(_IN_PROCESS)
        or _APP_PARAMETERS.intersection(frame.f_code.co_varnames[: frame.f_code.co_argcount])
        for frame in frames
    )
