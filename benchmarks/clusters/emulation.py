"""Several hosts on one machine: a network namespace and a CPU quota each, joined by shaped links. It needs root.

    hub namespace:   [near bridge] ---- trunk ---- [far bridge]
                       |    |                        |    |
    one per worker:    w0   w1                       w2   w3

The driver and the Dask scheduler sit on the near bridge. No namespace has a route to anywhere else.
A trunk with a delay ends in a third bridge, which `delay_relay.cpp` joins to the far one.
"""

import ctypes
import functools
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import distributed

HUB_ADDRESS = "10.77.0.1"
PERIOD_MICROSECONDS = 5000  # with the usual 100 ms, work that comes in bursts would hardly be slowed
CLONE_NEWNET = 0x40000000


class Unavailable(RuntimeError):
    """This machine or user may not emulate a cluster."""


@dataclass(frozen=True)
class Shape:
    quotas: tuple[float, ...]  # cores, by worker
    far: tuple[int, ...] = ()  # the workers behind the trunk
    trunk_mbit: int = 100  # each way, shared by all that crosses
    card_mbit: int | None = 1000  # each worker's own link, each way; None leaves it unshaped
    trunk_delay_ms: float = 0  # each way

    def __str__(self) -> str:
        trunk = f"{self.trunk_mbit} Mbit/s" + (f" and {self.trunk_delay_ms:g} ms" if self.trunk_delay_ms else "")
        behind = f"; {trunk} to {' and '.join(f'w{n}' for n in self.far)}" if self.far else ""
        links = f"{self.card_mbit / 1000:g} Gbit/s" if self.card_mbit else "unshaped"
        return f"quotas {'/'.join(map(str, self.quotas))}; links {links}{behind}"


