"""A PostgreSQL of our own, in a temporary folder. It listens only on a Unix socket in that folder."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

USER = "postgres"
START_TIMEOUT = 30.0  # seconds


@contextmanager
def postgres(schema, **settings):
    """Yields the folder, which clients take as their host. `schema` is SQL to run first."""
    programs = _programs()
    with TemporaryDirectory(prefix="spillgate-") as folder:
        how = {"cwd": folder}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            shutil.chown(folder, USER, USER)
            how |= {"user": USER, "group": USER, "extra_groups": []}
        data, log = Path(folder, "data"), Path(folder, "log")
        create = [
            programs / "initdb",
            "-D",
            data,
            "-U",
            USER,
            "--auth=trust",
            "--no-sync",
            "--no-locale",
            "--encoding=UTF8",
        ]
        subprocess.run(create, check=True, stdout=subprocess.DEVNULL, **how)
        settings |= {"listen_addresses": "", "unix_socket_directories": folder, "port": 5432, "fsync": "off"}
        options = [f"--{name}={value}" for name, value in settings.items()]
        with log.open("wb") as output:
            process = subprocess.Popen([programs / "postgres", "-D", data, *options], stderr=output, **how)
        try:
            address = ["-h", folder, "-p", "5432", "-U", USER, "-d", "postgres"]
            deadline = time.monotonic() + START_TIMEOUT
            while subprocess.run([programs / "pg_isready", "-q", *address]).returncode:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"PostgreSQL did not start:\n{log.read_text()}")
                time.sleep(0.05)
            subprocess.run([programs / "psql", "-qX", *address, "-c", schema], check=True)
            yield folder
        finally:
            process.send_signal(signal.SIGQUIT)  # it ends its own children, and does not wait for queries
            process.wait()


def installed():
    return [program.parent for program in Path("/usr/lib/postgresql").glob("*/bin/postgres")]


def _programs():
    """The folder of the newest version that Debian's packages have installed."""
    if not (found := installed()):
        raise SystemExit("This benchmark needs PostgreSQL: apt-get install postgresql")
    return max(found, key=lambda folder: float(folder.parent.name))
