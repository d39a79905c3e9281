"""The GPUs that torch can use on this machine, and why it cannot use the others.

`python -m halograph.tasks.cluster.gpus` prints what a worker would find.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

DRIVER_NODES = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # Linux, and WSL
PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA_VENDOR, DISPLAY_CLASS = "0x10de", "0x03"
LEAST_DRIVER = {11: 450, 12: 525, 13: 580}  # by CUDA's major version
QUERY_SECONDS = 120  # a cold import of torch over a network file system takes a minute; a wedged driver, for ever

# Runs in a process of its own, so that the caller holds no CUDA context. `device_count` alone proves nothing: it
# also counts cards whose driver is too old.
_ASK_TORCH = """
import json, torch
architectures = getattr(torch._C, "_cuda_getArchFlags", str)() or ""  # get_arch_list() is empty without a driver
found = {"version": torch.__version__, "cuda": torch.version.cuda, "architectures": architectures.split()}
try:
    torch.cuda.init()
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    found["cards"] = [[card.name, str(card.uuid), card.total_memory, card.major * 10 + card.minor] for card in cards]
except Exception as error:
    found["error"] = str(error)
print(json.dumps(found))
"""


@dataclass(frozen=True)
class Gpu:
    device: str  # `cuda:N`, which means something only to processes with the same CUDA_VISIBLE_DEVICES
    name: str
    uuid: str  # the same in every process and container
    memory_bytes: int


@dataclass(frozen=True)
class Gpus:
    usable: tuple[Gpu, ...] = ()
    problem: str | None = None  # why a GPU that is there cannot be used, and what would help

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(tuple(Gpu(**gpu) for gpu in stored["usable"]), stored["problem"])


@dataclass(frozen=True)
class _Card:
    """As the driver lists it, whatever torch makes of it."""

    name: str
    driver: str
    capability: int | None  # 75 for compute capability 7.5


def find_gpus() -> Gpus:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):  # hidden on purpose; the last is Slurm's
        return Gpus()
    if not any(node.exists() for node in DRIVER_NODES):
        return Gpus(problem=_NO_DRIVER if _nvidia_on_the_bus() else None)
    try:
        torch = json.loads(_output([sys.executable, "-P", "-c", _ASK_TORCH]).splitlines()[-1])
    except _QueryFailed as error:
        return Gpus(problem=f"asking torch for the GPUs failed ({error}). See what nvidia-smi says")
    if "cards" not in torch:
        return Gpus(problem=_why_torch_has_none(torch))
    usable, problem = [], None
    for index, (name, uuid, memory_bytes, capability) in enumerate(torch["cards"]):
        if _runs_on(torch["architectures"], capability):
            usable.append(Gpu(f"cuda:{index}", name, f"GPU-{uuid.removeprefix('GPU-')}", memory_bytes))
        else:
            problem = _wrong_architecture(torch, name, capability)
    return Gpus(tuple(usable), problem)


_NO_DRIVER = (
    "an NVIDIA card is installed, but no driver is loaded. Install NVIDIA's driver "
    f"({LEAST_DRIVER[13]} or newer for PyPI's torch), or in a container, pass it the GPU"
)


def _why_torch_has_none(torch: dict[str, Any]) -> str | None:
    try:
        card = _first_card()
    except _QueryFailed as error:
        if "No devices were found" in str(error):  # a CPU job on a GPU node sees the driver, and none of its cards
            return None
        card = None
    if card is None and not DRIVER_NODES[0].exists():  # WSL has its node whoever made the graphics card
        return None
    name = card.name if card else "GPU"
    if not torch["cuda"]:
        return f"torch {torch['version']} is built without CUDA, so the {name} is idle. Install a CUDA build of torch"
    if card and card.capability and not _runs_on(torch["architectures"], card.capability):
        return _wrong_architecture(torch, name, card.capability)  # first, as a newer driver would not help
    built = f"torch {torch['version']} is built for CUDA {torch['cuda']}"
    least = LEAST_DRIVER.get(int(torch["cuda"].partition(".")[0]))
    needs = f"{built}, which needs driver {least} or newer" if least else built
    if card and least and int(card.driver.partition(".")[0]) < least:
        return (
            f"{needs}, and the {name} has driver {card.driver}. "
            "Upgrade the driver, or install a torch that is built for an older CUDA"
        )
    return f"CUDA did not start on the {name}: {torch['error'].splitlines()[0].rstrip('.')}. {needs}"


def _runs_on(architectures: Sequence[str], capability: int) -> bool:
    """Machine code (`sm_80`) runs on later cards of its own generation, and PTX (`compute_80`) on any later card."""
    built = _built_for(architectures)
    fits = (n <= capability and (kind == "compute" or n // 10 == capability // 10) for kind, n in built)
    return not built or any(fits)


def _built_for(architectures: Sequence[str]) -> list[tuple[str, int]]:
    return [(kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(architectures))]


def _wrong_architecture(torch: dict[str, Any], name: str, capability: int) -> str:
    numbers = sorted({number for _, number in _built_for(torch["architectures"])})
    return (
        f"the {name} has compute capability {capability / 10}, and torch {torch['version']} is built for "
        f"{', '.join(str(number / 10) for number in numbers)}. Install a torch that is built for sm_{capability}, "
        f"which means one for {'an older' if capability < numbers[-1] else 'a newer'} CUDA than {torch['cuda']}"
    )


def _first_card() -> _Card | None:
    listing = _output(["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"])
    found = re.match(r"(.+), (\d[\d.]*), (?:(\d+)\.(\d))?", listing)
    return _Card(found[1], found[2], int(found[3] + found[4]) if found[3] else None) if found else None


def _nvidia_on_the_bus() -> bool:
    def says(device: Path, key: str) -> str:
        return (device / key).read_text().strip()

    try:
        devices = list(PCI_DEVICES.iterdir())
        return any(says(d, "vendor") == NVIDIA_VENDOR and says(d, "class").startswith(DISPLAY_CLASS) for d in devices)
    except OSError:
        return False


class _QueryFailed(Exception):
    """With the last line of what the program said."""


def _output(command: list[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=QUERY_SECONDS)
    except subprocess.TimeoutExpired:
        raise _QueryFailed(f"no answer within {QUERY_SECONDS} s") from None
    except OSError as error:
        raise _QueryFailed(str(error)) from error
    if done.returncode or not done.stdout:
        said = (done.stderr.strip() or done.stdout.strip()).rpartition("\n")[2]
        raise _QueryFailed(said or f"exit status {done.returncode}")
    return done.stdout


if __name__ == "__main__":
    print(json.dumps(asdict(find_gpus()), indent=2))
