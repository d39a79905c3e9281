"""A real S3 server on loopback: SeaweedFS. Import both fixtures into a test module, and ask for `s3`."""

import json
import shutil
import socket
import subprocess
import time
import uuid
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

KEY, SECRET = "test-key", "test-secret"


@dataclass(frozen=True)
class Bucket:
    url: str  # s3://name
    files: object  # an fsspec file system that reaches it


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _file_system(endpoint):
    import s3fs

    options = {"retries": {"max_attempts": 1}, "connect_timeout": 5, "read_timeout": 30}
    return s3fs.S3FileSystem(endpoint_url=endpoint, key=KEY, secret=SECRET, config_kwargs=options)


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    pytest.importorskip("s3fs", reason="install s3fs")
    if shutil.which("weed") is None:
        pytest.skip("put SeaweedFS's `weed` on PATH; conda-forge has it as seaweedfs")
    folder = tmp_path_factory.mktemp("s3")
    identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = [f"{service}.port{kind}" for service in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(flags, _free_ports(len(flags)), strict=True))
    command = [
        *("weed", "server", "-s3", "-s3.config=s3.json", "-dir=.", "-master.telemetry=false"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"),
        *("-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock", "-master.peers=none"),
        *("-master.volumeSizeLimitMB=64", "-volume.max=200"),
        *(f"-{flag}={port}" for flag, port in ports.items()),
    ]
    with (folder / "log").open("wb") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 60
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", ports["s3.port"])) == 0:
                    break
            if server.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"SeaweedFS did not start:\n{(folder / 'log').read_text()[-2000:]}")
            time.sleep(0.1)
        yield f"http://127.0.0.1:{ports['s3.port']}"
    finally:
        server.kill()
        server.wait()


@pytest.fixture
def s3(s3_endpoint, monkeypatch):
    """An empty bucket, and an environment in which `s3://` reaches it and nothing else, in subprocesses too."""
    import s3fs

    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.setenv(name, s3_endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    s3fs.S3FileSystem.clear_instance_cache()
    files, name = _file_system(s3_endpoint), f"test-{uuid.uuid4().hex[:12]}"
    files.mkdir(name)
    yield Bucket(f"s3://{name}", files)
    s3fs.S3FileSystem.clear_instance_cache()
