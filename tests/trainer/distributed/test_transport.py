"""Messages and sums over the ranks' own connections."""

import itertools
import os
import queue
import resource
import select
import signal
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from halograph.trainer import _mesh
from halograph.trainer.distributed.connections import _CARD, _GREETING, connect
from halograph.trainer.distributed.reduction import CELL, REPLACE, SEND, even_unit, reduction_rounds, sum_steps
from halograph.trainer.distributed.transport import Transport
from support.ranks import on_ranks

GROUPS = [None, (0, 0, 0, 0), (0, 0, 1, 1), (0, 1, 1, 1), (0, 1, 2, 2), (0, 1, 2, 3)]
LARGE = 16 << 20  # bytes: more than the sockets at both ends hold


def gradient_like(rank, length):
    random = np.random.default_rng(rank)
    values = random.normal(size=length) * (random.random(length) < 0.9)
    values[length // 3 : length // 2] = 0
    return torch.from_numpy(values.astype(np.float32))


def connect_again(transport):
    """With room for hardly a file more, and with a timeout of centuries."""
    events, waited = transport.events, []

    def watched(*arguments):
        sockets = connect(*arguments)
        waited.append(events.is_waiting())
        return sockets

    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 3, hard))
    with patch("halograph.trainer.distributed.transport.connect", watched):
        again = Transport(transport.device, events, timeout=timedelta(days=1000 * 365))
    return waited, again.max(again.rank)


