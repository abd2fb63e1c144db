"""The launcher's file, the RayService and the image, as far as they can be checked with no cluster."""

import json
import re
import shlex
import tomllib
from importlib.metadata import version

import jsonschema
import pytest
import requests
import yaml
from ray._private.resource_and_label_spec import ResourceAndLabelSpec
from ray.autoscaler._private.util import prepare_config, validate_config

from mixfleet.checkpoints.checkpoint import read_checkpoint
from mixfleet.cluster.labels import node_from
from mixfleet.config.serve_file import parse_serve_file
from mixfleet.scheduling.fit import fit_model
from support.commands import assert_refused, mixfleet, run
from support.models import ADA, BLACKWELL, PRO_6000, ROOT, fake_nvml, nvml_card, path_from

LAUNCHER = yaml.safe_load((ROOT / "cluster.yaml").read_text())
DOCKERFILE = (ROOT / "Dockerfile").read_text()
CLAIM, SERVICE = yaml.safe_load_all((ROOT / "deployments/kubernetes/rayservice.yaml").read_text())
SERVE_CONFIG = yaml.safe_load(SERVICE["spec"]["serveConfigV2"])
CLUSTER = SERVICE["spec"]["rayClusterConfig"]
HEAD = CLUSTER["headGroupSpec"]["template"]["spec"]
GROUPS = {group["groupName"]: group for group in CLUSTER["workerGroupSpecs"]}
L40S = nvml_card("NVIDIA L40S", "GPU-ada")
PRO = nvml_card(PRO_6000, "GPU-blackwell")


def container_of(group):
    return group["template"]["spec"]["containers"][0]


def start_pod(container, ray_start, env):
    """KubeRay joins a container's args to its own command in this way."""
    return run("bash", "-c", f"{' '.join(container['args'])} && ulimit -n 1024; {ray_start}", env=env)


def test_the_launcher_takes_its_file_and_keeps_both_workers():
    config = prepare_config(LAUNCHER)
    validate_config(config)
    (kind,) = config["available_node_types"].values()
    assert kind["min_workers"] == kind["max_workers"] == 2
    assert all((ROOT / source).exists() for source in config["file_mounts"].values())


def test_the_launcher_uses_only_options_that_node_has():
    options = set(re.findall(r"--[a-z-]+", mixfleet("node", "--help").stdout))
    for command in LAUNCHER["head_start_ray_commands"] + LAUNCHER["worker_start_ray_commands"]:
        assert shlex.split(command.partition("mixfleet node ")[2])[0] in options
        assert set(re.findall(r"--[a-z-]+", command)) <= options


def closed(schema):
    """Kubernetes drops or refuses a field that a CRD does not list, where JSON Schema would allow it."""
    inner = {key: closed(schema[key]) for key in ("items", "additionalProperties") if isinstance(schema.get(key), dict)}
    if "properties" in schema:
        inner["properties"] = {name: closed(each) for name, each in schema["properties"].items()}
        inner["additionalProperties"] = schema.get("x-kubernetes-preserve-unknown-fields", False)
    return schema | inner


def test_the_rayservice_fits_kuberays_crd():
    crd = yaml.safe_load(path_from("MIXFLEET_TEST_RAYSERVICE_CRD").read_text())
    (served,) = (v for v in crd["spec"]["versions"] if f"{crd['spec']['group']}/{v['name']}" == SERVICE["apiVersion"])
    validator = jsonschema.Draft4Validator(closed(served["schema"]["openAPIV3Schema"]))
    validator.validate(SERVICE)
    assert not validator.is_valid(json.loads(json.dumps(SERVICE).replace("nodeSelector", "nodeSelectors")))


def test_the_rayservices_model_is_placed_before_any_worker_has_joined(checkpoint):
    assert SERVE_CONFIG["proxy_location"] == "Disabled"
    assert version("ray").split(".")[:2] == CLUSTER["rayVersion"].split(".")[:2]
    (model,) = parse_serve_file(SERVE_CONFIG, "serveConfigV2").models
    formats = [entry.source.rpartition("-")[2].lower() for entry in model.args.checkpoints]
    fitted = fit_model(model.args, [read_checkpoint(str(checkpoint(name))) for name in formats], {}, [])
    assert {placement.pool.name for placement in fitted.placements} == {ADA, BLACKWELL}
    assert all(GROUPS[placement.pool.name]["replicas"] for placement in fitted.placements)


def test_the_service_leads_only_to_the_gateway():
    gateway = parse_serve_file(SERVE_CONFIG, "serveConfigV2").gateway
    (port,) = SERVICE["spec"]["serveService"]["spec"]["ports"]
    assert {"name": port["targetPort"], "containerPort": gateway.port} in HEAD["containers"][0]["ports"]
    for worker in map(container_of, GROUPS.values()):
        assert port["targetPort"] not in [each["name"] for each in worker.get("ports", ())]
        assert worker["readinessProbe"]["httpGet"]["port"] != gateway.port


def test_kuberays_check_of_the_head_needs_no_key_and_follows_readiness(stack):
    gateway = stack(keys=[])
    assert requests.get(f"{gateway.url}/-/healthz", timeout=5).status_code == 200
    gateway.dispatcher.admission.informed.clear()
    assert requests.get(f"{gateway.url}/-/healthz", timeout=5).status_code == 503


