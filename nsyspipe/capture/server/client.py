"""HTTP to one address. `http.client` uses no proxy and follows no redirect, so a key goes nowhere else."""

import http.client
import json
import os
import re
from contextlib import closing
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from nsyspipe.errors import NsyspipeError
from nsyspipe.servers.routes import Call, Reply
from nsyspipe.support.text import shorten

API_KEY_VARIABLE = "NSYSPIPE_API_KEY"
ADMIN_KEY_VARIABLE = "NSYSPIPE_ADMIN_KEY"
MAX_REPLY_BYTES = 16 << 20
NETWORK_ERRORS = (OSError, http.client.HTTPException)


class NoAnswer(NsyspipeError):
    """The connection failed, or the time ran out."""


def base_url(typed: str) -> str:
    """Accept a server's address as people copy it: without a scheme, or with OpenAI's routes at its end."""
    typed = typed.strip()
    try:
        parts = urlsplit(typed if "://" in typed else f"http://{typed}")
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        (parts.hostname or "").encode("idna")
    except ValueError:
        usable = False
    if not usable or not re.fullmatch(r"[!-~]+", typed):
        raise NsyspipeError("--url is not an HTTP address. Give one like http://127.0.0.1:30000.")
    if "@" in parts.netloc or parts.query:
        raise NsyspipeError(f"--url must hold no password or query. Put the key in {API_KEY_VARIABLE}.")
    prefix = re.sub(r"(/v1(/models|(/chat)?/completions)?)?/*$", "", parts.path, count=1)
    return f"{parts.scheme}://{parts.netloc}{prefix}"


def _key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise NsyspipeError(f"{variable} holds characters that no key has. Set it again.")
    return key


@dataclass(frozen=True)
class Client:
    url: str
    api_key: str = field(default_factory=lambda: _key(API_KEY_VARIABLE), repr=False)
    admin_key: str = field(default_factory=lambda: _key(ADMIN_KEY_VARIABLE), repr=False)

    def connection(self, timeout_s: float) -> http.client.HTTPConnection:
        parts = urlsplit(self.url)
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        return kind(parts.netloc, timeout=timeout_s)

    def send(self, connection: http.client.HTTPConnection, call: Call) -> http.client.HTTPResponse:
        key = (call.admin and self.admin_key) or self.api_key
        headers = call.headers | ({"Authorization": f"Bearer {key}"} if key else {})
        body = None
        if call.body is not None:
            body, headers["Content-Type"] = json.dumps(call.body).encode(), "application/json"
        connection.request(call.method, urlsplit(self.url).path + call.path, body, headers)
        return connection.getresponse()

    def read(self, response: http.client.HTTPResponse) -> Reply:
        text = response.read(MAX_REPLY_BYTES).decode(errors="replace")
        if 300 <= response.status < 400:
            return Reply(response.status, text, f"{response.status}, a redirect, which is never followed")
        return Reply(response.status, text, f"{response.status} {self.quote(text)}".strip())

    def quote(self, text: str) -> str:
        """A server's words for a message. Some echo the request's headers."""
        for key in sorted(filter(None, (self.api_key, self.admin_key)), key=len, reverse=True):
            text = text.replace(key, "[key]")
        return shorten(" ".join(text.split()), 300)

    def call(self, call: Call) -> Reply:
        try:
            with (
                closing(self.connection(call.timeout_s)) as connection,
                self.send(connection, call) as answer,
            ):
                return self.read(answer)
        except NETWORK_ERRORS as error:
            raise self.no_answer(call, error) from error

    def no_answer(self, call: Call, error: Exception) -> NoAnswer:
        if isinstance(error, TimeoutError):
            return NoAnswer(f"{self.url}{call.path} did not answer in {call.timeout_s:.0f} s.")
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        return NoAnswer(f"{self.url}{call.path} failed: {self.quote(reason)}.")

    def ask(self, path: str, timeout_s: float = 10) -> Reply:
        """GET something that the server may not have. With no answer the status is 0."""
        try:
            return self.call(Call("GET", path, timeout_s=timeout_s))
        except NoAnswer as error:
            return Reply(0, "", str(error))

    def key_cure(self, admin: bool = False) -> str:
        variable, key = (ADMIN_KEY_VARIABLE, self.admin_key) if admin else (API_KEY_VARIABLE, self.api_key)
        flag = "--admin-api-key (or --api-key, if it has only that)" if admin else "--api-key"
        return f"{'Correct' if key else 'Set'} {variable}: it must hold the server's {flag}."
