"""The workspace's Prefect server hides a busy database from those who would not ask again."""

import sqlite3

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.testclient import TestClient

from halograph.flows.services import prefect_app


def client_of(failures, status, monkeypatch):
    """Of a server that fails so many times, as Prefect's does; and the bodies that it has read."""
    monkeypatch.setattr(prefect_app, "PAUSE_SECONDS", (0, 0, 0))
    bodies = []

    async def create(request):
        bodies.append(await request.body())
        if len(bodies) <= failures:
            raise sqlite3.OperationalError("database is locked")
        return JSONResponse({"id": len(bodies)}, 201)

    handlers = {Exception: lambda request, error: Response("failed", status)}
    app = Starlette(routes=[Route("/runs", create, methods=["POST"])], exception_handlers=handlers)
    return TestClient(prefect_app.trying_again(app), "http://127.0.0.1", raise_server_exceptions=False), bodies


@pytest.mark.parametrize("failures", [0, 1, 3])
def test_a_request_is_repeated_whole_until_the_database_is_free(failures, monkeypatch):
    client, bodies = client_of(failures, 503, monkeypatch)
    answer = client.post("/runs", content=b"x" * 100_000)
    assert (answer.status_code, answer.json()) == (201, {"id": failures + 1})
    assert bodies == [b"x" * 100_000] * (failures + 1)


@pytest.mark.parametrize(("status", "attempts"), [(503, 4), (500, 1)])
def test_a_lasting_failure_reaches_the_caller_and_no_other_kind_is_repeated(status, attempts, monkeypatch):
    client, bodies = client_of(99, status, monkeypatch)
    assert client.post("/runs", content=b"x").status_code == status
    assert len(bodies) == attempts
