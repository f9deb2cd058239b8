"""Runs the chosen cells of the matrix, all clients at once, so that their waiting overlaps."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from harness.clients import Clients
from harness.cluster import Cluster

from matrix.driver import Driver
from matrix.plan import LOGS, Job
from matrix.reference import write_log
from matrix.trial import Trial


@dataclass
class Results:
    versions: dict[str, str] = field(default_factory=dict)
    # By client and job: the checks that failed, and how.
    failures: dict[tuple[str, str], dict[str, str]] = field(default_factory=dict)
    # By client: the end of what its driver logged.
    logged: dict[str, str] = field(default_factory=dict)


class Faults:
    """The steps that happen once, when every trial of the stage has got that far."""

    def __init__(self, cluster: Cluster):
        self._cluster = cluster

    def kill(self, node: int) -> None:
        self._cluster.heal()
        self._cluster.kill(node)


def run_matrix(cluster: Cluster, cells: list[tuple[str, Job]], folder: Path) -> Results:
    results = Results()
    with ExitStack() as stack:
        clients = stack.enter_context(closing(Clients(cluster.bootstrap, {"log_level": 0})))
        # If the run is interrupted, the drivers end first, and so the trials end at once.
        pool = stack.enter_context(ThreadPoolExecutor(len(cells) + len(LOGS)))
        drivers = {
            client: stack.enter_context(closing(Driver(client, cluster, folder)))
            for client in {client for client, _ in cells}
        }
        wanted = {step["log"] for _, job in cells for step in job.steps if "log" in step}
        logs = {name: pool.submit(write_log, clients, **LOGS[name]) for name in wanted}
        for client, driver in drivers.items():
            results.versions[client] = driver.start("version").result()
        for stage in sorted({job.stage for _, job in cells}):
            began = time.monotonic()
            trials = {
                (client, job.name): Trial(job, drivers[client], clients, logs)
                for client, job in cells
                if job.stage == stage
            }
            _run_stage(pool, Faults(cluster), list(trials.values()))
            results.failures |= {cell: trial.failures for cell, trial in trials.items()}
            print(f"stage {stage} took {time.monotonic() - began:.0f} s")
        cluster.assert_running()
        for client, driver in drivers.items():
            results.logged[client] = "\n".join(driver.process.errors().splitlines()[-30:])
    return results


def _run_stage(pool: ThreadPoolExecutor, faults: Faults, trials: list[Trial]) -> None:
    def is_fault(step: dict) -> bool:
        return hasattr(faults, step["do"])

    faulty = [trial.job for trial in trials if any(map(is_fault, trial.job.steps))]
    if not faulty:
        list(pool.map(lambda trial: trial.run(trial.job.steps), trials))
        return
    assert all(trial.job is faulty[0] for trial in trials), "a job with faults needs its own stage"
    for fault, grouped in groupby(faulty[0].steps, is_fault):
        steps = list(grouped)
        if fault:
            for step in steps:
                getattr(faults, step["do"])(step["node"])
        else:
            list(pool.map(Trial.run, trials, [steps] * len(trials)))
