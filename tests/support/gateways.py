"""What stands between a run and its servers at a real site, on loopback: proxies, TLS, and servers that say no."""

import shutil
import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

# As in docs/guides/nightly.md, and with the name that an HTTPS client checks.
CERTIFICATES = """
openssl req -x509 -newkey rsa:2048 -nodes -days 365 -subj /CN=ca -keyout ca.key -out ca.pem \
    -addext keyUsage=keyCertSign
openssl req -x509 -newkey rsa:2048 -nodes -days 365 -subj /CN=node -keyout node.key -out node.pem \
    -CA ca.pem -CAkey ca.key -addext basicConstraints=CA:false -addext subjectAltName=IP:127.0.0.1
"""


def write_certificates(folder):
    """A private authority, `ca.pem`, and `node.pem` with `node.key`, which it has signed."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not on PATH")
    subprocess.run(["sh", "-ec", CERTIFICATES], cwd=folder, check=True, capture_output=True)


@contextmanager
def answering(status, body="", certificates=None):
    """A server with one answer for everything, and as a proxy one that passes nothing on. It has `url` and `asked`."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            server.asked.append(self.path)
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

        do_GET = do_POST = do_PUT = do_CONNECT = answer

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if certificates:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificates / "node.pem", certificates / "node.key")
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.asked, server.url = [], f"http{'s' if certificates else ''}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
