"""Stands in for a container engine: the image's files as the root, and a network namespace each.

The commands, variables, paths, ports and host names are those of the files in deploy/, unchanged.
"""

import json
import os
import re
import shlex
import shutil
from collections.abc import Callable
from pathlib import Path

from harness.process import Process, output_of
from harness.waiting import await_true
from machine import DEPLOY, MILLRACE

BRIDGE, NETWORK = "stage", "10.9.0"
# Waits for its network, as an engine would.
ENTER = 'read -r _; mount --rbind /proc "$0/proc" && exec "$@"'


def instruction(name: str) -> str:
    return re.search(rf"^{name} (.*)$", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)[1]


def address(number: int) -> str:
    return f"{NETWORK}.{10 + number}"


class Stage:
    def __init__(self, folder: Path, spawn: Callable[..., Process]):
        self._folder, self._spawn = folder, spawn
        self._hosts = folder / "hosts"
        self._hosts.write_text("127.0.0.1 localhost\n")
        output_of("mount", "--bind", self._hosts, "/etc/hosts")
        output_of(DEPLOY / "image-root", MILLRACE, folder / "image")
        output_of(*f"ip link add {BRIDGE} up type bridge".split())
        output_of(*f"ip address add {NETWORK}.1/24 dev {BRIDGE}".split())

    def close(self) -> None:
        output_of("ip", "link", "delete", BRIDGE)
        output_of("umount", "/etc/hosts")

    def name(self, number: int, host: str) -> None:
        """Gives a container a name, for itself and all others. Do this before any starts."""
        with self._hosts.open("a") as hosts:
            hosts.write(f"{address(number)} {host}\n")

    def root(self, number: int) -> Path:
        root = self._folder / f"container-{number}"
        if not root.exists():
            for part in (self._folder / "image").iterdir():
                shutil.copytree(part, root, copy_function=os.link, dirs_exist_ok=True)
            (root / "proc").mkdir()
            (root / "etc").mkdir()
            os.link(self._hosts, root / "etc/hosts")
        return root

    def start(self, number: int, arguments: list[str], variables: dict[str, str]) -> Process:
        command = [*json.loads(instruction("ENTRYPOINT")), *arguments]
        process = self._spawn(
            f"node-{number}",
            *["unshare", "--net", "--mount", "sh", "-c", ENTER, self.root(number)],
            *self._inside(number, variables, command),
        )
        own = os.readlink("/proc/self/ns/net")
        await_true("a namespace", lambda: os.readlink(f"/proc/{process.pid}/ns/net") != own)
        link = f"to-{process.pid}"
        pair = f"type veth peer name eth0 netns {process.pid}"
        output_of(*f"ip link add {link} up master {BRIDGE} {pair}".split())
        for step in (
            "link set lo up",
            "link set eth0 up",
            f"address add {address(number)}/24 dev eth0",
        ):
            output_of("nsenter", "--net", "--target", process.pid, "ip", *step.split())
        process.tell("go")
        return process

    def execute(
        self, number: int, process: Process, variables: dict[str, str], command: list[str]
    ) -> str:
        """Runs a command in a container, as a health check is."""
        return output_of(
            "nsenter", "--net", "--target", process.pid, *self._inside(number, variables, command)
        )

    def _inside(self, number: int, variables: dict[str, str], command: list[str]) -> list[object]:
        given = [
            *shlex.split(instruction("ENV")),
            *(f"{key}={value}" for key, value in variables.items()),
        ]
        return [
            "env",
            "--ignore-environment",
            *given,
            shutil.which("chroot"),
            self.root(number),
            *command,
        ]
