"""compose.yaml, and Prometheus with the rules and the dashboard beside it."""

import json
import re
import urllib.parse

import pytest
import yaml
from harness.forwarder import Forwarder
from harness.process import output_of
from harness.waiting import await_equal, await_true
from machine import DEPLOY, MILLRACE, fetch, fetch_json
from stage import address

PROMETHEUS = "http://127.0.0.1:9090/api/v1"


@pytest.fixture
def services():
    compose = ["docker-compose", "--file", DEPLOY / "compose.yaml", "--profile", "prometheus"]
    return json.loads(output_of(*compose, "config", "--format", "json"))["services"]


@pytest.fixture
def nodes(stage, services):
    """Each node's process, once its health check passes."""
    wanted = {number: services[f"node-{number}"] for number in (1, 2, 3)}
    for number in wanted:
        stage.name(number, f"node-{number}")
    nodes = {n: stage.start(n, it["command"], it["environment"]) for n, it in wanted.items()}
    published = [
        Forwarder(f"{port['host_ip']}:{port['published']}", f"{address(number)}:{port['target']}")
        for number, service in wanted.items()
        for port in service["ports"]
    ]

    def is_healthy(number: int) -> bool:
        nodes[number].assert_running()
        service = wanted[number]
        try:
            return stage.execute(
                number, nodes[number], service["environment"], service["healthcheck"]["test"][1:]
            )
        except AssertionError:
            return False

    try:
        await_true("the health checks to pass", lambda: all(map(is_healthy, nodes)))
        yield nodes
    finally:
        for forwarder in published:
            forwarder.close()


def test_clients_on_the_host_and_in_the_network_are_told_addresses_that_they_can_use(nodes):
    output_of(MILLRACE, "topic", "create", "log")
    output_of(MILLRACE, "produce", "log", stdin="from the host\n")
    for broker, told in [
        ("127.0.0.1:9093", ["127.0.0.1:9092", "127.0.0.1:9093", "127.0.0.1:9094"]),
        ("node-2:19092", ["node-1:19092", "node-2:19092", "node-3:19092"]),
    ]:
        listing = json.loads(output_of("kcat", "-b", broker, "-L", "-J"))
        assert sorted(each["name"] for each in listing["brokers"]) == told
        assert output_of("kcat", "-b", broker, "-C", "-e", "-t", "log") == "from the host\n"
    assert fetch("http://127.0.0.1:7601/readyz") == "ready\n"
    # The engine would restart a container that exits.
    output_of(MILLRACE, "topic", "alter", "log", "--replicas", 1)
    output_of(MILLRACE, "cluster", "decommission", 3, "--yes")
    nodes[3].await_output("idles until it is stopped")
    assert nodes[3].stop() == 0
    assert output_of(MILLRACE, "consume", "log", "--until-end") == "from the host\n"


def query(expression: str) -> list[dict]:
    answer = fetch_json(f"{PROMETHEUS}/query?{urllib.parse.urlencode({'query': expression})}")
    return answer.get("data", {}).get("result", [])


def test_prometheus_scrapes_the_nodes_and_has_all_that_the_dashboard_and_alerts_name(
    nodes, services, spawn, tmp_path
):
    (volume,) = services["prometheus"]["volumes"]
    config = f"{volume['source']}/prometheus.yml"
    assert "rules found" in output_of("promtool", "check", "config", config)
    spawn(
        "prometheus",
        "prometheus",
        f"--config.file={config}",
        f"--storage.tsdb.path={tmp_path}/tsdb",
        "--web.listen-address=127.0.0.1:9090",
    )
    output_of(MILLRACE, "topic", "create", "log", "--partitions", 1)
    output_of(MILLRACE, "produce", "log", stdin="a\nb\nc\n")
    group = 'the "group" \\ é'
    output_of(MILLRACE, "consume", "log", "--group", group, "--count", 1)
    await_equal(
        "the lag",
        [(group, "2")],
        lambda: [
            (it["metric"]["group"], it["value"][1]) for it in query("millrace_group_lag_records")
        ],
    )
    for number in nodes:
        output_of("promtool", "check", "metrics", stdin=fetch(f"http://node-{number}:7600/metrics"))

    dashboard = (DEPLOY / "grafana/dashboard.json").read_text()
    rules = (DEPLOY / "prometheus/alerts.yml").read_text()
    names = set(re.findall(r"millrace_\w+", dashboard + rules))
    assert len(names) > 20
    await_equal("every metric", [], lambda: [name for name in names if not query(name)])
    targets = [target for panel in json.loads(dashboard)["panels"] for target in panel["targets"]]
    expressions = [
        it["expr"].replace("$job", "millrace").replace("$__rate_interval", "1m") for it in targets
    ]
    await_equal("every panel to have data", [], lambda: [it for it in expressions if not query(it)])

    def alerts() -> set[str]:
        return {
            alert["labels"]["alertname"]
            for alert in fetch_json(f"{PROMETHEUS}/alerts")["data"]["alerts"]
        }

    nodes[3].kill()
    expected = {"MillraceNodeUnreachable", "MillraceNodeDown", "MillraceReplicasOutOfSync"}
    await_equal("the alerts for a dead node", set(), lambda: expected - alerts())
    loaded = fetch_json(f"{PROMETHEUS}/rules")["data"]["groups"][0]["rules"]
    assert [rule["health"] for rule in loaded] == ["ok"] * len(
        yaml.safe_load(rules)["groups"][0]["rules"]
    )


def test_the_alert_for_a_certificate_fires_from_thirty_days_before_it_expires(tmp_path):
    # Time starts at 0 here, and a node without TLS reports 0.
    days_left = {"without-tls": 0, "soon": 29, "later": 31}
    series = [
        {
            "series": f'millrace_tls_expiry_timestamp_seconds{{instance="{instance}"}}',
            "values": f"{days * 86400}x2",
        }
        for instance, days in days_left.items()
    ]
    firing = {
        "expr": 'count by (instance) (ALERTS{alertname="MillraceCertificateExpiring"})',
        "eval_time": "1m",
        "exp_samples": [{"labels": '{instance="soon"}', "value": 1}],
    }
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}
    rules = [str(DEPLOY / "prometheus/alerts.yml")]
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"rule_files": rules, "tests": [test]}))
    output_of("promtool", "test", "rules", tmp_path / "test.yml")
