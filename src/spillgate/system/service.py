"""Which service this process belongs to, so that two services never share what they have learned."""

import os
import re
import socket
import sys
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from spillgate.system.workers import main_frames

_APP = re.compile(r"[\w.]+:[A-Za-z_][\w.()]*|.*(?<!__main__)\.py|https?://.*")


def under_test() -> bool:
    """Whether a test is running: pytest's here or in a parent process, or unittest's here."""
    return "PYTEST_CURRENT_TEST" in os.environ or any(main_frames("unittest.case"))


def listening_address() -> str | None:
    """That of the socket that this process has listened on longest; None if there is none, or off Linux.

    Reading it from the process works alike under every server, and no adapter need tell it.
    """
    with suppress(OSError):
        for link in sorted(Path("/proc/self/fd").iterdir(), key=lambda each: int(each.name)):
            with suppress(OSError):
                if link.readlink().name.startswith("socket:"):
                    # Without this flag, a default timeout would make the original non-blocking.
                    kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
                    with socket.fromfd(int(link.name), socket.AF_UNIX, kind) as each:
                        if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                            return repr(each.getsockname())
    return None


def name_on_host(address: str | None, number: int | None) -> str:
    """A digest of the directory, the command line, the address and the shedder's number in its process."""
    return _digest(Path().resolve(), *sys.argv, address, number)


def name_in_fleet(number: int | None) -> str:
    """Pods may differ in their addresses and paths. So this has only the words that may name an app."""
    return _digest(*(Path(word).name for word in sys.argv if _APP.fullmatch(word)), number)


def _digest(*parts: object) -> str:
    return sha256(repr(parts).encode()).hexdigest()[:16]
