"""The search for GPUs, on machines whose torch and nvidia-smi are stand-ins that answer as the real ones do."""

import json
import socket

import pytest

from halograph.storage.errors import InputError
from halograph.tasks.cluster import gpus
from halograph.tasks.cluster.gpus import Gpu, Gpus, find_gpus
from halograph.tasks.cluster.worker import choose_gpu, default_name

TORCH = """
import json
from pathlib import Path
from types import SimpleNamespace as Namespace

given = json.loads(Path(__file__).with_name("machine.json").read_text())
if given["broken"]:
    raise ImportError(given["broken"])

def init():
    if given["error"]:
        raise RuntimeError(given["error"])

def properties(index):
    name, major, minor = given["cards"][index]
    return Namespace(name=name, uuid=f"{index}abcdef0-1234", total_memory=16 << 30, major=major, minor=minor)

__version__, version = "2.13.0", Namespace(cuda=given["cuda"])
cuda = Namespace(init=init, device_count=lambda: len(given["cards"]), get_device_properties=properties)
_C = Namespace(_cuda_getArchFlags=lambda: "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120")
"""
A100, L4, V100 = ("A100", 8, 0), ("L4", 8, 9), ("V100", 7, 0)
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020).\nPlease update."


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(gpus, "DRIVER_NODES", (tmp_path / "nvidiactl",))
    monkeypatch.setattr(gpus, "PCI_DEVICES", tmp_path / "pci")

    def search(*cards, driver="580.65.06", cuda="13.0", error=None, broken=None):
        (tmp_path / "nvidiactl").touch()
        (tmp_path / "torch.py").write_text(TORCH)
        given = {"cards": cards, "cuda": cuda, "error": error, "broken": broken}
        (tmp_path / "machine.json").write_text(json.dumps(given))
        lines = [f"echo '{name}, {driver}, {major}.{minor}'" for name, major, minor in cards]
        (tmp_path / "nvidia-smi").write_text(
            "\n".join(["#!/bin/sh", *(lines or ["echo No devices were found; exit 6"])])
        )
        (tmp_path / "nvidia-smi").chmod(0o755)
        return find_gpus()

    return search


def test_sound_cards_are_found_with_their_uuids(machine):
    found = machine(A100, L4, ("a later card", 13, 0))
    assert found.problem is None and len(found.usable) == 3
    assert found.usable[1] == Gpu("cuda:1", "L4", "GPU-1abcdef0-1234", 16 << 30)
    assert choose_gpu("GPU-1abcdef0-1234", found) == choose_gpu("cuda:1", found) == found.usable[1]


@pytest.mark.parametrize(
    ("card", "state", "message"),
    [
        (A100, {"driver": "535.1", "error": OLD_DRIVER}, "needs driver 580 or newer, and the A100 has driver 535.1"),
        (V100, {}, "V100 has compute capability 7.0, and torch 2.13.0 is built for 7.5, 8.0"),
        (V100, {"driver": "535.1", "error": OLD_DRIVER}, "built for sm_70, which means one for an older CUDA"),
        (A100, {"cuda": None, "error": "Torch not compiled with CUDA enabled"}, "is built without CUDA"),
        (A100, {"error": "CUDA unknown error"}, "CUDA did not start on the A100: CUDA unknown error"),
        (A100, {"broken": "libcudnn.so.9: cannot open shared object file"}, "libcudnn.so.9"),
    ],
)
def test_a_card_that_torch_cannot_use_is_reported_with_what_it_needs(machine, card, state, message):
    found = machine(card, **state)
    assert found.usable == () and message in found.problem
    assert choose_gpu(None, found) is None
    with pytest.raises(InputError, match=message):
        choose_gpu("cuda:0", found)


def test_an_old_card_beside_a_sound_one_is_passed_over(machine):
    found = machine(V100, A100)
    assert choose_gpu(None, found).device == "cuda:1" and "V100" in found.problem


def test_a_card_without_a_driver_is_noticed(machine, tmp_path):
    assert find_gpus() == Gpus()
    (card := tmp_path / "pci" / "0000:01:00.0").mkdir(parents=True)
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text("0x030200\n")
    assert "no driver is loaded" in find_gpus().problem


def test_cards_that_are_hidden_on_purpose_cause_no_complaint(machine, monkeypatch):
    assert machine(error="No CUDA GPUs are available") == Gpus()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert machine(V100) == Gpus()


@pytest.mark.parametrize(
    ("visible", "name"), [(None, "cuda0"), ("0,1", "cuda0"), ("0", "gpu-1a2b3c4d"), ("2,3", "gpu-1a2b3c4d")]
)
def test_a_worker_with_cards_of_its_own_is_named_by_uuid(machine, monkeypatch, visible, name):
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert default_name(Gpu("cuda:0", "A100", "GPU-1a2b3c4d-9999", 1)) == f"{socket.gethostname()}-{name}"
