"""A real PostgreSQL on loopback, which wants a password."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest


def postgres_programs():
    """The folder with initdb and its fellows, which Debian keeps off PATH."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return Path(found).resolve().parent if found else pytest.skip("PostgreSQL's initdb is not installed")


@contextmanager
def postgres(port, user, password, setup_sql):
    programs = postgres_programs()
    owner = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder:  # not pytest's, which only we may enter

        def run(program, *arguments, **options):
            env = {**os.environ, "PGDATA": f"{folder}/data", "PGPASSWORD": password}
            subprocess.run([programs / program, *arguments], cwd=folder, user=owner, env=env, check=True, **options)

        Path(folder, "password").write_text(password)
        if owner:
            shutil.chown(folder, owner)
        run("initdb", "--username", user, "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--no-sync")
        run("pg_ctl", "start", "--wait", "--log=log", "-o", f"-h 127.0.0.1 -p {port} -k '' -F")
        try:
            run(
                "psql",
                "-h127.0.0.1",
                f"-p{port}",
                f"-U{user}",
                "-vON_ERROR_STOP=1",
                "postgres",
                input=setup_sql.encode(),
            )
            yield
        finally:
            run("pg_ctl", "stop", "--mode=immediate")