def on_four_ranks(transport):
    rank, found = transport.rank, {}
    for groups, length in itertools.product(GROUPS, (0, 3, 5 * CELL + 7)):
        transport.bytes_reduced = 0
        found[groups, length] = transport.sum(gradient_like(rank, length), groups).numpy(), transport.bytes_reduced

    # Half of the ranks begin the sum before two exchanges that the others begin first, and all end them in reverse.
    values, ones = torch.full((LARGE // 8,), rank + 1.0, dtype=torch.float64), [1] * 4
    finish = transport.start_sum(values, (0, 0, 1, 1)) if rank % 2 else None
    wide = transport.start_exchange(torch.full((4, LARGE // 8), rank, dtype=torch.bfloat16), ones, ones)
    narrow = transport.start_exchange(torch.arange(4) + 10 * rank, ones, ones)
    finish = finish or transport.start_sum(values, (0, 0, 1, 1))
    found["crossed"] = narrow().tolist(), wide().amin(1).tolist(), finish().aminmax()

    found["gathered"] = transport.gather(torch.full((2, rank), rank == 2).T).tolist()
    transport.copy_from_first(copied := torch.tensor(rank + 5))
    side, arriving = transport.side_channel(), [torch.zeros(rank * (peer != rank)) for peer in range(4)]
    timed = side.timed_swap([torch.full((peer * (peer != rank),), rank + 0.5) for peer in range(4)], arriving)
    found["others"] = copied.item(), sorted(timed), torch.cat(arriving).tolist(), side.bytes_to.tolist()
    found["again"] = connect_again(transport)
    return found


@pytest.fixture(scope="module")
def by_rank():
    return on_ranks(4, on_four_ranks)


def planned(groups, length):
    sent = Counter()
    for pieces, _ in reduction_rounds(groups, length):
        for piece in pieces:
            sent[piece.sender, piece.receiver] += piece.stop - piece.start
    return sent


@pytest.mark.parametrize("groups", GROUPS)
def test_a_sum_leaves_the_same_bits_everywhere_and_only_groups_are_packed(by_rank, groups):
    for length in (0, 3, 5 * CELL + 7):
        totals, sent = zip(*(found[groups, length] for found in by_rank), strict=True)
        assert len({total.tobytes() for total in totals}) == 1
        np.testing.assert_allclose(totals[0], sum(gradient_like(rank, length) for rank in range(4)), atol=1e-6)
    plain = 6 * 4 * length
    assert sum(sent) == plain if groups in (None, (0, 0, 0, 0)) else 0.6 * plain < sum(sent) < 0.85 * plain


def test_a_sum_and_exchanges_may_begin_and_end_in_any_order(by_rank):
    for rank, found in enumerate(by_rank):
        assert found["crossed"] == ([rank + 10 * peer for peer in range(4)], [0, 1, 2, 3], (10, 10))


def test_the_other_collectives(by_rank):
    for rank, found in enumerate(by_rank):
        peers = [peer for peer in range(4) if peer != rank]
        assert found["gathered"] == [[peer == 2] * 2 for peer in range(4) for _ in range(peer)]
        arrived = [peer + 0.5 for peer in peers for _ in range(rank)]
        assert found["others"] == (5, peers if rank else [], arrived, [4 * peer * (peer in peers) for peer in range(4)])


@pytest.mark.parametrize("groups", [(0, 0, 1, 1), (0, 1, 1, 1), (0, 0, 1, 1, 1, 2), (0, 1, 2, 3, 4)])
def test_summing_in_two_parts_sends_what_the_plan_counts_for_one(groups):
    cut = 7 * even_unit(groups, len(groups))
    for rest in range(40):
        assert planned(groups, cut) + planned(groups, rest) == planned(groups, cut + rest)


def two_ends(timeout=30):
    first, second = socket.socketpair()
    return _mesh.Mesh([-1, first.detach()], timeout), _mesh.Mesh([second.detach(), -1], timeout)


def bytes_of(*sizes):
    return [np.ones(size, np.uint8) for size in sizes]


@pytest.mark.parametrize("far", [False, True])
def test_packing_keeps_every_bit(far):
    random, (sender, receiver) = np.random.default_rng(0), two_ends()
    rare = np.array([np.nan, np.inf, -np.inf, -0.0, 1e-45, 1e-30, 3e38], np.float32)
    shorter = 0
    for length, zeros in itertools.product((1, 63, 64, 65, 1000), (0, 0.5, 0.99, 1)):
        noise = random.integers(1 << 32, size=length, dtype=np.uint32).view(np.float32)
        usual = np.where(random.random(length) < 0.05, random.choice(rare, length), random.normal(size=length))
        for values in (noise, usual.astype(np.float32)):
            values[random.random(length) < zeros] = 0
            copy = np.full(length, 7, np.float32)
            sent, _ = sender.wait(sender.sum(values, np.array([[SEND, 1, 0, 0, length]]), True, [False, far]))
            receiver.wait(receiver.sum(copy, np.array([[REPLACE, 0, 0, 0, length]]), True, [far, False]))
            assert copy.tobytes() == values.tobytes() and sent <= values.nbytes
            shorter += sent < values.nbytes
    assert shorter >= (25 if far else 15)


def test_a_sum_goes_on_while_its_rank_does_something_else():
    (busy, waiting), values = two_ends(), [np.full(LARGE // 8, rank + 1.0) for rank in range(2)]
    steps = [sum_steps(None, 2, rank, LARGE // 8) for rank in range(2)]
    ticket = busy.sum(values[0], steps[0], False, [False] * 2)
    busy.carry_on()
    waiting.wait(waiting.sum(values[1], steps[1], False, [False] * 2))  # would time out if `busy` stood still
    busy.wait(ticket)
    assert (values[0] == 3).all() and (values[1] == 3).all()


@pytest.mark.parametrize("helped", [False, True])
@pytest.mark.parametrize(
    ("fault", "message"),
    [("gone", "rank 1 closed"), ("silent", "timed out waiting for rank 1$"), ("short", "rank 1 sent 5 bytes, not")],
)
def test_a_peer_at_fault_is_an_error_and_no_hang(fault, message, helped):
    mesh, peer = two_ends(timeout=0.05 if fault == "silent" else 30)
    ticket = mesh.swap(bytes_of(0, 0), bytes_of(0, 100_000))
    if helped:
        mesh.carry_on()
    if fault == "gone":
        del peer
    elif fault == "short":
        peer.wait(peer.swap(bytes_of(5, 0), bytes_of(0, 0)))
    with pytest.raises(RuntimeError, match=message):
        mesh.wait(ticket)


def test_a_time_out_names_only_the_ranks_that_hold_things_up():
    with ExitStack() as stack:
        ours, theirs = zip(*(socket.socketpair() for _ in range(3)), strict=True)
        mesh = _mesh.Mesh([-1, *(each.detach() for each in ours)], 0.05)
        _, prompt, _ = map(stack.enter_context, theirs)
        prompt.sendall((3).to_bytes(8, "little") + b"row")
        with pytest.raises(RuntimeError, match=r"waiting for rank 1, rank 3$"):
            mesh.wait(mesh.swap(bytes_of(0, 0, 3, LARGE), bytes_of(0, 3, 3, 0)))


@pytest.mark.parametrize("helped", [False, True])
def test_a_signal_interrupts_a_wait_and_loses_nothing(helped):
    def interrupt(*_):
        raise InterruptedError

    (mesh, peer), arriving = two_ends(), np.zeros(50_000, np.uint8)
    ticket = mesh.swap(bytes_of(0, 0), [*bytes_of(0), arriving])
    if helped:
        mesh.carry_on()
    handler = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with pytest.raises(InterruptedError):
            threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
            mesh.wait(ticket)
    finally:
        signal.signal(signal.SIGUSR1, handler)
    peer.wait(peer.swap(bytes_of(len(arriving), 0), bytes_of(0, 0)))
    mesh.wait(ticket)  # which would fail if the first wait had lasted until its time was out
    assert arriving.all()


def packed_on_the_wire(values):
    ours, tap = socket.socketpair()
    with tap:
        mesh = _mesh.Mesh([-1, ours.detach()], 30)
        mesh.wait(mesh.sum(values, np.array([[SEND, 1, 0, 0, len(values)]]), True, [False, True]))
        return tap.recv(1 << 16)


def test_a_message_may_come_byte_by_byte_and_one_that_is_cut_short_is_refused():
    values, copy = gradient_like(0, 70).numpy(), np.zeros(70, np.float32)
    wire, (ours, feed) = packed_on_the_wire(values), socket.socketpair()
    assert len(wire) < values.nbytes
    with ours, feed:
        mesh = _mesh.Mesh([os.dup(ours.fileno()), -1], 30)
        arguments = copy, np.array([[REPLACE, 0, 0, 0, 70]]), True, [True, False]
        ticket = mesh.sum(*arguments)
        mesh.carry_on()
        for byte in wire:
            feed.sendall(bytes([byte]))
            while select.select([ours], [], [], 0)[0]:  # until it has been read
                time.sleep(0.001)
        mesh.wait(ticket)
        assert copy.tobytes() == values.tobytes()

        feed.sendall((len(wire) - 9).to_bytes(8, "little") + wire[8:-1])
        with pytest.raises(RuntimeError, match="rank 0 sent a part of a sum that cannot be unpacked"):
            mesh.wait(mesh.sum(*arguments))


@pytest.mark.parametrize(
    ("interfaces", "host"), [("second,first", "127.0.0.3"), ("first", "127.0.0.2"), ("six", "::1"), ("", "127.0.0.4")]
)
def test_ranks_meet_on_the_named_interface_or_else_at_the_hosts_name(monkeypatch, interfaces, host):
    def entries(*addresses):
        return [SimpleNamespace(family=socket.AF_INET6 if ":" in x else socket.AF_INET, address=x) for x in addresses]

    def share(rank, card):
        cards[rank] = card
        both.wait(30)
        return cards

    try:
        socket.create_server((host, 0), family=entries(host)[0].family).close()
    except OSError:
        pytest.skip(f"this machine lacks {host}")
    machine = {"first": entries("::1", "127.0.0.2"), "second": entries("127.0.0.3"), "six": entries("::1")}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: machine)
    monkeypatch.setattr(socket, "gethostname", lambda: "127.0.0.4")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", interfaces)
    cards, both = [b"", b""], threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        [[_, called]], [[caller, _]] = pool.map(lambda rank: connect(rank, 2, 1, partial(share, rank), 30), range(2))
    with socket.socket(fileno=called) as first, socket.socket(fileno=caller) as second:
        assert second.getpeername() == first.getsockname() and first.getsockname()[0] == host


def test_strangers_delay_nobody_a_greeting_may_come_in_parts_and_the_port_closes(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    cards = queue.Queue()
    with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        joined = pool.submit(connect, 0, 2, 1, lambda card: cards.put(card) or [card], 9)
        token, port, _ = _CARD.unpack(cards.get(timeout=30))

        def call(greeting):
            caller = stack.enter_context(socket.create_connection(("127.0.0.1", port), 9))
            caller.sendall(greeting)
            return caller

        greeting = _GREETING.pack(token, 1, 0)
        call(b"").close()
        silent, rank = call(b""), call(greeting[:5])
        assert call(_GREETING.pack(bytes(16), 1, 0)).recv(1) == b""  # turned away, while those two are still heard
        rank.sendall(greeting[5:] + b"rows")
        [[_, descriptor]] = joined.result()
        assert stack.enter_context(socket.socket(fileno=descriptor)).recv(9) == b"rows"
        assert silent.recv(1) == b""
        with pytest.raises(ConnectionRefusedError):
            call(b"")


def test_a_rank_that_does_not_call_or_cannot_be_reached_is_named(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with pytest.raises(OSError, match="rank 1 did not call"):
        connect(0, 2, 1, lambda card: [card], 0.01)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        card = _CARD.pack(bytes(16), deaf.getsockname()[1], b"127.0.0.1")
        with pytest.raises(OSError, match=r"rank 0 cannot be reached at 127.0.0.1, port \d+.*GLOO_SOCKET_IFNAME"):
            connect(1, 2, 1, lambda mine: [card, mine], 30)


def test_ranks_connect_with_few_files_to_spare_and_count_as_waiting_meanwhile(by_rank):
    assert [found["again"] for found in by_rank] == [([True], 3)] * 4


def test_an_interface_that_does_not_exist_is_named(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    with pytest.raises(RuntimeError, match=r"absent0.*GLOO_SOCKET_IFNAME"):
        connect(0, 2, 1, list, 30)
