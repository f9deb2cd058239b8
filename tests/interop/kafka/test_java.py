"""Runs each class of JUnit scenarios in java/src."""

import pytest
from harness.control import control_endpoint
from harness.jvm import SUITE, java

MARKS = {"IdleConnectionTest": pytest.mark.layout("impatient")}
CLASSES = [
    pytest.param(source.stem, marks=MARKS.get(source.stem, ()))
    for source in sorted(SUITE.glob("java/src/*Test.java"))
]


@pytest.mark.parametrize("scenarios", CLASSES)
def test_java_client(scenarios, cluster, spawn, tmp_path, pytestconfig):
    with control_endpoint(cluster) as control:
        properties = [
            f"broker={pytestconfig.option.broker}",
            f"bootstrap={cluster.bootstrap}",
            f"control={control}",
        ]
        junit = spawn(
            "junit",
            *java(tmp_path, "org.junit.platform.console.ConsoleLauncher", *properties),
            *["execute", "--select-class", f"millrace.interop.{scenarios}", "--fail-if-no-tests"],
            *["--include-methodname", f".*({pytestconfig.option.junit}).*"],
            *["--disable-banner", "--disable-ansi-colors"],
        )
        status = junit.wait(seconds=900)
    print(*junit.lines(), sep="\n")
    assert status == 0, "JUnit's report is in the captured output"
