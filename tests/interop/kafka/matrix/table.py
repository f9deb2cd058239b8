"""The results as the table in docs/kafka.md."""

from pathlib import Path

from matrix.driver import COMMANDS
from matrix.plan import JOBS, LIMITS, Job, checks_that_fail, limit_of
from matrix.runner import Results

MANUAL = Path(__file__).resolve().parents[4] / "docs/kafka.md"
START, END = "<!-- tests/interop/kafka/matrix/run --record writes this part -->\n", "<!-- end -->\n"


def render(results: Results) -> str:
    def cell(client: str, job: Job) -> str:
        failed = results.failures[client, job.name].keys()
        if not failed:
            return "Yes"
        if failed != checks_that_fail(client, job):
            return "**No**"
        return f"Note {LIMITS.index(limit_of(client, job)) + 1}"

    rows = [["Client", *[job.title for job in JOBS]], ["---"] * (len(JOBS) + 1)]
    for client in COMMANDS:
        name = "Java" if client.startswith("java-") else client
        rows.append([f"{name} {results.versions[client]}", *[cell(client, job) for job in JOBS]])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    notes = "".join(f"{number}. {limit.why}\n" for number, limit in enumerate(LIMITS, 1))
    return f"\n{table}\n{notes}\n"


def published() -> str:
    return MANUAL.read_text().split(START)[1].split(END)[0]


def publish(table: str) -> None:
    MANUAL.write_text(MANUAL.read_text().replace(START + published(), START + table))
