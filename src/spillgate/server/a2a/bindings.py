"""What the guard needs of a call's transport. `http` and `grpc` extend it."""

from collections.abc import Callable
from typing import Any, NoReturn

from spillgate.admission.lane import Permit
from spillgate.admission.request import Request
from spillgate.runtime.driver import Driver
from spillgate.runtime.waiting import admit
from spillgate.terms import Refusal, Refused
from spillgate.wire.claims import Claims


class Binding:
    """As it stands, that of a call by code in this process."""

    def claims(self) -> Claims | None:
        return None

    async def admit(self, driver: Driver, request: Request, paced: bool) -> Permit | Refusal | None:
        """Wait for the gate's answer. Returns None if the caller hangs up first."""
        return await admit(driver, request, paced=False)

    def on_hang_up(self, callback: Callable[[], None]) -> None:
        pass

    async def refuse(self, refusal: Refusal, attempt_id: bytes | None, context: Any) -> NoReturn:
        raise Refused(refusal.reason, refusal.retry_after, id=refusal.id)
