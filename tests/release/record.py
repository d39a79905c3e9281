"""Records the release: writes project.tar.xz, outcomes.json and interface.json.

From the `tests` folder of a clone: `python -m release.record PYTHON`, with the Python of an install of the release.
"""

import argparse
import getpass
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
from release import archive
from release.interface import documented_settings
from release.observe import COMMANDS, observe

from support.cli import Command, halograph, wait_until

RELEASE = "cff530d"
NODES = 150
CSV = """\
  edges: {path: edges.csv, undirected: true, weight: amount}
  nodes: {path: nodes.csv, label: kind, features: [x*, region], categories: [region]}
"""
PARQUET = """\
  edges: {path: edges.parquet}
  nodes: {path: nodes.parquet}
"""
BOTH_WORKERS = "mapping: {strategy: equal}\n"  # `auto` would leave one out, on so small a graph
FILES = {
    "site.yaml": "workers: 2\nprofile: {workers: {w: {count: 2}}}\n",
    "defaults.yaml": f"data:\n{PARQUET}",
    "full.yaml": f"""\
data:
{CSV}  normalize: standard
  fill: mean
model: {{hidden: 8, layer_norm: true, residual: true}}
train: {{epochs: 12}}
predict: {{embeddings: true}}
{BOTH_WORKERS}""",
    "sampled.yaml": f"""\
data:
{PARQUET}model: {{type: sage, hidden: 8}}
train: {{mode: sampled, epochs: 6, batch_size: 32, fanouts: [4, 3], class_weights: balanced}}
{BOTH_WORKERS}""",
    "own.yaml": f'data:\n{PARQUET}model: {{type: "gated:GatedSage", hidden: 8}}\ntrain: {{epochs: 6}}\n',
    "others.yaml": f"data:\n{PARQUET}model: {{hidden: 8}}\ntrain: {{epochs: 4}}\n",
    # Fitted statistics are part of a checkpoint's name, and their last bits might differ between CPUs. `row` has none.
    "resumed.yaml": f"""\
data:
{PARQUET}  normalize: row
model: {{type: gat, hidden: 4, heads: 2}}
train: {{mode: sampled, epochs: 20, batch_size: 32, fanouts: [4, 3], checkpoint_seconds: 0}}
{BOTH_WORKERS}""",
}


def released_file(name):
    return subprocess.check_output(["git", "show", f"{RELEASE}:{name}"], cwd=archive.HERE, text=True)


