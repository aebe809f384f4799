"""What the guard needs of the way by which a call came. `http` and `grpc` are the other two ways."""

from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from spillgate.admission.lane import Permit
from spillgate.admission.request import Request
from spillgate.runtime.driver import Driver
from spillgate.runtime.waiting import admit
from spillgate.terms import Refusal, Refused
from spillgate.wire.claims import Claims


class Binding(Protocol):
    """The way by which a call came."""

    def claims(self) -> Claims | None: ...

    async def admit(self, driver: Driver, request: Request, paced: bool) -> Permit | Refusal | None:
        """None if the caller left meanwhile."""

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
        raise Refused(refusal.reason, refusal.retry_after)
