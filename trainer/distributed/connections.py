"""TCP connections between all pairs of ranks, which carry the tensors that are on the host.

torch's own gloo would serve, but it spends many times the CPU on each message, and a small step is mostly messages.
"""

import os
import secrets
import socket
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress

_CARD = struct.Struct("<16sH78s")  # where a rank listens: a token that its callers repeat, the port and the host
_GREETING = struct.Struct("<16sII")  # the token, and the caller's rank and lane
GREETING_SECONDS = 10  # a rank greets as soon as it has connected


def connect(rank: int, size: int, lanes: int, share: Callable[[bytes], list[bytes]], timeout: float) -> list[list[int]]:
    """For each lane, a socket's descriptor for each rank, and -1 for this one. A collective.

    `share` gives every rank's bytes in return for this one's. Nothing listens any more afterwards.
    """
    token, deadline = secrets.token_bytes(16), time.monotonic() + timeout
    sockets: dict[tuple[int, int], socket.socket] = {}
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(size * lanes))
        host, port, *_ = listener.getsockname()
        cards = share(_CARD.pack(token, port, host.encode()))
        for peer, card in enumerate(cards[:rank]):
            their_token, their_port, their_host = _CARD.unpack(card)
            for lane in range(lanes):
                called = socket.create_connection((their_host.rstrip(b"\0").decode(), their_port), timeout)
                sockets[lane, peer] = stack.enter_context(called)
                called.sendall(_GREETING.pack(their_token, rank, lane))
        while len(sockets) < lanes * (size - 1):
            listener.settimeout(max(deadline - time.monotonic(), 1e-3))
            caller = stack.enter_context(listener.accept()[0])
            with suppress(OSError, struct.error):  # whatever else calls this port is passed over
                caller.settimeout(GREETING_SECONDS)
                repeated, peer, lane = _GREETING.unpack(caller.recv(_GREETING.size, socket.MSG_WAITALL))
                if repeated == token:
                    sockets[lane, peer] = caller
        for each in sockets.values():
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return [[-1 if peer == rank else sockets[lane, peer].detach() for peer in range(size)] for lane in range(lanes)]


def _listen(backlog: int) -> socket.socket:
    for family, host in _own_addresses():
        with suppress(OSError):
            return socket.create_server((host, 0), family=family, backlog=max(backlog, 128))
    raise RuntimeError(
        f"cannot listen on {os.environ.get('GLOO_SOCKET_IFNAME') or 'any address'}. "
        "Set GLOO_SOCKET_IFNAME to an interface that the other workers can reach."
    )


def _own_addresses() -> Iterator[tuple[socket.AddressFamily, str]]:
    """As gloo chooses: those of the interface that is named, or else of the host's name, or else loopback."""
    if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
        import psutil

        entries = psutil.net_if_addrs().get(interfaces.split(",")[0], [])
        for family in (socket.AF_INET, socket.AF_INET6):
            yield from ((family, entry.address) for entry in entries if entry.family == family)
        return
    with suppress(socket.gaierror):
        for family, _, _, _, address in socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM):
            yield family, str(address[0])
    yield socket.AF_INET, "127.0.0.1"
