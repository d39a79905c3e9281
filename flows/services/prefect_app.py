"""Prefect's server for a workspace, which tries again itself where its SQLite database was busy.

A request that reads and then writes fails with 503 if another has written in between. Prefect's Python client asks
again after a second or more, but its UI does not: the user's click would be lost.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, MutableMapping
from http import HTTPStatus
from typing import Any

from halograph.tasks.cluster.collector import uncollected

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

PAUSE_SECONDS = (0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6)  # before each further attempt


def create_app() -> App:
    with uncollected():
        from prefect.server.api import server

        return trying_again(server.create_app())


def trying_again(app: App) -> App:
    async def serve(scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        request = [await receive()]
        while request[-1].get("more_body"):
            request.append(await receive())
        for pause in PAUSE_SECONDS:
            if await _answers_unless_busy(app, scope, _replaying(request, receive), send):
                return None
            await asyncio.sleep(pause)
        return await app(scope, _replaying(request, receive), send)

    return serve


def _replaying(request: list[Message], receive: Receive) -> Receive:
    unread = deque(request)

    async def read() -> Message:
        return unread.popleft() if unread else await receive()

    return read


async def _answers_unless_busy(app: App, scope: Message, receive: Receive, send: Send) -> bool:
    is_busy = False

    async def pass_on(message: Message) -> None:
        nonlocal is_busy
        if message["type"] == "http.response.start":
            is_busy = message["status"] == HTTPStatus.SERVICE_UNAVAILABLE
        if not is_busy:
            await send(message)

    try:
        await app(dict(scope), receive, pass_on)
    except Exception:  # the framework raises the database's error again after it has answered
        if not is_busy:
            raise
    return not is_busy
