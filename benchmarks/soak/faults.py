"""What can befall a night. Each function brings it about, and says how the run must then end."""

import random
import signal
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote, urlsplit

from benchmarks.soak import records
from benchmarks.soak.machines import WORKERS
from benchmarks.soak.night import Driver, Night

Fault = Callable[[Night], None]

QUIET_SHARE = 0.2
MLFLOW, PREFECT = "halograph.flows.services.mlflow_server", "halograph.flows.services.prefect_app"  # in their commands


def none(night: Night) -> None:
    night.run()


def driver_killed(night: Night) -> None:
    night.run(exits=-signal.SIGKILL, midway=lambda driver: driver.kill())


def driver_terminated(night: Night) -> None:
    night.run(exits=128 + signal.SIGTERM, midway=lambda driver: driver.terminate())


def checkpoint_damaged(night: Night) -> None:
    """After a killed run, which is then started again."""
    driver_terminated(night)
    newest = max(night.checkpoints(), key=lambda path: path.stat().st_mtime_ns)
    night.damage(newest)
    night.run(says=f"{newest.name} is damaged")


def rank_killed(night: Night) -> None:
    night.run(says="Restarting", midway=lambda _: night.random.choice(night.site.ranks()).kill())


def worker_killed(night: Night) -> None:
    night.run(says="Restarting", midway=lambda _: night.site.kill(night.random.choice(WORKERS)))
    night.site.revive()


def scheduler_killed(night: Night) -> None:
    def kill_and_start_again(driver: Driver) -> None:
        night.site.kill("scheduler")
        night.site.revive()

    night.run(midway=kill_and_start_again)


def mlflow_killed(night: Night) -> None:
    """`halograph ui` starts it again."""
    night.run(midway=lambda _: night.site.processes("ui", MLFLOW)[0].kill())


def prefect_killed(night: Night) -> None:
    night.run(midway=lambda _: night.site.processes("ui", PREFECT)[0].kill())


def mlflow_frozen(night: Night) -> None:
    """From training until after the run has ended."""
    (server,) = night.site.processes("ui", MLFLOW)
    try:
        night.run(says="the next run delivers them", midway=lambda _: server.suspend())
    finally:
        server.resume()


def stages_damaged(night: Night) -> None:
    """On a night when the export has not changed, so that they would be reused."""
    night.export = night.last_trained_on or night.export
    for stage in sorted(night.site.workspace.glob("stages/*/*/")):
        files = sorted(path for path in stage.rglob("*") if path.is_file() and path.parent.name != "arrays")
        night.damage(night.random.choice([path for path in files if path.name != "manifest.json"] or files))
    night.run(says="its stage is made again")


def stage_damaged_in_use(night: Night) -> None:
    def damage_features(driver: Driver) -> None:
        in_use = max(night.site.workspace.glob("stages/partition/*/manifest.json"), key=lambda x: x.stat().st_mtime_ns)
        night.damage(in_use.parent / "features" / "00000.values.npy")

    night.run(exits=1, says="00000.values.npy has changed", midway=damage_features)


def champion_damaged(night: Night) -> None:
    """By the morning it has been restored from a backup."""
    before = records.champion(night.site)
    weights = Path(unquote(urlsplit(before.source).path), "data", "model", "weights.safetensors")
    backup = weights.read_bytes()
    night.damage(weights)
    night.run(says="weights.safetensors has changed")
    weights.write_bytes(backup)


def export_cut_short(night: Night) -> None:
    night.export["edges"] = night.export["edges"].iloc[::2]
    night.run(exits=2, says="data.max_shrink")


def features_missing(night: Night) -> None:
    night.export["nodes"].loc[::3, "x0"] = None
    night.run(exits=2, says="data.fill")


def training_labels_shuffled(night: Night) -> None:
    nodes = night.export["nodes"]
    training = nodes.split == "train"
    nodes.loc[training, "label"] = nodes.label[training].sample(frac=1, random_state=night.number).to_numpy()
    night.run(says="not the champion")


def one_class_in_validation(night: Night) -> None:
    """And in most of training, so the model that always gives it would win."""
    nodes = night.export["nodes"]
    nodes.loc[(nodes.split == "val") | (nodes.id % 20 > 2), "label"] = "ant"
    night.run(says="every validation node has the same label")


FAULTS: tuple[Fault, ...] = (
    driver_killed,
    driver_terminated,
    checkpoint_damaged,
    rank_killed,
    worker_killed,
    scheduler_killed,
    mlflow_killed,
    prefect_killed,
    mlflow_frozen,
    stages_damaged,
    stage_damaged_in_use,
    champion_damaged,
    export_cut_short,
    features_missing,
    training_labels_shuffled,
    one_class_in_validation,
)


def schedule(nights: int, seed: int) -> list[Fault]:
    """No fault comes twice before all have come once. The first night makes a champion, and the last tidies up."""
    draw, between = random.Random(seed), max(nights - 2, 0)
    faulty = between - int(QUIET_SHARE * between)
    rounds = [fault for _ in range(faulty // len(FAULTS) + 1) for fault in draw.sample(FAULTS, len(FAULTS))]
    middle = rounds[:faulty] + [none] * (between - faulty)
    return [none, *draw.sample(middle, between), none][:nights]
