"""kubernetes.yaml, set up by the commands at its top."""

import re
import shutil
import ssl

import yaml
from harness.process import output_of
from harness.waiting import await_true
from machine import DEPLOY, MILLRACE, fetch
from stage import address

TEXT = (DEPLOY / "kubernetes.yaml").read_text()
OBJECTS = {(it["kind"], it["metadata"]["name"]): it["spec"] for it in yaml.safe_load_all(TEXT)}
SET = OBJECTS["StatefulSet", "millrace"]
(CONTAINER,) = SET["template"]["spec"]["containers"]
INDEXES = range(SET["ordinals"]["start"], SET["ordinals"]["start"] + SET["replicas"])
PORTS = {port["name"]: port["containerPort"] for port in CONTAINER["ports"]}
# Stands in for kubectl, and copies what the Secret would hold.
KUBECTL = (
    'kubectl() { for word; do case $word in --from-file=*) cp "${word#*=}" secret; esac; done; }'
)


def expand(text: str, variables: dict[str, str]) -> str:
    return re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], text)


def variables_of(index: int) -> dict[str, str]:
    fields = {
        "metadata.namespace": "default",
        "metadata.labels['apps.kubernetes.io/pod-index']": str(index),
    }
    variables = {}
    for entry in CONTAINER["env"]:
        field = entry.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
        variables[entry["name"]] = fields[field] if field else expand(entry["value"], variables)
    return variables


def passes(index: int, probe: str) -> bool:
    """The kubelet asks the pod's address, and does not check its certificate."""
    get, unchecked = CONTAINER[probe]["httpGet"], ssl.create_default_context()
    unchecked.check_hostname, unchecked.verify_mode = False, ssl.CERT_NONE
    url = f"{get['scheme'].lower()}://{address(index)}:{PORTS[get['port']]}{get['path']}"
    return fetch(url, unchecked) is not None


def test_the_services_and_the_budget_select_the_pods():
    labels = SET["template"]["metadata"]["labels"]
    assert OBJECTS["PodDisruptionBudget", "millrace"]["selector"]["matchLabels"] == labels
    for name in (SET["serviceName"], "millrace-clients"):
        assert OBJECTS["Service", name]["selector"] == labels
        assert all(PORTS[it["name"]] == it["port"] for it in OBJECTS["Service", name]["ports"])


def test_the_pods_form_a_locked_cluster_and_their_probes_tell_the_truth(stage, tmp_path):
    (tmp_path / "secret").mkdir()
    steps = "\n".join(re.findall(r"^#   (.*)$", TEXT, re.MULTILINE))
    output_of(
        "bash", "-ec", f'cd "$0"; PATH="$1:$PATH"; {KUBECTL}\n{steps}', tmp_path, MILLRACE.parent
    )
    assert not (tmp_path / "secret/ca-key.pem").exists()
    mounts = {mount["name"]: mount["mountPath"].lstrip("/") for mount in CONTAINER["volumeMounts"]}
    service = "millrace-clients.default.svc"
    stage.name(2, service)
    for index in INDEXES:
        stage.name(index, f"millrace-{index}.{SET['serviceName']}.default.svc")

    pods = {}
    for index in INDEXES:
        assert not any(passes(other, "readinessProbe") for other in pods)
        shutil.copytree(tmp_path / "secret", stage.root(index) / mounts["secrets"])
        variables = variables_of(index)
        pods[index] = stage.start(
            index, [expand(it, variables) for it in CONTAINER["args"]], variables
        )
        await_true("the pod to start", lambda index=index: passes(index, "startupProbe"))
        assert passes(index, "livenessProbe")
    await_true("the pods to be ready", lambda: all(passes(it, "readinessProbe") for it in pods))
    assert (stage.root(1) / mounts["data"] / "journal").is_dir()

    ca, password = tmp_path / "tls/ca.pem", tmp_path / "tls/admin-password"
    client = [MILLRACE, "--servers", f"{service}:{PORTS['grpc']}", "--tls-ca", ca]
    admin = [*client, "--user", "admin", "--password-file", password]
    output_of(*admin, "topic", "create", "log")
    output_of(*admin, "produce", "log", stdin="hello\n")
    assert pods[1].stop() == 0
    login = [
        "security.protocol=SASL_SSL",
        f"ssl.ca.location={ca}",
        "ssl.endpoint.identification.algorithm=https",
        "sasl.mechanism=SCRAM-SHA-512",
        "sasl.username=admin",
        f"sasl.password={password.read_text().strip()}",
    ]
    kcat = ["kcat", "-b", f"{service}:{PORTS['kafka']}", *(f"-X{setting}" for setting in login)]
    assert output_of(*kcat, "-C", "-e", "-t", "log") == "hello\n"
