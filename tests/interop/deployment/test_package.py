"""The tarball, the .deb, and the systemd unit in it."""

import json
import re
import signal
import subprocess
import tarfile
from pathlib import Path

import pytest
from harness.process import output_of
from harness.waiting import await_equal
from machine import DEPLOY, MILLRACE, fetch


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """The tarball, and the folder into which the .deb is unpacked."""
    out = tmp_path_factory.mktemp("packages")
    tarball, deb = output_of(DEPLOY / "package", "--binary", MILLRACE, "--out", out).splitlines()
    output_of("dpkg-deb", "--extract", deb, out / "root")
    return Path(tarball), out / "root"


def test_both_have_the_binary_the_completions_and_the_proto_files(packages):
    tarball, root = packages
    with tarfile.open(tarball) as archive:
        packed = {it.name.split("/", 1)[1] for it in archive if it.isfile()}
    assert packed == {
        str(it.relative_to(root / "usr")) for it in (root / "usr").rglob("*") if it.is_file()
    }
    protos = {
        f"share/millrace/{it.relative_to(DEPLOY.parent)}"
        for it in (DEPLOY.parent / "proto").rglob("*.proto")
    }
    assert protos and {"bin/millrace", "share/zsh/vendor-completions/_millrace", *protos} <= packed
    complete = """source "$0"; COMP_WORDS=(millrace acl gr) COMP_CWORD=2
        _millrace millrace gr acl; echo "${COMPREPLY[@]}"; """
    assert (
        output_of("bash", "-c", complete, root / "usr/share/bash-completion/completions/millrace")
        == "grant\n"
    )


def test_dev_and_bench_run_from_the_package(packages, spawn, tmp_path):
    millrace = packages[1] / "usr/bin/millrace"
    dev = spawn("dev", millrace, "dev", "--dir", tmp_path / "data")
    dev.await_output("The console is at http://127.0.0.1:7600")
    assert "<title>Millrace" in fetch("http://127.0.0.1:7600")
    report = json.loads(
        output_of(millrace, "bench", "--duration", "500ms", "--rate", 1000, "--json")
    )
    assert (report["records"] > 0, report["lost"]) == (True, 0)
    assert dev.stop(signal.SIGINT) == 0


def test_systemd_accepts_the_unit_as_hardened_and_its_command_serves(packages, spawn, tmp_path):
    root = packages[1]
    unit = tmp_path / "millrace.service"
    text = (root / "lib/systemd/system/millrace.service").read_text()
    # The only change is where the package lies.
    unit.write_text(re.sub(r"(ExecStart=|--config |file:)/", rf"\1{root}/", text))
    verified = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    # It reports a misspelt setting without failing.
    assert (verified.returncode, verified.stderr) == (0, "")
    output_of("systemd-analyze", "security", "--offline=true", "--threshold=15", unit)

    state = re.search(r"^StateDirectory=(.*)$", text, re.MULTILINE)[1]
    assert f"RequiresMountsFor=/var/lib/{state}\n" in text
    assert re.search(r"^After=.*time-sync.target", text, re.MULTILINE)

    command = re.search(r"^ExecStart=(.*)$", unit.read_text(), re.MULTILINE)[1]
    with_state = "mount -t tmpfs state /var/lib && exec " + command
    node = spawn("node", "unshare", "--mount", "sh", "-c", with_state)
    await_equal("the node to be ready", "ready\n", lambda: fetch("http://127.0.0.1:7600/readyz"))
    assert Path(f"/proc/{node.pid}/root/var/lib/{state}/journal").is_dir()
    assert node.stop() == 0
