"""The words that every other package shares."""

from dataclasses import dataclass
from enum import IntEnum, StrEnum
from math import ceil


class Criticality(IntEnum):
    """How much a request matters. Under overload the lowest tier is refused first."""

    SHEDDABLE = 0
    SHEDDABLE_PLUS = 1
    CRITICAL = 2
    CRITICAL_PLUS = 3

    @classmethod
    def parse(cls, name: object) -> "Criticality":
        """Read a tier's name in any letter case, with `-` or `_`. A tier stays as it is."""
        if isinstance(name, cls):
            return name
        try:
            return cls[str(name).strip().upper().replace("-", "_")]
        except KeyError:
            allowed = ", ".join(tier.label for tier in reversed(cls))
            raise ValueError(f"criticality must be one of {allowed}, got {str(name)!r}") from None

    @property
    def label(self) -> str:
        """The name used in headers, logs and reports."""
        return self.name.lower()


class Reason(StrEnum):
    """Why a request was refused."""

    OVERLOAD = "overload"  # no room, and no prospect of any
    STALE = "stale"  # waited too long, in our queue or in front of it
    PRESSURE = "pressure"  # the user's pressure function is past this tier's threshold
    DRAINING = "draining"  # the process is about to stop
    QUOTA = "quota"  # its tenant has used up a quota
    EXPIRED = "expired"  # cannot finish before its deadline


class Outcome(StrEnum):
    """How admitted work ended."""

    SERVED = "served"
    DECLINED = "declined"  # the request itself was at fault, as with HTTP's 4xx
    FAILED = "failed"
    ABANDONED = "abandoned"  # cut short because the caller left
    UPSTREAM_OVERLOADED = "upstream_overloaded"


SERVED = Outcome.SERVED  # reading a member from its enum is slow, and this one is read for every request


@dataclass(slots=True)
class Refusal:
    """The answer to a request that will not run."""

    reason: Reason
    retry_after: float | None = None  # seconds; None when a retry cannot help
    id: str | None = None  # `Shedder.explain` knows it
    origin: str | None = None  # of one that is passed up: the service that refused first, and its id

    @property
    def retry_after_ms(self) -> int | None:
        """Rounded up, so that a caller never comes back early."""
        return None if self.retry_after is None else ceil(self.retry_after * 1000)


class Refused(Exception):
    """Raised in place of work that was refused. None of that work began.

    `local` says that a call was not even sent. `id` is for `Shedder.explain`.
    """

    midway = False  # Spillgate raised it inside other code, which may have done some work before
    origin: str | None = None  # of a task that failed: where the refusal began, if its agent has said so

    def __init__(
        self, reason: Reason, retry_after: float | None = None, *, local: bool = False, id: str | None = None
    ) -> None:
        super().__init__(reason, retry_after)
        self.reason = reason
        self.retry_after = retry_after
        self.local = local
        self.id = id

    def __str__(self) -> str:
        hint = "" if self.retry_after is None else f"; retry after {self.retry_after:.3g} s"
        return f"refused{' locally' if self.local else ''}: {self.reason}{hint}"


class Heard(StrEnum):
    """What an attempt showed of its destination."""

    ACCEPTED = "accepted"  # it took the work on, whatever came of it
    REFUSED = "refused"
    FAILED = "failed"  # unreachable, silent or broken
    NOTHING = "nothing"  # the attempt ended for a reason of the caller's own


@dataclass(frozen=True, slots=True)
class Reply:
    """The end of one attempt, in any protocol."""

    heard: Heard
    retryable: bool = False  # another attempt could fare better
    untouched: bool = False  # no work began
    retry_after: float | None = None
    reason: Reason = Reason.OVERLOAD  # of a refusal
    status: int | None = None  # HTTP's; None when there was no answer
    personal: bool = False  # a limit on this caller, which says nothing about others
    guarded: bool = False  # the refusal is Spillgate's
    unreachable: bool = False  # there was no connection, so the whole host is down
    retried_below: bool = False  # the library has retried it already, so only another endpoint is worth a try
    id: str | None = None  # of a refusal
    origin: str | None = None  # as a `Refusal` has it

    @property
    def turned_away(self) -> bool:
        """Whether the destination would not, or could not, take the work."""
        return (
            self.heard is Heard.REFUSED or self.reason is Reason.EXPIRED or self.untouched or self.unreachable
        )
