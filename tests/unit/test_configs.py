"""Configs and fleet files, through `mixfleet plan`."""

import json
import sys

import pytest
import yaml

from mixfleet.config.serve_file import parse_serve_file
from mixfleet.errors import ConfigError
from mixfleet.hardware.fleet_file import parse_fleet
from support.commands import assert_refused, mixfleet, run
from support.models import ADA, BLACKWELL, ROOT, model_app

FLEET = ROOT / "deployments/fleets/reference.yaml"


@pytest.fixture
def config(tmp_path, checkpoint):
    apps = [model_app("chat", checkpoint("nvfp4"), checkpoint("fp8"), settings={"replicas": {"min": 3}})]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"applications": apps}))
    return tmp_path / "config.yaml"


def test_plan_says_where_each_checkpoint_goes_and_why_not_elsewhere(config):
    result = mixfleet("plan", config, "--fleet", FLEET, "--json")
    plan = json.loads(result.stdout)
    assert result.returncode == 0
    assert [(p["format"], p["pool"], p["gpus"], p["replicas"]) for p in plan["placements"]] == [
        ("nvfp4", BLACKWELL, 1, 1),
        ("fp8", ADA, 1, 2),
    ]
    assert [rejection["pool"] for rejection in plan["rejected"]] == [ADA, BLACKWELL]
    config.write_text(config.read_text().replace("min: 3", "min: 13"))
    result = mixfleet("plan", config, "--fleet", FLEET)
    assert result.returncode == 1
    assert "room for 12" in result.stdout


def test_files_as_people_save_them_work_like_clean_ones(config, tmp_path):
    clean = mixfleet("plan", config, "--fleet", FLEET, "--json").stdout
    (tmp_path / "fleet.yaml").write_text(
        FLEET.read_text().replace("L40S", "nvidia l40s"), encoding="utf-8-sig", newline="\r\n"
    )
    config.write_text(config.read_text(), encoding="utf-16", newline="\r\n")
    assert mixfleet("plan", config, "--fleet", tmp_path / "fleet.yaml", "--json").stdout == clean


def test_plan_and_inspect_do_not_import_ray(config, checkpoint):
    for command in (("plan", config, "--fleet", FLEET), ("inspect", checkpoint())):
        result = run(sys.executable, "-X", "importtime", "-m", "mixfleet", *command)
        assert result.returncode == 0
        assert "ray" not in {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_a_file_that_is_not_yaml_gets_its_line(config):
    config.write_text("applications:\n\t- name: x\n")
    assert_refused(mixfleet("plan", config, "--fleet", FLEET), "line 2", "tabs")
    assert_refused(mixfleet("plan", "missing.yaml", "--fleet", FLEET), "missing.yaml")


@pytest.mark.parametrize(
    ("app", "words"),
    [
        (model_app("a", {"source": "x", "gpu": 1}), r"a: checkpoints\[0\]: unknown key `gpu`. Did you mean `gpus`"),
        (model_app("a", {"source": "x", "gpus": 1.5}), "neither a share of one card nor"),
        (model_app("a"), "1 to 8"),
        (model_app("a:b", "x"), "selects a format"),
        (model_app("../a", "x"), "cannot be asked for"),
        (model_app("a", "x", replicas=2), "Move it to `deployments"),
        (model_app("a", "x", settings={"replicas": {"min": 3, "max": 2}}), "min 3 is above max 2"),
        (model_app("a", "x", engine={"env": {"CUDA_VISIBLE_DEVICES": 0}}), "set for each replica"),
        (model_app("a", "x") | {"deployment": []}, "Did you mean `deployments`"),
    ],
)
def test_a_bad_config_names_the_cause_and_the_fix(app, words):
    with pytest.raises(ConfigError, match=words):
        parse_serve_file({"applications": [app]}, "config")


@pytest.mark.parametrize(
    ("hosts", "words"),
    [
        ([{"name": "a", "gpus": [{"name": "L40SS"}]}], "not a known card.*`L40S`"),
        ([{"name": "a"}, {"name": "a"}], "host a appears 2 times"),
        ([{"name": "a", "count": 10_000, "gpus": [{"name": "L4", "count": 100}]}], "up to 100,000 cards"),
    ],
)
def test_a_bad_fleet_file_names_the_cause(hosts, words):
    with pytest.raises(ConfigError, match=words):
        parse_fleet({"hosts": hosts}, "fleet")
