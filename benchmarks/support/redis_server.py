"""A redis-server of our own on loopback, which can be frozen, killed and started again empty."""

import signal
import socket
import subprocess
import time

from spillgate.lab.process import HOST, free_port


class RedisServer:
    def __init__(self, program="redis-server", *options):
        self.port = free_port()
        self.url = f"redis://{HOST}:{self.port}"
        self._program, self._options = program, options
        self._process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.kill()

    def start(self):
        command = [self._program, "--bind", HOST, "--port", str(self.port), "--save", "", *self._options]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        while self._process.poll() is None:
            try:
                return socket.create_connection((HOST, self.port)).close()
            except OSError:
                time.sleep(0.01)
        raise RuntimeError("redis-server did not start")

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def kill(self):
        self._process.kill()
        self._process.wait()
