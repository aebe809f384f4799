import subprocess
import sys

import pytest

from spillgate import Rule, Shedder, ShedMiddleware
from spillgate.testing import refusing


async def coroutine_function(*args):
    return None


def middleware(**options):
    return ShedMiddleware(coroutine_function, **options)


def admit(**options):
    return Shedder().admit(**options)


def enter_refusing(**options):
    with refusing(**options):
        pass


WRONG = {
    Shedder: {
        "limit": [0, 1.5, "8", True],
        "lanes": [["a"], {"a": 0}, {1: 1}],
        "max_wait": [-1, float("nan"), float("inf"), "1"],
        "max_queue": [0, 1.5],
        "pressure": [0.5, coroutine_function],
        "mode": ["on"],
        "clock": [0],
    },
    admit: {"route": [1], "criticality": ["urgent"], "time_left": ["1", float("nan")], "attempt": [0]},
    middleware: {
        "shedder": [8],
        "rules": [["/a"], {"search": "critical"}, {"FETCH /a": "critical"}, coroutine_function],
        "trust": ["yes", coroutine_function],
        "status": [500],
        "cancel": [1],
    },
    Rule: {"criticality": ["urgent"], "lane": [1], "exempt": ["yes"], "route": [1]},
    enter_refusing: {"shedder": ["stale"], "reason": ["tired"], "retry_after": [-1, float("inf")]},
}
CASES = [(make, name, value) for make in WRONG for name, values in WRONG[make].items() for value in values]


@pytest.mark.parametrize(("make", "name", "value"), CASES)
def test_a_wrong_option_is_named_with_what_is_allowed(make, name, value):
    with pytest.raises(ValueError, match=rf"{name}.* must be .+, got .+"):
        make(**{name: value})


def test_a_shedder_option_given_to_the_middleware_is_pointed_to_its_place():
    with pytest.raises(TypeError, match=r"shedder=Shedder\(limit=8\)"):
        middleware(limit=8)


@pytest.mark.parametrize(
    ("name", "value"), [("SPILLGATE_MODE", "on"), ("SPILLGATE_LIMIT", "0"), ("SPILLGATE_LIMIT", "ten")]
)
def test_a_wrong_environment_variable_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)

    with pytest.raises(ValueError, match=f"{name} must be .+, got '{value}'"):
        Shedder()


@pytest.mark.parametrize(("in_code", "expected"), [(None, 7), (3, 3)])
def test_the_limit_in_the_environment_applies_unless_the_code_gives_one(monkeypatch, in_code, expected):
    monkeypatch.setenv("SPILLGATE_LIMIT", "7")
    shedder = Shedder(limit=in_code)

    with shedder.admit():
        assert shedder.snapshot().lanes[0].limit == expected


def test_the_mode_in_the_environment_overrules_the_code(monkeypatch):
    monkeypatch.setenv("SPILLGATE_MODE", " OFF ")
    shedder = Shedder(mode="enforce")

    with shedder.admit(time_left=0):
        assert (shedder.mode, shedder.snapshot().admitted) == ("off", 0)


def test_importing_the_package_loads_only_the_standard_library():
    script = "import sys; old = {*sys.modules}; import spillgate.testing; print(*{*sys.modules} - old)"

    loaded = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=30).split()

    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names == {"spillgate"}