class Emulation:
    def __init__(self, workers: int, stack: ExitStack) -> None:
        name = self.name = f"halograph-{uuid.uuid4().hex[:8]}"
        self._stack, self._hub = stack, f"{name}-hub"
        self._hosts = [f"{name}-w{number}" for number in range(workers)]
        self._groups = [_cpu_controller() / host for host in self._hosts]
        for namespace in (self._hub, *self._hosts):
            _run(f"ip netns add {namespace}")
            stack.callback(_run, f"ip netns delete {namespace}")
            _run(f"ip -n {namespace} link set lo up")
        self._in_hub("link add trunk-near type veth peer name trunk-far")
        for side in ("near", "far"):
            self._in_hub(f"link add name {side} up type bridge", f"link set trunk-{side} master {side} up")
        self._in_hub("link add name delayed up type bridge")
        self._relay = stack.enter_context(ExitStack())
        self._in_hub(f"address add {HUB_ADDRESS}/24 dev near")
        for number, (host, group) in enumerate(zip(self._hosts, self._groups, strict=True)):
            self._in_hub(f"link add port{number} type veth peer name eth0 netns {host}")
            self._in_hub(f"link set port{number} master near up")
            _run(f"ip -n {host} address add {address_of(number)}/24 dev eth0")
            _run(f"ip -n {host} link set eth0 up")
            group.mkdir()
            stack.callback(_remove_group, group)

    def wire(self, shape: Shape) -> None:
        for number in range(len(self._hosts)):
            self._in_hub(f"link set port{number} master {'far' if number in shape.far else 'near'}")
            _limit(self._hub, f"port{number}", shape.card_mbit)
            _limit(self._hosts[number], "eth0", shape.card_mbit)
        self.limit_trunk(shape.trunk_mbit)
        self._delay_trunk(shape.trunk_delay_ms)
        for side in ("near", "far"):
            self._in_hub(f"link set dev {side} type bridge fdb_flush")  # or frames would seek a host where it was

    def limit_trunk(self, mbit: int) -> None:
        for side in ("near", "far"):
            _limit(self._hub, f"trunk-{side}", mbit)

    @contextmanager
    def slowed(self, shape: Shape) -> Iterator[None]:
        try:
            for group, quota in zip(self._groups, shape.quotas, strict=True):
                _set_quota(group, quota)
            yield
        finally:
            for group in self._groups:
                _set_quota(group, None)

    def trunk_bytes(self) -> int:
        """Both ways, as the kernel counts them: with headers, acknowledgements and Dask's own messages."""
        counters = json.loads(_run(f"ip -n {self._hub} -json -statistics link show trunk-near"))[0]["stats64"]
        return int(counters["tx"]["bytes"] + counters["rx"]["bytes"])

    def start_dask(self, logs: Path) -> str:
        """Move this thread, and all that it starts, into the hub; start a worker on each host; return the address."""
        original = self._stack.enter_context(open("/proc/thread-self/ns/net"))  # noqa: SIM115 (the stack closes it)
        with open(f"/run/netns/{self._hub}") as hub:
            _enter(hub.fileno())
        self._stack.callback(_enter, original.fileno())
        scheduler = distributed.LocalCluster(
            n_workers=0, host=HUB_ADDRESS, dashboard_address="127.0.0.1:0", scheduler_kwargs={"dashboard": False}
        )
        address = self._stack.enter_context(scheduler).scheduler_address
        logs.mkdir(parents=True, exist_ok=True)
        env = {**os.environ, "OMP_NUM_THREADS": "1", "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False"}
        for number, (host, group) in enumerate(zip(self._hosts, self._groups, strict=True)):
            options = {"address": address, "name": f"w{number}", "host": address_of(number), "device": "cpu"}
            serve = [
                sys.executable,
                "-P",
                "-m",
                "halograph.tasks.cluster.worker",
                json.dumps({**options, "threads": 1}),
            ]
            with (logs / f"worker-w{number}.log").open("ab") as log:
                worker = subprocess.Popen(
                    ["nsenter", f"--net=/run/netns/{host}", *serve], stdout=log, stderr=log, env=env
                )
            self._stack.callback(worker.wait)
            self._stack.callback(worker.kill)  # its ranks follow it
            (group / "cgroup.procs").write_text(str(worker.pid))
        return str(address)

    def start_on(self, number: int, script: str, env: dict[str, str], log: Path) -> subprocess.Popen[bytes]:
        """Run a shell script on a host, which for this has its own shared memory, as a real one would."""
        procs = shlex.quote(str(self._groups[number] / "cgroup.procs"))
        script = f"echo $$ > {procs} && mount -t tmpfs tmpfs /dev/shm && {{ {script}; }}"
        command = ["nsenter", f"--net=/run/netns/{self._hosts[number]}", "unshare", "--mount", "sh", "-c", script]
        with log.open("wb") as output:
            process = subprocess.Popen(command, stdout=output, stderr=output, env=env, start_new_session=True)
        self._stack.callback(_end_group, process)
        return process

    def _delay_trunk(self, milliseconds: float) -> None:
        self._relay.close()
        self._in_hub(f"link set trunk-far master {'delayed' if milliseconds else 'far'}")
        if not milliseconds:
            return
        program = [str(self._relay_program), "relay-delayed", "relay-far", str(milliseconds)]
        relay = self._relay.enter_context(
            subprocess.Popen(
                ["nsenter", f"--net=/run/netns/{self._hub}", *program],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        )
        self._relay.callback(relay.kill)
        assert relay.stdout
        if (answer := relay.stdout.readline().strip()) != "ready":
            raise Unavailable(f"cannot delay the trunk: {answer}")
        for side in ("delayed", "far"):
            self._in_hub(f"link set relay-{side} master {side} txqueuelen 10000 up")  # long enough to drop nothing

    @functools.cached_property
    def _relay_program(self) -> Path:
        program = Path(self._stack.enter_context(tempfile.TemporaryDirectory()), "delay_relay")
        source = Path(__file__).with_name("delay_relay.cpp")
        if not shutil.which(compiler := os.environ.get("CXX", "c++")):
            raise Unavailable(f"delaying the trunk needs a C++ compiler, and there is no {compiler}. Name one in CXX")
        subprocess.run([compiler, "-std=c++17", "-O2", "-o", program, source], check=True)
        return program

    def _in_hub(self, *commands: str) -> None:
        for command in commands:
            _run(f"ip -n {self._hub} {command}")


@contextmanager
def emulate(workers: int) -> Iterator[Emulation]:
    """Nothing is left afterwards: no process, namespace or cgroup."""
    if missing := [tool for tool in ("ip", "tc", "nsenter") if not shutil.which(tool)]:
        raise Unavailable(f"emulating a cluster needs {' and '.join(missing)}, from iproute2 and util-linux")
    with ExitStack() as stack:
        try:
            emulation = Emulation(workers, stack)
        except (OSError, RuntimeError) as error:
            raise Unavailable(f"may not create network namespaces and cgroups here: {error}") from error
        yield emulation


def address_of(number: int) -> str:
    return f"10.77.0.{10 + number}"


def _run(command: str) -> str:
    done = subprocess.run(command.split(), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"`{command}` failed: {done.stderr.strip()}")
    return done.stdout


def _end_group(leader: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader.pid, signal.SIGKILL)
    leader.wait()


def _limit(namespace: str, device: str, mbit: int | None) -> None:
    # This empties the queue, in which a frame larger than the new burst would block all others for good.
    _run(f"tc -n {namespace} qdisc replace dev {device} root noqueue")
    if mbit is None:
        return
    # The burst is a millisecond or two of traffic, and the queue is long enough to drop nothing.
    burst = max(20_000, mbit * 125)
    _run(f"tc -n {namespace} qdisc replace dev {device} root tbf rate {mbit}mbit burst {burst} limit 8mb")


def _enter(namespace: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace, CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot enter the network namespace")


def _cpu_controller() -> Path:
    """This process's cgroup, in whichever hierarchy has the CPU controller."""
    entries = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    for _, controllers, path in entries:
        if "cpu" in controllers.split(","):
            return Path(f"/sys/fs/cgroup/{controllers}{path}")
    own = Path(f"/sys/fs/cgroup{entries[-1][2]}")
    # In version 2 a cgroup with processes cannot pass controllers on, so ours go beside it, under one that does.
    for folder in (own, *own.parents):
        with suppress(FileNotFoundError):
            if "cpu" in (folder / "cgroup.subtree_control").read_text().split():
                return folder
    raise RuntimeError("no cgroup offers the CPU controller")


def _set_quota(group: Path, cores: float | None) -> None:
    quota = cores and round(cores * PERIOD_MICROSECONDS)
    if (group / "cpu.max").exists():
        (group / "cpu.max").write_text(f"{quota or 'max'} {PERIOD_MICROSECONDS}")
    else:
        (group / "cpu.cfs_period_us").write_text(str(PERIOD_MICROSECONDS))
        (group / "cpu.cfs_quota_us").write_text(str(quota or -1))


def _remove_group(group: Path) -> None:
    deadline = time.monotonic() + 10
    while (group / "cgroup.procs").read_text() and time.monotonic() < deadline:
        time.sleep(0.05)  # a killed worker's ranks take a moment to go
    group.rmdir()
