"""What the guard needs of a call's transport. `Direct` is here; `http` and `grpc` have the others."""

from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from spillgate.admission.lane import Permit
from spillgate.admission.request import Request
from spillgate.runtime.driver import Driver
from spillgate.runtime.waiting import admit
from spillgate.terms import Refusal, Refused
from spillgate.wire.claims import Claims


class Binding(Protocol):
    """The transport by which one call came: HTTP, gRPC, or a direct call in this process."""

    def claims(self) -> Claims | None: ...

    async def admit(self, driver: Driver, request: Request, paced: bool) -> Permit | Refusal | None:
        """Wait for the gate's answer. Returns None if the caller hangs up first."""

    def on_hang_up(self, callback: Callable[[], None]) -> None: ...

    async def refuse(self, refusal: Refusal, attempt_id: bytes | None, context: Any) -> NoReturn: ...


class Direct:
    """A call to the agent by code in this process."""

    def claims(self) -> Claims | None:
        return None

    async def admit(self, driver: Driver, request: Request, paced: bool) -> Permit | Refusal | None:
        return await admit(driver, request, paced=False)

    def on_hang_up(self, callback: Callable[[], None]) -> None:
        pass

    async def refuse(self, refusal: Refusal, attempt_id: bytes | None, context: Any) -> NoReturn:
        raise Refused(refusal.reason, refusal.retry_after, id=refusal.id)
