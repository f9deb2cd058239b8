"""Child processes, with their output in files."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

from harness.waiting import PATIENCE_SECONDS, await_true


def output_of(*command: object, stdin: str = "") -> str:
    """Runs a command that must succeed."""
    arguments = [str(part) for part in command]
    done = subprocess.run(
        arguments, input=stdin, capture_output=True, text=True, timeout=PATIENCE_SECONDS
    )
    assert done.returncode == 0, f"{' '.join(arguments)}\n{done.stdout}\n{done.stderr}"
    return done.stdout


class Process:
    """Runs in a process group of its own, so that `kill` leaves no child behind."""

    def __init__(self, stem: Path, *command: object):
        self.name = stem.name
        self._stdout, self._stderr = stem.with_suffix(".out"), stem.with_suffix(".err")
        with self._stdout.open("ab") as stdout, self._stderr.open("ab") as stderr:
            self._child = subprocess.Popen(
                [str(part) for part in command],
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
                # Not a session, to which Linux would give as much processor time as to all of the
                # Rust tests that run beside this suite.
                process_group=0,
            )

    @property
    def pid(self) -> int:
        return self._child.pid

    def is_running(self) -> bool:
        return self._child.poll() is None

    def tell(self, *lines: str) -> None:
        self._child.stdin.write("".join(f"{line}\n" for line in lines).encode())
        self._child.stdin.flush()

    def lines(self) -> list[str]:
        """The complete lines of standard output so far."""
        return self._stdout.read_text(errors="replace").split("\n")[:-1]

    def events(self, name: str) -> list[dict]:
        """The JSON lines with this name, as Kafka's verifiable clients print them."""
        return [json.loads(line) for line in self.lines() if f'"name":"{name}"' in line]

    def errors(self) -> str:
        return self._stderr.read_text(errors="replace")

    def tail(self, count: int = 30) -> str:
        lines = self.lines()[-count:] + self.errors().splitlines()[-count:]
        return "\n".join(line[:400] for line in lines)

    def assert_running(self) -> None:
        assert self.is_running(), f"{self.name} exited with {self._child.poll()}\n{self.tail()}"

    def await_output(self, text: str) -> None:
        def printed() -> bool:
            self.assert_running()
            return text in "\n".join([*self.lines(), self.errors()])

        await_true(f"{self.name} printing {text!r}", printed)

    def wait(self, seconds: float = PATIENCE_SECONDS) -> int:
        return self._child.wait(seconds)

    def send(self, request: signal.Signals) -> None:
        self._child.send_signal(request)

    def stop(self, request: signal.Signals = signal.SIGTERM) -> int:
        self._child.send_signal(request)
        return self.wait()

    def kill(self) -> None:
        if self._child.stdin.closed:
            return
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)
        self.wait()
        with contextlib.suppress(BrokenPipeError):
            self._child.stdin.close()
