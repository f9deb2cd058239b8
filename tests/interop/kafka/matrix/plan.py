"""The jobs, logs and limits of jobs.toml."""

import tomllib
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Job:
    name: str
    title: str
    stage: int
    steps: list[dict]


@dataclass(frozen=True)
class Limit:
    client: str
    jobs: list[str]
    checks: list[str]
    why: str


_PLAN = tomllib.loads(Path(__file__).with_name("jobs.toml").read_text())

JOBS = [Job(**job) for job in _PLAN["job"]]
LIMITS = [Limit(**limit) for limit in _PLAN["limit"]]
LOGS: dict[str, dict] = _PLAN["log"]


def limit_of(client: str, job: Job) -> Limit | None:
    return next((each for each in LIMITS if each.client == client and job.name in each.jobs), None)


def checks_that_fail(client: str, job: Job) -> set[str]:
    limit = limit_of(client, job)
    return set(limit.checks) if limit else set()
