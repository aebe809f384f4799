"""What a handler may do with its tenant's quotas."""

import asyncio
from difflib import get_close_matches
from math import inf

from spillgate.admission.lane import Permit, Ticket
from spillgate.admission.request import STALLED
from spillgate.admission.tenancy.plans import plan_of
from spillgate.admission.tenancy.prices import next_price_check
from spillgate.config.checks import is_number, require
from spillgate.config.tenants import bounded
from spillgate.runtime.context import current, refused_midway
from spillgate.runtime.driver import Driver
from spillgate.runtime.waiting import wait_for_turn
from spillgate.system.log import logger
from spillgate.terms import Refusal

MOST_TYPOS = 100  # unknown resource names remembered, so that each is warned about only once

_typos: set[str] = set()


def charge(**amounts: float) -> None:
    """Count what the request being served has used against its tenant's quotas: `charge(tokens=1200)`."""
    for driver, permit, resource, amount in _checked_amounts(amounts):
        driver.charge(permit, resource, amount)


def reserve(**amounts: float) -> None:
    """Set aside what the request being served expects to use, until it charges that or ends.

    It raises `Refused` if its tenant has nothing left.
    """
    for driver, permit, resource, amount in _checked_amounts(amounts):
        if (refusal := driver.reserve(permit, resource, amount)) is not None:
            raise refused_midway(refusal)


async def identify(tenant: object) -> None:
    """Name the tenant of the request being served, once the app has authenticated it. None is anonymous.

    It raises `Refused` if that tenant has used up a quota.
    """
    context, name = current(), None if tenant is None else bounded(str(tenant)) or None
    if (admission := context.admission) is None:
        return
    driver, permit = admission
    answer = driver.identify(permit, name, 0.0)
    if answer is False:
        answer = await _wait_for_price(driver, permit, name)
    if isinstance(answer, Refusal):
        raise refused_midway(answer)
    context.rename(name, plan_of(driver.policy.tenants, name).max_criticality)


async def _wait_for_price(driver: Driver, permit: Permit, tenant: str | None) -> Refusal | bool:
    """Ask again until `Driver.identify` decides. Meanwhile the work's slot is free for other tenants."""
    began, moved = driver.clock(), driver.move(permit, STALLED)
    while (answer := driver.identify(permit, tenant, waited := driver.clock() - began)) is False:
        await asyncio.sleep(next_price_check(waited))
    if moved and isinstance(ticket := driver.resume(permit), Ticket):
        await wait_for_turn(driver, ticket)
    return answer


def _checked_amounts(amounts: dict[str, float]) -> list[tuple[Driver, Permit, str, float]]:
    admission = current().admission
    for resource, amount in amounts.items():
        require(is_number(amount, 0) and amount < inf, resource, "a number from 0 up", amount)
        if admission is not None and resource not in admission[0].resources:
            _name_typo(resource, admission[0].resources)
    return [] if admission is None else [(*admission, *each) for each in amounts.items()]


def _name_typo(resource: str, known: frozenset[str]) -> None:
    if known and resource not in _typos and len(_typos) < MOST_TYPOS:
        _typos.add(resource)
        for near in get_close_matches(resource.lower(), known, n=1, cutoff=0.75):
            logger.warning("no quota counts %r, so it is not charged; did you mean %r?", resource, near)
