"""What the run as a whole must have compared. These come last."""

import pytest

from differential.accepted import entries
from differential.wire import api_name

# No well-formed request makes Kafka answer these with an error, so a malformed one must do.
CANNOT_FAIL = {
    "ApiVersions": range(3),
    "DescribeCluster": range(1),
    "DescribeLogDirs": range(3),
    "ListGroups": range(6),
    "ListTransactions": range(2),
}
# Both list these and refuse them.
CANNOT_SUCCEED = {"Produce": range(3)}


@pytest.fixture(autouse=True)
def whole_run(pytestconfig):
    if pytestconfig.option.keyword or pytestconfig.option.markexpr:
        pytest.skip("only some scenarios were run")


def test_the_tally_has_a_good_and_a_bad_request_at_every_listed_version(tally):
    assert tally.listed
    gaps = []
    for key, versions in tally.listed.items():
        api = api_name(key)
        for outcome in ("good", "bad", "closed"):
            lacking = [
                version
                for version in versions
                if outcome not in tally.outcomes[api, version]
                and (outcome == "closed" or version not in CANNOT_SUCCEED.get(api, ()))
                and (outcome != "bad" or version not in CANNOT_FAIL.get(api, ()))
            ]
            gaps += [f"{api}: no {outcome} answer at {lacking}"] if lacking else []
    assert not gaps, "\n".join(gaps)


def test_the_tally_has_every_accepted_difference(tally):
    assert [entry.what for entry in entries() if entry not in tally.occurred] == []
