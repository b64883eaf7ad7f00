"""The viewer's routes, and who may call them. No route takes a file's path."""

import asyncio
import contextlib
import ipaddress
import queue
import signal
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol

import pydantic
import uvicorn
from pydantic import BaseModel, ConfigDict, Field
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from ppo_jax.errors import TrainingError, UsageError

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 8765

Handler = Callable[[Request], Awaitable[Response]]

_FILES = {
    "/": ("index.html", "text/html"),
    "/app.js": ("app.js", "text/javascript"),
    "/charts.js": ("charts.js", "text/javascript"),
    "/cards.js": ("cards.js", "text/javascript"),
    "/agents.js": ("agents.js", "text/javascript"),
    "/moves.js": ("moves.js", "text/javascript"),
    "/controls.js": ("controls.js", "text/javascript"),
    "/style.css": ("style.css", "text/css"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_MAX_BODY = 4096


class AgentChoice(BaseModel):
    """An agent whose numbers are to be shown. `slot` counts its behavior's agents from 0."""

    model_config = ConfigDict(extra="forbid", strict=True)

    behavior: str
    slot: Annotated[int, Field(ge=0)]


class Move(BaseModel):
    """A person's move: a choice for each branch, in the `position` for which the page offered them."""

    model_config = ConfigDict(extra="forbid", strict=True)

    position: str
    choices: list[Annotated[int, Field(ge=0)]]


class Controls(BaseModel):
    """What the page posts. `advance` plays one step, and `restart` begins the episode again."""

    model_config = ConfigDict(extra="forbid", strict=True)

    paused: bool = False
    speed: Annotated[float, Field(ge=0.01, le=64)] = 1.0
    sample: bool | None = None  # None lets each model act as it was scored
    models: Annotated[list[Literal["latest", "best"] | int], Field(min_length=1, max_length=2)] = ["latest"]
    advance: bool = False
    restart: bool = False
    behavior: str | None = None  # whose numbers and curve are shown
    metric: Annotated[str, Field(max_length=256)] = "episode_return"  # that of the curve
    keys: Annotated[list[str], Field(max_length=16)] = []  # those that are down, while recording
    agent: AgentChoice | None = None  # None follows whichever is in play
    side: str | None = None  # the one of the state's `sides` that a person plays
    move: Move | None = None


class Inbox:
    """Takes controls from the server's thread to the main one.

    Attributes:
        posted, taken: How many so far. A state made while they are equal shows all that was asked for.
    """

    def __init__(self) -> None:
        self._queue = queue.SimpleQueue[Controls]()
        self.posted = self.taken = 0

    def post(self, controls: Controls) -> None:
        self.posted += 1
        self._queue.put(controls)

    def take_all(self) -> Iterator[Controls]:
        while not self._queue.empty():
            self.taken += 1
            yield self._queue.get()


class ViewerSession(Protocol):
    """What the page shows and controls. The server calls it from a thread of its own.

    Attributes:
        open_pages: How many pages hold a request to /api/presence open, as a hidden tab does too.
    """

    inbox: Inbox
    open_pages: int

    def state(self, scenes: bool) -> dict[str, Any]:
        """Returns the JSON of /api/state. Only with `scenes` does it hold the pictures or traces.

        Its `controls_taken` is the inbox's count when it was made.
        """

    def curve(self) -> dict[str, Any]:
        """Returns the JSON of /api/curve."""


def listen(host: str, port: int | None) -> socket.socket:
    """Opens the server's socket. Without a `port` it takes the default one, or else any that is free."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, DEFAULT_PORT if port is None else port), family=family)
    except OSError as error:
        if port is None:
            return listen(host, 0)
        raise UsageError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Give another --port or --host."
        ) from None


def is_allowed_host(host: str, bound_host: str) -> bool:
    """Returns whether a Host header names this server, which listens on `bound_host`.

    That keeps out a site whose own name was pointed at this machine. The port is ignored, since a tunnel
    may change it.
    """
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    is_local = bound_host in ("localhost", "127.0.0.1", "::1")
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback or not is_local
    return name.lower() in (
        "localhost",
        bound_host.lower(),
        *([] if is_local else [socket.gethostname().lower()]),
    )


def make_app(session: ViewerSession, bound_host: str) -> Starlette:
    def route(path: str, handler: Handler, method: str = "GET") -> Route:
        async def guarded(request: Request) -> Response:
            host = request.headers.get("host", "")
            if not is_allowed_host(host, bound_host) or request.headers.get("origin") not in (
                None,
                f"http://{host}",
            ):
                return PlainTextResponse("Open the viewer at the address that it printed.", 403)
            response = await handler(request)
            response.headers.update(_HEADERS)
            return response

        return Route(path, guarded, methods=[method])

    async def file(request: Request) -> Response:
        name, media_type = _FILES[request.scope["path"]]
        return Response((Path(__file__).parent / "page" / name).read_bytes(), media_type=media_type)

    async def state(request: Request) -> Response:
        answer = session.state(scenes="scenes" in request.query_params)
        return JSONResponse(answer | {"controls_posted": session.inbox.posted})

    async def presence(request: Request) -> Response:
        session.open_pages += 1
        try:
            while not (request.app.state.is_closing or await request.is_disconnected()):
                await asyncio.sleep(0.2)
        finally:
            session.open_pages -= 1
        return Response(status_code=204)

    async def curve(request: Request) -> Response:
        return JSONResponse(session.curve())

    async def control(request: Request) -> Response:
        if not 0 < int(request.headers.get("content-length", 0)) <= _MAX_BODY:
            return JSONResponse({"error": f"Send a JSON object of at most {_MAX_BODY} bytes."}, 413)
        try:
            session.inbox.post(Controls.model_validate_json(await request.body()))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            return JSONResponse({"error": f"{'.'.join(map(str, first['loc']))}: {first['msg']}"}, 400)
        return Response(status_code=204)

    api = [route("/api/state", state), route("/api/curve", curve), route("/api/presence", presence)]
    api.append(route("/api/control", control, "POST"))
    app = Starlette(routes=[*(route(path, file) for path in _FILES), *api])
    app.state.is_closing = False
    return app


@contextlib.contextmanager
def serving(session: ViewerSession, listener: socket.socket, bound_host: str) -> Iterator[Callable[[], bool]]:
    """Serves on a thread, and yields a function that says whether it still does."""
    app = make_app(session, bound_host)
    server = uvicorn.Server(
        uvicorn.Config(app, log_config=None, log_level="warning", lifespan="off", ws="none")
    )
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    if threading.current_thread() is threading.main_thread():
        # As Ctrl-C does, this closes the envs. Without a handler, pygame would take the signal and ignore it.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield thread.is_alive
        if not thread.is_alive():
            raise TrainingError("The viewer's web server failed, for the reason above.")
    finally:
        server.should_exit = app.state.is_closing = True
        thread.join(2)