def write_project(root):
    """One graph twice: as CSV with text ids and three classes, and as Parquet with integer ids and two."""
    random = np.random.default_rng(0)
    community = np.arange(NODES) % 3
    src = random.integers(NODES - 3, size=NODES * 5)  # the last three nodes are isolated
    near = random.integers(NODES // 3 - 1, size=len(src)) * 3 + community[src]
    dst = np.where(random.random(len(src)) < 0.8, near, random.integers(NODES - 3, size=len(src)))
    features = (random.normal(size=(NODES, 6)) + np.eye(6)[community]).round(2)
    labelled = np.arange(NODES) % 13 > 0

    root.mkdir()
    names = np.array([f"n{number}" for number in range(NODES)])
    amounts = random.uniform(0.5, 2, len(src)).round(2)
    pd.DataFrame({"src": names[src], "dst": names[dst], "amount": amounts}).to_csv(root / "edges.csv", index=False)
    nodes = pd.DataFrame({"id": names, **{f"x{column}": features[:, column] for column in range(6)}})
    nodes.loc[::31, "x2"] = None
    nodes["region"] = random.choice(["north", "south", "west"], NODES)
    nodes["kind"] = pd.Series(np.array(["ant", "bee", "cat"])[community]).where(labelled)
    nodes.to_csv(root / "nodes.csv", index=False)

    pd.DataFrame({"src": src * 7, "dst": dst * 7}).to_parquet(root / "edges.parquet", index=False)
    nodes = pd.DataFrame({"id": np.arange(NODES) * 7, "features": list(features.astype(np.float32))})
    nodes["label"] = pd.Series(community == 0).astype("Int64").where(labelled)
    nodes["split"] = random.choice(["train", "val", "test"], NODES, p=[0.5, 0.25, 0.25])
    nodes.to_parquet(root / "nodes.parquet", index=False)
    for name, text in {**FILES, "gated.py": released_file("examples/own_model/gated.py")}.items():
        (root / name).write_text(text)
    return root


@contextmanager
def prefect_server(python, home):
    """One server for all commands, which also keeps Prefect's large database out of the workspace."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}/api"
    app = ["--factory", "prefect.server.api.server:create_app", "--log-level", "critical"]
    env = {"PREFECT_HOME": str(home), "PREFECT_UI_ENABLED": "0", "PREFECT__SERVER_EPHEMERAL": "1"}
    env |= {"PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL"}

    def answers():
        try:
            return httpx.get(f"{url}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    with Command("-m", "uvicorn", "--host", "127.0.0.1", "--port", port, *app, env=env, program=python):
        wait_until(answers, 240)
        yield url


def interrupt(program, root):
    """Kill a run outright after a few epochs, and return the name of its newest checkpoint."""

    def checkpoints():
        return sorted(path.name for path in root.glob(".halograph/checkpoints/*/epoch-*.safetensors"))

    with Command(*COMMANDS["resumed"], cwd=root, program=program) as command:
        while max(checkpoints(), default="") < "epoch-00000004":
            assert command.process.poll() is None, command.process.stderr.read()
            time.sleep(0.002)
        command.process.kill()
        command.assert_nothing_left()
    assert checkpoints()[-1] < "epoch-00000015", "the run was killed too late to leave much to resume; record again"
    return checkpoints()[-1]


def pack(root):
    """Leave out logs, plots and scratch files, and all that names this machine."""
    workspace = root / ".halograph"
    for pattern in ("runs/*/logs", "runs/*/scratch", "logs/*", "locks/*", "prefect/*", "**/plots", "../**/__pycache__"):
        for path in list(workspace.glob(pattern)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    worker = json.loads(next(workspace.glob("runs/*/hardware.json")).read_text())[0]
    archive.pack(root, {json.dumps(worker["machine"]): '"localhost"', worker["processor"]: "a CPU"})
    words = "|".join(re.escape(word) for word in (socket.gethostname(), getpass.getuser()))
    paths = "|".join(re.escape(str(path)) for path in (root.parent, Path.home(), archive.HERE.parents[1]))
    private = re.compile(rf"""["'/@=]({words})["'/@:\s]|{paths}""".encode())
    found = {name: match[0] for name, content in archive.contents().items() if (match := private.search(content))}
    assert not found, found


def record_outcomes(python, scratch):
    program, outcomes = str(python.with_name("halograph")), {}

    def record(name, root):
        print(name, flush=True)
        result = halograph(*COMMANDS[name], "--json", cwd=root, program=program).json()
        outcomes[name] = observe(result, root)
        return result

    root = write_project(scratch / "project")
    for name in ("full", "sampled", "own"):
        record(name, root)
    outcomes["others"] = {}
    for run in record("compare", root)["runs"]:
        seen = observe(run, root)
        outcomes["others"][run["varied"]["model.type"]] = {key: seen[key] for key in ("loss", "model", "predictions")}
    checkpoint = interrupt(program, root)
    pack(root)

    record("resumed", archive.unpack(scratch / "uninterrupted", workspace=False))
    outcomes["resumed"]["checkpoint"] = checkpoint
    copy = archive.unpack(scratch / "copy")
    for name in ("predict", "warm", "challenger", "plan", "validate", "doctor", "gc"):
        record(name, copy)
    for name in ("resumed", "predict", "warm", "challenger"):
        del outcomes[name]["predictions"]  # those files are not in the archive
    return outcomes


def record_interface(python):
    interface = json.loads(subprocess.check_output([python, "-m", "release.interface"], cwd=archive.HERE.parent))
    job_file, _, site_file = released_file("docs/reference.md").partition("## Site file")
    return interface | {"job_keys": documented_settings(job_file), "site_keys": documented_settings(site_file)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path, help="the Python of an install of the release")
    python = parser.parse_args().python.absolute()
    os.environ.update(DO_NOT_TRACK="true", MLFLOW_DISABLE_TELEMETRY="true", PREFECT_SERVER_ANALYTICS_ENABLED="false")
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    with tempfile.TemporaryDirectory() as folder, prefect_server(python, Path(folder, "prefect")) as url:
        os.environ.update(PREFECT_API_URL=url, PREFECT_HOME=str(Path(folder, "client")))
        (archive.HERE / "interface.json").write_text(json.dumps(record_interface(python), indent=1) + "\n")
        outcomes = record_outcomes(python, Path(folder).resolve())
        (archive.HERE / "outcomes.json").write_text(json.dumps(outcomes, indent=1) + "\n")


if __name__ == "__main__":
    main()
