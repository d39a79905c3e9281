"""TCP connections between all pairs of ranks, which carry the tensors that are on the host.

torch's own gloo would serve, but it spends many times the CPU on each message, and a small step is mostly messages.
"""

import os
import resource
import secrets
import selectors
import socket
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress

_CARD = struct.Struct("<16sH78s")  # where a rank listens: a token that its callers repeat, the port and the host
_GREETING = struct.Struct("<16sII")  # the token, and the caller's rank and lane
_ADVICE = "Set GLOO_SOCKET_IFNAME to an interface that the other workers can reach"


def connect(rank: int, size: int, lanes: int, share: Callable[[bytes], list[bytes]], timeout: float) -> list[list[int]]:
    """For each lane, a socket's descriptor for each rank, and -1 for this one. A collective.

    `share` gives every rank's bytes in return for this one's. Nothing listens any more afterwards.
    """
    _allow_more_files(lanes * size)
    token = secrets.token_bytes(16)
    sockets: dict[tuple[int, int], socket.socket] = {}
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(size * lanes))
        host, port, *_ = listener.getsockname()
        cards = share(_CARD.pack(token, port, host.encode()))
        for peer, card in enumerate(cards[:rank]):
            for lane in range(lanes):
                sockets[lane, peer] = stack.enter_context(_call(peer, card, rank, lane, timeout))
        callers = {(lane, peer) for lane in range(lanes) for peer in range(rank + 1, size)}
        for place, caller in _accept(listener, token, callers, timeout):
            sockets[place] = stack.enter_context(caller)
        for each in sockets.values():
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return [[-1 if peer == rank else sockets[lane, peer].detach() for peer in range(size)] for lane in range(lanes)]


def _allow_more_files(count: int) -> None:
    """The usual soft limit is 1,024 open files, which the connections to a few hundred ranks would use up."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # a sandbox may forbid it
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + count, hard), hard))


def _call(peer: int, card: bytes, rank: int, lane: int, timeout: float) -> socket.socket:
    token, port, padded = _CARD.unpack(card)
    host = padded.rstrip(b"\0").decode()
    try:
        called = socket.create_connection((host, port), timeout)
    except OSError as error:
        raise ConnectionError(
            f"rank {peer} cannot be reached at {host}, port {port}: {error}. "
            f"{_ADVICE}, and let them reach each other on any TCP port."
        ) from error
    called.sendall(_GREETING.pack(token, rank, lane))
    return called


def _accept(
    listener: socket.socket, token: bytes, expected: set[tuple[int, int]], timeout: float
) -> Iterator[tuple[tuple[int, int], socket.socket]]:
    """Each of the `expected` (lane, rank) with its socket. Whatever else calls the port is closed.

    All callers are heard at once, so that a silent stranger delays nobody, and a slow rank may take its time.
    """
    missing, deadline = set(expected), time.monotonic() + timeout
    heard: dict[socket.socket, bytes] = {}  # the callers whose greeting is not yet whole
    listener.setblocking(False)
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ, listener)
        try:
            while missing:
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError(f"rank {min(peer for _, peer in missing)} did not call within {timeout:g} s")
                for key, _ in selector.select(left):
                    if key.data is listener:
                        with suppress(BlockingIOError, ConnectionError):  # the caller has gone again
                            caller = listener.accept()[0]
                            heard[caller] = b""
                            selector.register(caller, selectors.EVENT_READ, caller)
                        continue
                    caller, more = key.data, b""
                    with suppress(OSError):
                        more = caller.recv(_GREETING.size - len(heard[caller]))
                    heard[caller] += more
                    if more and len(heard[caller]) < _GREETING.size:
                        continue
                    selector.unregister(caller)
                    repeated, peer, lane = _GREETING.unpack(heard.pop(caller).ljust(_GREETING.size))
                    if more and repeated == token and (lane, peer) in missing:
                        missing.remove((lane, peer))
                        yield (lane, peer), caller
                    else:
                        caller.close()
        finally:
            for caller in heard:
                caller.close()


def _listen(backlog: int) -> socket.socket:
    for family, host in _own_addresses():
        with suppress(OSError):
            return socket.create_server((host, 0), family=family, backlog=max(backlog, 128))
    raise RuntimeError(f"cannot listen on {os.environ.get('GLOO_SOCKET_IFNAME') or 'any address'}. {_ADVICE}.")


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
