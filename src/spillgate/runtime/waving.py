"""Work that runs on a pass of its calm route. It gets a permit only if something asks for one."""

from spillgate.admission.lane import Permit
from spillgate.admission.limit.passes import Passes
from spillgate.admission.request import Request
from spillgate.runtime.context import CURRENT, NO_REQUEST
from spillgate.runtime.driver import Driver
from spillgate.runtime.serving import Serving


class Waved(Serving):
    """It begins as it is made, in the task `owner`. Ask `passes.admits` first."""

    # Every request of a busy route comes here, so what seldom changes is left to the class.
    _outer = _token_payer = _thread = escaped = refusal = None
    seated: Permit | None = None
    answered: float | None = None
    awaits_piece = _has_slot = True

    def __init__(
        self, driver: Driver, passes: Passes, request: Request, vouched: Request, now: float, owner: object
    ) -> None:
        self._driver = driver
        self._request = vouched
        self._owner = owner
        self._passes = passes
        self.request = request
        self.started = now
        passes.take(self)
        self._token = CURRENT.set(self)

    @property
    def permit(self) -> Permit:  # type: ignore[override]
        if self.seated is None:
            with self._driver.lock:
                self._passes.seat([self])
        return self.seated or Permit(self.request, None, self.started)  # it has ended

    _permit = permit

    def note_answer(self) -> None:
        self.answered = self._driver.clock()
        if self.seated is not None:
            self.seated.answered = self.answered

    def leave_slot(self) -> None:
        self._has_slot = False
        self._driver.unshare(self.permit)

    def finish(self) -> None:
        self._request = NO_REQUEST
        self._leave()
        on_pass = self._passes.finish(self, self._driver.clock() if self._passes.recorded else 0.0)
        if not on_pass and self._has_slot:
            self._driver.unshare(self.permit)
