"""The command's end of a worker."""

import contextlib
import json
import os
import subprocess
from pathlib import Path
from typing import Any

import psutil

from benchmarks.sides import ROOT


class Client:
    """Starts the worker at once, and again when asked after a crash. One that cannot start answers with its error."""

    def __init__(self, command: list[str], env: dict[str, str], log: Path) -> None:
        inherited = {name: value for name, value in os.environ.items() if name not in ("FLA_GLUON", "DISABLE_MMA_V3")}
        self.command, self.env, self.log = command, inherited | {"OMP_NUM_THREADS": "1"} | env, log
        log.write_text("")
        self.start()

    def start(self) -> None:
        with self.log.open("a") as log:
            self.process: Any = subprocess.Popen(
                self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, cwd=ROOT, env=self.env
            )
        self.greeting: dict[str, Any] | None = None
        self.crashed = False

    def receive(self) -> dict[str, Any]:
        if line := self.process.stdout.readline():
            return json.loads(line)
        status, tail = self.process.wait(), self.log.read_text(errors="replace")[-2000:].rstrip()
        return {"error": f"{tail}\nThe worker exited with status {status}; see {self.log}", "last": True}

    def facts(self) -> dict[str, Any]:
        """Waits until the worker is ready."""
        if self.greeting is None:
            self.greeting = self.receive()
        return self.greeting

    def ask(self, request: str) -> dict[str, Any]:
        if self.crashed:
            self.start()
        if "error" in self.facts():
            return {"error": self.facts()["error"]}
        with contextlib.suppress(BrokenPipeError):  # `receive` reports the exit.
            os.write(self.process.stdin.fileno(), f"{request}\n".encode())
        reply = self.receive()
        if reply.pop("last", False):
            self.close()
            self.crashed = True
        return reply

    def close(self) -> None:
        if self.process.poll() is None:
            for child in psutil.Process(self.process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
        with self.process:
            self.process.kill()
