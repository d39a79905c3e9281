"""What a user can see of a command's outcome. The release's is recorded, and today's compared, in the same terms."""

from pathlib import Path

from release.archive import DATABASE, ROOT

DECLARED = ("--site", "site.yaml")  # two declared workers, so that no stage's name depends on the machine
COMMANDS = {
    "full": ("run", "full.yaml", *DECLARED),
    "sampled": ("run", "sampled.yaml", *DECLARED),
    "own": ("run", "own.yaml"),
    "resumed": ("run", "resumed.yaml", *DECLARED),
    "compare": ("compare", "others.yaml", "--vary", "model.type=gin,gat,gatv2,transformer"),
    "warm": ("run", "full.yaml", "--set", "train.warm_start=full@champion", "--set", "train.epochs=4"),
    "challenger": ("run", "sampled.yaml", *DECLARED, "--set", "train.epochs=1"),
    "predict": ("predict", "full.yaml", "--model", "full@champion", *DECLARED),
    "plan": ("plan", "defaults.yaml", *DECLARED),
    "validate": ("validate", "full.yaml"),
    "doctor": ("doctor",),
    "gc": ("gc", "--days", "0", "--dry-run"),
}


def key_paths(value, prefix=""):
    """Dotted names of all keys. The reference promises nothing inside `plan`."""
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, prefix)}
    found = set()
    for key, item in value.items() if isinstance(value, dict) else ():
        found.add(prefix + key)
        if key != "plan":
            found |= key_paths(item, f"{prefix}{key}.")
    return found


def mlflow_client(root):
    from mlflow import MlflowClient

    uri = f"sqlite:///{root / DATABASE}"
    return MlflowClient(uri, uri)


def observe(result, root):
    """The parts of a `--json` result, and of its MLflow run, that do not depend on the machine or the moment."""
    seen = {"keys": sorted(key_paths(result) - {"warnings"})}
    seen |= {key: result[key] for key in ("graph", "loss", "model") if key in result}
    if "metrics" in result:
        scores = ("val_", "test_", "best_epoch")
        seen["metrics"] = {name: value for name, value in result["metrics"].items() if name.startswith(scores)}
    if "predictions" in result:
        seen["predictions"] = str(Path(result["predictions"]).relative_to(root))
    if "mlflow" in result:
        run = mlflow_client(root).get_run(result["mlflow"]["run_id"]).data
        seen["mlflow"] = {
            "metrics": sorted(name for name in run.metrics if not name.startswith("plan/")),
            "tags": sorted(set(run.tags) - {"warnings"}),
            "params": {name: value.replace(str(root), ROOT) for name, value in sorted(run.params.items())},
        }
    return seen
