"""URLs keep their host, port, user and chain, and their secrets stay out of messages and stages."""

import base64
import json
import socket
import tarfile
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from halograph.flows.config.first_job import write_job
from halograph.flows.config.job_file import load_job
from support.ingesting import edges_of, features_of

EDGES = "src,dst\n1,2\n2,3\n"
PAIRS = {(1, 2), (2, 3)}
SECRET = "opensesame"


@pytest.fixture
def served(load):
    load.write("served/edges/a.csv", EDGES)
    load.write("served/nodes.parquet", {"id": [1, 2, 3], "size": [1.0, 2.0, 3.0]})
    load.write("served/bad/a.csv", EDGES + "4\n")
    load.write("served/wide.csv", "a,b,c\n1,2,3\n")
    with zipfile.ZipFile(load.folder / "served/a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("edges/a.csv", "nodes.parquet"):
            archive.write(load.folder / "served" / name, name)
    return load.folder / "served"


@pytest.fixture
def ftp(served):
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.ioloop import IOLoop
    from pyftpdlib.servers import FTPServer

    class Handler(FTPHandler):
        authorizer, auth_failed_timeout = DummyAuthorizer(), 0.01

    Handler.authorizer.add_user("ann", SECRET, str(served))
    server, done = FTPServer(("127.0.0.1", 0), Handler, ioloop=IOLoop()), threading.Event()

    def serve():
        while not done.is_set():
            server.ioloop.loop(timeout=0.01, blocking=False)
        server.close_all()

    thread = threading.Thread(target=serve)
    thread.start()
    yield f"ftp://ann:{SECRET}@127.0.0.1:{server.address[1]}"
    done.set()
    thread.join()


@contextmanager
def web_server(answer):
    """`answer(path, query, headers)` gives a status and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            status, body = answer(url.path, {key: x for key, (x,) in parse_qs(url.query).items()}, self.headers)
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture
def http(served):
    def answer(path, query, headers):
        login = "Basic " + base64.b64encode(f"ann:{SECRET}".encode()).decode()
        if query.get("signature") != SECRET and headers.get("Authorization") != login:
            return 403, b""
        file = served / path.lstrip("/")
        return (200, file.read_bytes()) if file.is_file() else (404, b"")

    with web_server(answer) as address:
        yield address


def assert_no_secret(load, *messages):
    stored = [path.read_bytes() for path in load.workspace.rglob("*") if path.is_file()]
    assert [text for text in (*map(str.encode, messages), *stored) if SECRET.encode() in text] == []


@pytest.mark.filterwarnings("ignore:The asyn(core|chat) module is deprecated")
def test_ftp(load, ftp):
    graph = load(f"{ftp}/edges", f"{ftp}/nodes.parquet")
    assert (set(edges_of(graph)), features_of(graph).tolist()) == (PAIRS, [[1], [2], [3]])
    assert set(edges_of(load(f"zip://edges/a.csv::{ftp}/a.zip"))) == PAIRS
    bad, wrong = load.refusal(f"{ftp}/bad"), load.refusal(f"{ftp.replace(SECRET, SECRET + '2')}/edges")
    assert bad.startswith(f"{ftp.replace(SECRET, '***')}/bad/a.csv, line 4") and "Authentication failed" in wrong
    slash = load.refusal(f"{ftp.replace(SECRET, SECRET + '/2')}/edges")
    assert_no_secret(load, bad, wrong, slash, load.refusal(f"{ftp}/wide.csv"), load.refusal(f"{ftp}/absent.csv"))


def test_http_with_a_password_or_a_signature(load, http):
    for url in (f"http://ann:{SECRET}@{http}/{{}}", f"http://{http}/{{}}?signature={SECRET}"):
        assert set(edges_of(load(url.format("edges/a.csv"), url.format("nodes.parquet")))) == PAIRS
        absent, refused = (
            load.refusal(url.format("absent")),
            load.refusal(url.replace(SECRET, SECRET + "2").format("a")),
        )
        assert "no such file" in absent and "credentials or permissions were refused" in refused
        assert_no_secret(
            load, absent, refused, *(load.refusal(url.format(x)) for x in ("bad/a.csv", "wide.csv", "a.zip"))
        )


def test_init_keeps_a_secret_out_of_the_jobs_name(load, http):
    url = f"http://ann:{SECRET}@{http}/edges/a.csv"
    job = load_job(write_job([url], load.folder / "job.yaml"))
    assert (job.name, job.data.edges.path) == ("a", url)


def test_a_server_that_is_down_is_no_missing_file(load):
    with socket.socket() as reserved:  # bound, so that nobody else has the port, but not listening
        reserved.bind(("127.0.0.1", 0))
        message = load.refusal(f"http://127.0.0.1:{reserved.getsockname()[1]}/edges.csv?token={SECRET}")
    assert "Cannot connect" in message and SECRET not in message


def test_webhdfs(load):
    def answer(path, query, headers):
        assert (path, query["user.name"]) == ("/webhdfs/v1/data/edges.csv", "ann")
        if query["op"] == "OPEN":
            return 200, EDGES.encode()[int(query["offset"]) :][: int(query["length"])]
        return 200, json.dumps({"FileStatus": {"type": "FILE", "length": len(EDGES)}}).encode()

    with web_server(answer) as address:
        assert set(edges_of(load(f"webhdfs://ann@{address}/data/edges.csv"))) == PAIRS


def test_files_within_archives(load, served):
    archive = f"file://{served}/a.zip"
    graph = load(f"zip://edges/*.csv::{archive}", f"zip://nodes.parquet::{archive}")
    assert (set(edges_of(graph)), graph.raw_width) == (PAIRS, 1)
    assert f"zip://edges/a.csv::{archive}" in load.refusal(served / "a.zip")
    with tarfile.open(served / "a.tar.gz", "w:gz") as packed:
        packed.add(served / "edges", "edges")
    assert set(edges_of(load(f"tar://edges/a.csv::file://{served}/a.tar.gz"))) == PAIRS
