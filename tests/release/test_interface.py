"""Every name, argument, flag, key and default that the release documented, or that its stored things mention."""

import ast
import importlib
import importlib.util
import pkgutil
import re
from pathlib import Path

import pytest
import yaml
from release import archive, interface

from halograph.flows import InputError, run

RELEASED = archive.recorded("interface")
DOCS = Path(__file__).parents[2] / "docs"
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def assert_accepts_released_calls(function, released):
    today = interface.parameters(function)
    positional = [parameter for parameter in released if parameter["kind"] in POSITIONAL]
    assert [p["name"] for p in today if p["kind"] in POSITIONAL][: len(positional)] == [p["name"] for p in positional]
    by_name = {parameter["name"]: parameter for parameter in today}
    for then in released:
        now = by_name.pop(then["name"], None)
        assert now, f"{then['name']} has gone"
        assert now["kind"] in (then["kind"], "POSITIONAL_OR_KEYWORD"), then["name"]
        assert then["default"] in (None, now["default"]), then["name"]
    assert [name for name, new in by_name.items() if new["default"] is None and "VAR_" not in new["kind"]] == []


def test_the_console_script_is_where_installed_launchers_look_for_it():
    assert callable(pkgutil.resolve_name(RELEASED["console_script"]))
    assert set(RELEASED["commands"]) <= set(interface.commands())


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_keeps_its_flags(command):
    released, today = RELEASED["commands"][command], interface.options(command)
    assert set(released) <= set(today)
    for flag, now in today.items():
        then = released.get(flag, {**now, "required": False})
        assert now["takes_value"] == then["takes_value"], flag
        assert then["default"] in (None, now["default"]), flag
        assert then["required"] or not now["required"], flag


@pytest.mark.parametrize("name", RELEASED["callables"])
def test_a_function_or_class_keeps_its_signature(name):
    assert_accepts_released_calls(pkgutil.resolve_name(name), RELEASED["callables"][name])


@pytest.mark.parametrize("name", RELEASED["errors"])
def test_an_error_is_caught_by_the_same_handlers(name):
    assert set(RELEASED["errors"][name]) <= {base.__name__ for base in pkgutil.resolve_name(name).__mro__}


@pytest.mark.parametrize("name", RELEASED["layer_weights"])
def test_a_layer_keeps_the_names_and_shapes_of_its_weights(name):
    assert interface.layer_weights(name) == RELEASED["layer_weights"][name]


@pytest.mark.parametrize("entry_point", RELEASED["deployments"])
def test_a_served_deployment_finds_its_flow(entry_point):
    flow, released = pkgutil.resolve_name(entry_point), RELEASED["deployments"][entry_point]
    assert flow.name == released["flow"]
    assert_accepts_released_calls(flow.fn, released["parameters"])


def test_the_module_that_torchrun_starts_is_there():
    spec = importlib.util.find_spec("halograph.trainer.rank")
    assert spec and 'if __name__ == "__main__"' in Path(spec.origin).read_text()


def test_stored_models_find_their_loader():
    files = [content for name, content in archive.contents().items() if name.endswith("/MLmodel")]
    (loader,) = {yaml.safe_load(content)["flavors"]["python_function"]["loader_module"] for content in files}
    assert callable(importlib.import_module(loader)._load_pyfunc)


def test_a_stored_class_finds_all_that_it_imports():
    """It is the release's example, so users' classes import the same names."""
    (source,) = {content for name, content in archive.contents().items() if name.endswith("/code/gated.py")}
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)]
    names = [(node.module, alias.name) for node in imports for alias in node.names]
    assert ("halograph.storage.settings", "ModelSettings") in names
    assert [(module, name) for module, name in names if not hasattr(importlib.import_module(module), name)] == []


@pytest.mark.parametrize("kind", ["job_keys", "site_keys"])
def test_the_docs_give_each_key_its_released_default(kind):
    documented = interface.documented_settings("\n".join(page.read_text() for page in sorted(DOCS.rglob("*.md"))))
    assert set(RELEASED[kind]) <= set(documented)
    defaults = {key: row["default"] for key, row in RELEASED[kind].items() if row["default"] is not None}
    assert {key: documented[key]["default"] for key in defaults} == defaults


@pytest.fixture
def refusal(tmp_path):
    """Why a run with these settings stops. Its workspace cannot be made, so good settings get only that far."""
    (tmp_path / "file").touch()
    (tmp_path / "job.yaml").write_text("data: {edges: {path: edges.csv}, nodes: {path: nodes.csv}}")

    def refusal(job=None, site=None):
        (tmp_path / "site.yaml").write_text(yaml.safe_dump({"workspace": "file/workspace", **(site or {})}))
        with pytest.raises(InputError) as raised:
            run(tmp_path / "job.yaml", overrides=job, site=tmp_path / "site.yaml")
        return None if re.search(r"workspace .*file/workspace", str(raised.value)) else str(raised.value)

    return refusal


def test_each_job_key_takes_its_released_default_and_choices(refusal):
    assert "train.epoks" in refusal(job={"train.epoks": 1})
    refused = {}
    for key, row in RELEASED["job_keys"].items():
        default = "table.csv" if key.endswith(".path") else yaml.safe_load(row["default"] or "null")
        for value in (default, *row["choices"]):
            refused[key, str(value)] = refusal(job={key: value, **({"model.type": "sage"} if "aggr" in key else {})})
    assert {setting: reason for setting, reason in refused.items() if reason} == {}


def test_each_site_key_is_accepted(refusal):
    site = {
        "workers": 2,
        "scheduler": "tls://127.0.0.1:8786",
        "tls": {"ca": "ca.pem", "cert": "cert.pem", "key": "key.pem"},
        "tracking_uri": "http://127.0.0.1:5000",
        "prefect_url": "http://127.0.0.1:4200/api",
        "memory": {"w0": "2GB"},
        "profile": {
            "workers": {"w": {"count": 2, "dense": 60, "sparse": 5, "memory": "4GB", "site": "east"}},
            "links": {"east": {"rate": "1Gbit", "latency": "1ms"}, "default": {"rate": "100Mbit"}},
        },
        "profile_days": 7.0,
    }
    given = {"workspace", *site, *(f"{section}.{key}" for section in ("tls", "profile") for key in site[section])}
    assert set(RELEASED["site_keys"]) <= given
    assert "wokers" in refusal(site={"wokers": 2})
    assert refusal(site=site) is None
    assert refusal(site={"memory": "8GB"}) is None
