"""Every client does every job, and the manual says so."""

import pytest

from matrix import table
from matrix.driver import COMMANDS
from matrix.plan import JOBS, checks_that_fail


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.name)
@pytest.mark.parametrize("client", COMMANDS)
def test_cell(results, client, job):
    failures = results.failures[client, job.name]
    print(*[f"{check}: {how}" for check, how in failures.items()], results.logged[client], sep="\n")
    assert set(failures) == checks_that_fail(client, job)


@pytest.mark.millrace_only
def test_the_manual_shows_what_was_measured(results, pytestconfig):
    if len(results.failures) < len(COMMANDS) * len(JOBS):
        pytest.skip("only a part of the matrix was run")
    measured = table.render(results)
    if pytestconfig.option.record:
        table.publish(measured)
    assert table.published() == measured, "run tests/interop/kafka/matrix/run --record"
