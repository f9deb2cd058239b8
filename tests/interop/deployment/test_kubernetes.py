"""kubernetes.yaml, set up by the commands at its top."""

import re
import shutil
import ssl
from pathlib import Path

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


def mount_secrets(secret: Path, root: Path, variables: dict[str, str]) -> None:
    """Puts in a container's root what the kubelet would mount of the Secret."""
    volumes = {it["name"]: it["secret"] for it in SET["template"]["spec"]["volumes"]}
    every_key = [{"key": it.name, "path": it.name} for it in secret.iterdir()]
    for mount in CONTAINER["volumeMounts"]:
        if mount["name"] not in volumes:
            continue
        keys = {it["path"]: it["key"] for it in volumes[mount["name"]].get("items", every_key)}
        if "subPathExpr" in mount:
            keys = {"": keys[expand(mount["subPathExpr"], variables)]}
        for path, key in keys.items():
            target = root / mount["mountPath"].lstrip("/") / path
            target.parent.mkdir(exist_ok=True)
            shutil.copy(secret / key, target)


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
        variables = variables_of(index)
        mount_secrets(tmp_path / "secret", stage.root(index), variables)
        files = [it.read_text() for it in stage.root(index).rglob("*.pem")]
        own_key = (tmp_path / f"tls/node-{index}-key.pem").read_text()
        assert [text for text in files if "PRIVATE KEY" in text] == [own_key]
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

    # Kubernetes would restart a pod that exits or fails its liveness probe.
    variables = variables_of(1)
    pods[1] = stage.start(1, [expand(it, variables) for it in CONTAINER["args"]], variables)
    await_true("the pod to be back", lambda: passes(1, "readinessProbe"))
    output_of(*admin, "topic", "delete", "log", "--yes")
    output_of(*admin, "cluster", "decommission", 3, "--yes")
    pods[3].await_output("idles until it is stopped")
    await_true("the pod to be alive", lambda: passes(3, "livenessProbe"))
    assert not passes(3, "readinessProbe")
    assert pods[3].stop() == 0
