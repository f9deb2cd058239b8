"""Runs the chosen cells once. Each test then looks at its own."""

import pytest

from matrix.runner import Results, run_matrix


def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="write the table in docs/kafka.md")


@pytest.fixture(scope="session")
def results(clusters, request, tmp_path_factory) -> Results:
    chosen = [test.callspec.params for test in request.session.items if hasattr(test, "callspec")]
    cells = [(each["client"], each["job"]) for each in chosen]
    return run_matrix(clusters.get("shared"), cells, tmp_path_factory.mktemp("drivers"))
