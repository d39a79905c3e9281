"""docker-compose.yml without a Docker engine: Compose reads the file, and its commands run as plain processes."""

import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from support.jobs import write_job
from support.postgres import postgres, postgres_programs
from support.servers import free_port
from support.services import Mlflow, Prefect, Service

FILE = Path(__file__).parents[2] / "docker-compose.yml"


@pytest.fixture
def config(tmp_path):
    """Runs `docker compose config` with some settings, and none of whoever runs the tests."""
    env = {"PATH": os.environ["PATH"], "HOME": str(Path.home()), "DOCKER_HOST": f"unix://{tmp_path}/no-engine"}

    def works(command):
        return (
            shutil.which(command[0])
            and not subprocess.run([*command, "version"], env=env, capture_output=True).returncode
        )

    command = next(filter(works, (["docker", "compose"], ["docker-compose"])), None)
    command or pytest.skip("Docker Compose is not installed")
    arguments = [*command, "--file", FILE, "--env-file", os.devnull, "--profile", "gpu", "config", "--format", "json"]
    return lambda **settings: subprocess.run(arguments, env=env | settings, capture_output=True, text=True)


def test_the_file_is_valid_publishes_only_the_uis_on_loopback_and_holds_no_password(config):
    assert "put POSTGRES_PASSWORD in .env" in config().stderr
    services = json.loads(config(POSTGRES_PASSWORD="given").stdout)["services"]

    published = {
        name: [port["host_ip"] for port in each["ports"]] for name, each in services.items() if "ports" in each
    }
    assert published == {"prefect": ["127.0.0.1"], "mlflow": ["127.0.0.1"]}
    assert all(service["healthcheck"]["test"] for service in services.values())
    assert [name for name, service in services.items() if "profiles" in service] == ["gpu-worker"]
    assert services["schedule"]["volumes"] == services["cpu-worker"]["volumes"] == services["gpu-worker"]["volumes"]


@pytest.mark.slow
def test_the_services_run_a_job_as_plain_processes_over_postgresql(config, tmp_path):
    pytest.importorskip("psycopg2")
    programs = f"{Path(sys.executable).parent}:{postgres_programs()}"
    password = f"@:/ {secrets.token_hex(8)}"
    stack = json.loads(config(POSTGRES_PASSWORD=password, CRON="0 2 1 * *", CPU_THREADS="1").stdout)
    services, ports = (
        stack["services"],
        {usual: str(free_port()) for usual in ["4200", "5000", "5432", "8080", "8786", "8787"]},
    )
    write_job(tmp_path / "job", train={"epochs": 2}, predict={"path": "scores.parquet"})

    def here(text):
        """A container's hosts, ports and folders as loopback, free ports and folders of this test."""
        text = re.sub(rf"0\.0\.0\.0|(?<=[/@=])({'|'.join(services)})(?=:\d)", "127.0.0.1", text)
        text = re.sub(rf"\b({'|'.join(ports)})\b", lambda port: ports[port[0]], text)
        return re.sub(r"(^|=)(?=/(job|workspace|artifacts|home)\b)", lambda start: f"{start[0]}{tmp_path}", text)

    def resolved(command):
        return [shutil.which(command[0], path=programs), *map(here, command[1:])]

    def healthy(name):
        return subprocess.run(resolved(services[name]["healthcheck"]["test"][1:]), capture_output=True).returncode == 0

    with ExitStack() as running:
        user, sql = services["postgres"]["environment"]["POSTGRES_USER"], stack["configs"]["databases"]["content"]
        running.enter_context(postgres(ports["5432"], user, password, sql))
        assert healthy("postgres")
        started = {}
        for wave in (("prefect", "mlflow", "scheduler"), ("cpu-worker", "schedule")):
            for name in wave:
                assert set(services[name].get("depends_on", ())) <= {"postgres", *started} - set(wave)
                env = {key: here(value) for key, value in services[name]["environment"].items()}
                program, *arguments = resolved(services[name]["command"])
                env["PREFECT_HOME"] = str(tmp_path / "home" / name)
                started[name] = running.enter_context(Service(*arguments, program=program, env=env, cwd=tmp_path))
            for name in wave:
                started[name].until(lambda name=name: healthy(name))

        prefect, mlflow = Prefect(here("http://prefect:4200")), Mlflow(here("http://mlflow:5000"))
        schedule = started["schedule"]
        schedule.says("next run")
        run_id = prefect.start(prefect.deployment("halograph-run/tiny"))
        assert schedule.until(lambda: prefect.ended(run_id))["state_name"] == "Completed", schedule.output

        record = mlflow.run_of(run_id)
        assert record["status"] == "FINISHED"
        assert mlflow.aliases("tiny") == {"champion": 1}
        assert mlflow.artifact(record["run_id"], "plots/learning-curves.png").startswith(b"\x89PNG")
        assert record["run_id"] in prefect.artifacts(run_id)["mlflow"]
        assert pq.read_metadata(tmp_path / "job" / "scores.parquet").num_rows == 240
        assert not list(tmp_path.rglob("*.db")), "a service fell back on SQLite"
        schedule.stop(signal.SIGTERM)
