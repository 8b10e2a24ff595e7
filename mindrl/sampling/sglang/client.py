"""One SGLang server's HTTP interface."""

import http.client
import json
import time
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

from mindrl.errors import WorkerError
from mindrl.reporting.spool import without_server_keys

T = TypeVar("T")
# The name of a launched server's log.
LOG = "sglang"


class Transient(Exception):
    """A request's failure that may not happen again: a timeout, a lost connection, a busy server or a bad answer."""


class Client:
    """JSON requests to the server at `url`. `is_ours` says that this rank launched it, and so has its log."""

    def __init__(self, url: str, key: str | None, timeout: float, retries: int, is_ours: bool = False) -> None:
        self.is_ours = is_ours
        self.url, self.timeout, self.retries = url, timeout, retries
        self.address = urlsplit(url)
        self.headers = {"Content-Type": "application/json"}
        if key:
            self.headers["Authorization"] = f"Bearer {key}"

    def failure(self, message: str) -> WorkerError:
        """The error to raise for this server. It hides our servers' API keys, and points to the log if there is one."""
        error = WorkerError(without_server_keys(message))
        error.server = LOG if self.is_ours else None
        return error

    def connection(self) -> http.client.HTTPConnection:
        """A new connection to the server. It is not urllib's, which would follow a proxy and any redirect."""
        kind = http.client.HTTPSConnection if self.address.scheme == "https" else http.client.HTTPConnection
        return kind(self.address.hostname or "", self.address.port, timeout=self.timeout)

    def once(self, route: str, body: dict[str, Any] | None) -> Any:
        """POST `body` to a route, or GET it if that is None. Returns the reply's JSON, or else its text.

        It raises `Transient` where another try may help, and a `WorkerError` for a refusal.
        """
        connection = self.connection()
        method = "GET" if body is None else "POST"
        content = None if body is None else json.dumps(body)
        try:
            connection.request(method, self.address.path.rstrip("/") + route, content, self.headers)
            reply = connection.getresponse()
            text = reply.read().decode(errors="replace")
        except TimeoutError:
            raise Transient(f"no answer in {self.timeout:g} s (rollout.timeout)") from None
        except (OSError, http.client.HTTPException) as error:
            raise Transient(f"{type(error).__name__}: {error}") from None
        finally:
            connection.close()
        if reply.status >= 500 or reply.status == 429:
            raise Transient(f"HTTP {reply.status}: {text[:200]}")
        if reply.status != 200:
            raise self.failure(f"SGLang at {self.url} refused {route} with HTTP {reply.status}: {text[:400]}")
        try:
            return json.loads(text)
        except ValueError:
            return text

    def retrying(self, route: str, attempt: Callable[[], T], retries: int | None = None) -> T:
        """Return `attempt()`, retrying with exponential backoff while it raises `Transient`."""
        tries = 1 + (self.retries if retries is None else retries)
        for number in range(tries):
            time.sleep(min(2**number - 1, 30) / 4)
            try:
                return attempt()
            except Transient as error:
                cause = error
        raise self.failure(f"SGLang at {self.url} failed on {route} in {tries} attempt(s): {cause}")

    def get(self, route: str) -> Any:
        """GET a route, with retries, and return the reply."""
        return self.retrying(route, lambda: self.once(route, None))

    def post(self, route: str, /, **body: Any) -> Any:
        """POST the keyword arguments as JSON, and return the reply. It is tried once, since it changes the server."""
        return self.retrying(route, lambda: self.once(route, body), retries=0)