def test_the_head_has_its_keys_keeps_its_state_and_reports_to_nobody(tmp_path):
    (head,) = HEAD["containers"]
    env = {each["name"]: each.get("value") for each in head["env"]}
    volumes = {volume["name"]: volume for volume in HEAD["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in head["volumeMounts"]}
    assert "secret" in mounted[str(parse_serve_file(SERVE_CONFIG, "serveConfigV2").gateway.keys.parent)]
    assert mounted[env["MIXFLEET_HOME"]]["persistentVolumeClaim"]["claimName"] == CLAIM["metadata"]["name"]
    assert env["RAY_USAGE_STATS_REPORT_URL"] == ""
    assert start_pod(head, "cat ~/ray_bootstrap_config.yaml", {"HOME": str(tmp_path)}).stdout == "{}\n"
    assert start_pod(head, "echo started", {"HOME": str(tmp_path / "missing")}).stdout == ""


@pytest.mark.parametrize("pool", GROUPS)
def test_a_worker_pod_becomes_a_node_of_its_groups_pool(pool, tmp_path, monkeypatch):
    group, worker = GROUPS[pool], container_of(GROUPS[pool])
    product = group["template"]["spec"]["nodeSelector"]["nvidia.com/gpu.product"].replace("-", " ")
    ((resource, count),) = ((key, int(n)) for key, n in worker["resources"]["limits"].items() if "nvidia" in key)
    if profile := resource.partition("/mig-")[2]:
        uuids = [f"MIG-{n}" for n in range(count)]
        slices = [nvml_card(f"{product} MIG {profile}", uuid, memory_mib=24192) for uuid in uuids]
        cards = [nvml_card(product, "GPU-0", slices=slices)]
    else:
        uuids = [f"GPU-{n}" for n in range(count)]
        cards = [nvml_card(product, uuid) for uuid in uuids]
    pod = fake_nvml(tmp_path, *cards) | {"NODE_NAME": "gpu-7.rack-2", "POOL": pool, "RAY_AUTH_TOKEN": "kept"}
    env = dict(line.split("=", 1) for line in start_pod(worker, "env -0", pod).stdout.split("\0") if line)
    assert (env["CUDA_VISIBLE_DEVICES"], env["RAY_AUTH_TOKEN"]) == (",".join(uuids), "kept")

    for name in env.keys() & {"CUDA_VISIBLE_DEVICES", "RAY_OVERRIDE_RESOURCES", "RAY_OVERRIDE_LABELS"}:
        monkeypatch.setenv(name, env[name])
    declared = json.loads(*shlex.split(group["rayStartParams"]["resources"]))
    spec = ResourceAndLabelSpec(resources=dict(declared)).resolve(is_head=False, node_ip_address="127.0.0.1")
    resources = spec.to_resource_dict()
    node = node_from({"Resources": resources, "Labels": spec.labels, "NodeManagerHostname": "pod", "NodeID": "1"})
    assert {name: n for name, n in resources.items() if name.startswith("pool:")} == declared == {f"pool:{pool}": count}
    assert (node.host, node.pool.name, node.cards, node.driver) == ("gpu-7.rack-2", pool, tuple(uuids), "595.91.07")


@pytest.mark.parametrize(("cards", "words"), [([L40S], f"its cards are {ADA}"), ([], "it sees no card")])
def test_a_pod_without_its_pools_cards_does_not_start_ray(cards, words, tmp_path):
    pod = fake_nvml(tmp_path, *cards) | {"NODE_NAME": "a", "POOL": BLACKWELL}
    result = start_pod(container_of(GROUPS[BLACKWELL]), "echo started", pod)
    assert_refused(result, words)
    assert result.stdout == ""


def test_a_host_with_two_pools_must_choose_one(tmp_path):
    host = fake_nvml(tmp_path, L40S, PRO)
    assert_refused(mixfleet("env", "--node", env=host), ADA, BLACKWELL, "--pool")
    chosen = json.loads(mixfleet("env", "--node", "--pool", BLACKWELL, "--json", env=host).stdout)
    assert chosen["CUDA_VISIBLE_DEVICES"] == PRO["uuid"]


def test_a_card_that_cannot_serve_is_reported_on_stderr_and_left_out(tmp_path):
    result = mixfleet("env", "--node", "--json", env=fake_nvml(tmp_path, L40S, PRO, driver="550.54.15"))
    assert json.loads(json.loads(result.stdout)["RAY_OVERRIDE_RESOURCES"]) == {"GPU": 1, f"pool:{ADA}": 1}
    assert "too old for this card" in result.stderr


def test_env_refuses_a_name_that_it_cannot_use():
    assert_refused(mixfleet("env", "--node", "--name", "rack 2"), "--name", "57 letters")
    assert_refused(mixfleet("env", "--name", "ada-1"), "Add --node")


def test_the_image_and_the_rayservice_agree():
    copied = {source for line in re.findall(r"^COPY (.+) \S+$", DOCKERFILE, re.MULTILINE) for source in line.split()}
    assert copied == set(re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert all((ROOT / source).exists() for source in copied)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    user = re.search(r"^USER (\d+:(\d+))$", DOCKERFILE, re.MULTILINE)
    assert HEAD["securityContext"]["fsGroup"] == int(user[2])
    for pod in (group["template"]["spec"] for group in GROUPS.values()):
        assert user[1] in pod["initContainers"][0]["command"]
        images = {each["image"] for each in HEAD["containers"] + pod["containers"] + pod["initContainers"]}
        assert images == {f"mixfleet:{project['version']}"}
