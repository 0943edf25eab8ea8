"""The part of SGLang 1.0's HTTP interface that a capture uses, with its API keys and its errors."""

import hmac
import itertools
import json
import os
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from queue import Empty
from typing import Any

from nsyspipe.refserver.messages import Command, Generate, Pause, SetFaults, StartProfile, StopProfile
from nsyspipe.refserver.ranks import Answers, Ranks
from nsyspipe.refserver.settings import Fault, Settings, Shape

MODEL_NAME = "nsyspipe-reference"
VERSION = "1.0.1+nsyspipe.reference"
ADMIN_ROUTES = {"/pause_generation", "/continue_generation", "/start_profile", "/stop_profile"}
HEALTH_TIMEOUT_S = 20
MAX_BODY_BYTES = 4 << 20
MAX_PROMPT_TOKENS = 32768

Body = dict[str, Any]


class HttpError(Exception):
    """An HTTP status and its message."""


class FrontEnd(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, settings: Settings, shape: Shape, model_path: Path) -> None:
        super().__init__(("127.0.0.1", settings.port), Routes, bind_and_activate=False)
        self.settings, self.shape, self.model_path = settings, shape, model_path
        self.replicas: list[Ranks] = []
        self.turns = itertools.count()


def _parse(content: bytes) -> Body:
    with suppress(ValueError, RecursionError):
        if isinstance(body := json.loads(content or "{}"), dict):
            return body
    raise HttpError(400, "The body must be a JSON object")


def _field(body: Body, key: str, kind: type, default: Any = None) -> Any:
    value = body.get(key)
    if value is None:
        return default
    if type(value) is not kind or (type(value) is int and value < 1):
        raise HttpError(400, f"{key} must be {'a positive int' if kind is int else f'a {kind.__name__}'}")
    return value


class Routes(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: FrontEnd

    def log_message(self, format: str, *args: Any) -> None:
        """Quiet: a load test would fill the terminal."""

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        self._route(
            {
                "/health": self._health,
                "/health_generate": self._health,
                "/v1/models": self._models,
                "/v1/loads": self._loads,
                "/server_info": self._server_info,
            }
        )

    def do_POST(self) -> None:
        self._route(
            {
                "/v1/completions": self._completions,
                "/pause_generation": self._pause,
                "/continue_generation": self._continue,
                "/start_profile": self._start_profile,
                "/stop_profile": self._stop_profile,
                "/faults": self._set_faults,
            }
        )

    def _route(self, routes: dict[str, Callable[[Body], Body | str | None]]) -> None:
        path = self.path.partition("?")[0]
        try:
            content = self._read_content()
            self._authorise(path)
            if path not in routes:
                raise HttpError(404, "Not Found")
            if (reply := routes[path](_parse(content))) is not None:
                self._reply(200, reply)
        except HttpError as error:
            status, message = error.args
            self.close_connection = True
            self._reply(status, {"error": message})

    def _read_content(self) -> bytes:
        length = self.headers.get("Content-Length", "0")
        if not (length.isdecimal() and len(length) < 10 and int(length) <= MAX_BODY_BYTES):
            raise HttpError(413, f"Content-Length must be within the limit of {MAX_BODY_BYTES >> 20} MiB")
        return self.rfile.read(int(length))

    def _authorise(self, path: str) -> None:
        settings = self.server.settings
        key = settings.admin_api_key if path in ADMIN_ROUTES else settings.api_key
        if path in ADMIN_ROUTES and not key:
            raise HttpError(403, "This route is locked: the server was started without --admin-api-key")
        given = self.headers.get("Authorization", "").encode()
        if (
            key
            and not path.startswith("/health")
            and not hmac.compare_digest(given, f"Bearer {key}".encode())
        ):
            raise HttpError(401, "Unauthorized")

    def _reply(self, status: int, content: Body | str) -> None:
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/plain" if isinstance(content, str) else "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def _replica(self) -> Ranks:
        replicas = self.server.replicas
        if (named := self.headers.get("X-Data-Parallel-Rank")) is None:
            return replicas[next(self.server.turns) % len(replicas)]
        if named not in map(str, range(len(replicas))):
            raise HttpError(400, f"X-Data-Parallel-Rank must be below {len(replicas)}")
        return replicas[int(named)]

    def _health(self, body: Body) -> str:
        ranks = self._replica()
        with ranks.request() as (request_id, answers):
            before = ranks.report
            if not before.running:
                ranks.send(Generate(request_id, [0], 1))
            deadline = time.monotonic() + HEALTH_TIMEOUT_S
            # On a busy server anyone's token will do.
            while ranks.report is before or not ranks.report.answers:
                if time.monotonic() > deadline:
                    raise HttpError(503, f"No token in {HEALTH_TIMEOUT_S} s")
                with suppress(Empty):
                    answers.get(timeout=0.01)
                    break
        return ""

    def _models(self, body: Body) -> Body:
        length = self.server.shape.max_position_embeddings
        card = {"id": MODEL_NAME, "object": "model", "owned_by": "sglang", "max_model_len": length}
        return {"object": "list", "data": [card]}

    def _loads(self, body: Body) -> Body:
        loads = [
            {
                "dp_rank": replica,
                "num_running_reqs": report.running,
                "num_waiting_reqs": report.waiting,
                "max_total_num_tokens": self.server.settings.max_total_tokens or 0,
                "decode_moments": report.decode_moments or None,
                "total_prefill_busy_us": report.prefill_us,
            }
            for replica, report in enumerate(ranks.report for ranks in self.server.replicas)
        ]
        return {"version": VERSION, "loads": loads}

    def _server_info(self, body: Body) -> Body:
        settings = self.server.settings
        return {
            "version": VERSION,
            "model_path": str(self.server.model_path),
            "served_model_name": MODEL_NAME,
            "tp_size": settings.tp,
            "dp_size": settings.dp,
            "device": settings.device,
            "max_running_requests": settings.max_running_requests,
            "disable_overlap_schedule": not settings.overlap,
            "disaggregation_mode": "decode" if settings.decode_node else "null",
            "speculative_algorithm": None,
            # SGLang 0.5 gives its keys away here, so a capture must be seen to drop them.
            "api_key": settings.api_key,
            "admin_api_key": settings.admin_api_key,
        }

    def _tokenise(self, prompt: Any) -> list[int]:
        vocabulary = self.server.shape.vocab_size
        if isinstance(prompt, str):
            prompt = [zlib.crc32(word.encode(errors="replace")) % vocabulary for word in prompt.split()]
        if not isinstance(prompt, list) or any(type(t) is not int or not 0 <= t < vocabulary for t in prompt):
            raise HttpError(400, f"prompt must be a text, or a list of token ids below {vocabulary}")
        if not 0 < len(prompt) <= MAX_PROMPT_TOKENS:
            raise HttpError(400, f"prompt must have from 1 to {MAX_PROMPT_TOKENS} tokens")
        return prompt

    def _completions(self, body: Body) -> Body | None:
        if self.server.settings.decode_node and "bootstrap_room" not in body:
            raise HttpError(400, "A disaggregated request needs a bootstrap room: send it to the router")
        prompt, count = self._tokenise(body.get("prompt")), _field(body, "max_tokens", int, 16)
        if len(prompt) + count > (limit := self.server.shape.max_position_embeddings):
            raise HttpError(400, f"The prompt and max_tokens are over the context length of {limit} tokens")
        options = _field(body, "stream_options", dict, {})
        ranks = self._replica()
        with ranks.request() as (request_id, answers):
            ranks.send(Generate(request_id, prompt, count))
            completion = Completion(request_id, len(prompt), count, answers)
            if _field(body, "stream", bool):
                self._stream(completion, options)
                return None
            text = "".join(iter(completion.next_text, None))
            return completion.event(text) | completion.usage()

    def _stream(self, completion: "Completion", options: Body) -> None:
        def send(data: str) -> None:
            event = f"data: {data}\n\n".encode()
            self.wfile.write(b"%x\r\n%b\r\n" % (len(event), event))

        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for text in iter(completion.next_text, None):
            usage = completion.usage() if options.get("continuous_usage_stats") else {}
            send(json.dumps(completion.event(text) | usage))
        if options.get("include_usage"):
            send(json.dumps(completion.event("") | completion.usage() | {"choices": []}))
        send("[DONE]")
        self.wfile.write(b"0\r\n\r\n")

    def _pause(self, body: Body) -> Body:
        """As in SGLang, the default drops every request, and the answer comes before the ranks stop."""
        for ranks in self.server.replicas:
            ranks.send(Pause(True))
            if body.get("mode", "abort") == "abort":
                ranks.abort_all()
        return {"status": "ok"}

    def _continue(self, body: Body) -> Body:
        for ranks in self.server.replicas:
            ranks.send(Pause(False))
        return {"status": "ok"}

    def _ask(self, command: Callable[[int], Command]) -> None:
        outcomes = []
        for ranks in self.server.replicas:
            with ranks.request() as (request_id, answers):
                ranks.send(command(request_id))
                outcomes.append(answers.get())
        if error := next(filter(None, outcomes), None):
            raise HttpError(500, error)

    def _start_profile(self, body: Body) -> str:
        folder = Path(_field(body, "output_dir", str, os.environ.get("SGLANG_TORCH_PROFILER_DIR", "/tmp")))
        name, steps = _field(body, "profile_id", str, str(time.time())), _field(body, "num_steps", int)
        if not name.replace("-", "").replace(".", "").isalnum() or len(name) > 100:
            raise HttpError(400, "profile_id must be up to 100 letters, digits, dots and hyphens")
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError) as error:
            raise HttpError(500, f"Cannot make output_dir: {error}") from error
        if not os.access(folder, os.W_OK):
            raise HttpError(500, "Cannot write to output_dir")
        self._ask(lambda request_id: StartProfile(request_id, folder, name, steps))
        return "Start profiling.\n"

    def _stop_profile(self, body: Body) -> str:
        self._ask(StopProfile)
        return "Stop profiling.\n"

    def _set_faults(self, body: Body) -> Body:
        try:
            faults = frozenset(map(Fault, _field(body, "faults", list, [])))
        except ValueError as error:
            raise HttpError(400, f"faults must be among {', '.join(Fault)}") from error
        self._ask(lambda request_id: SetFaults(request_id, faults))
        return {"faults": sorted(faults)}


class Completion:
    """One request's tokens, in OpenAI's form. A token's text is its id."""

    def __init__(self, request_id: int, prompt_tokens: int, max_tokens: int, answers: Answers) -> None:
        self.id, self.prompt_tokens, self.max_tokens = request_id, prompt_tokens, max_tokens
        self.answers = answers
        self.tokens = 0
        self.finish_reason: str | None = None

    def next_text(self) -> str | None:
        if self.finish_reason:
            return None
        token = self.answers.get()
        if isinstance(token, str):
            self.finish_reason = "abort"
            return ""
        self.tokens += 1
        if self.tokens == self.max_tokens:
            self.finish_reason = "length"
        return f" {token}"

    def event(self, text: str) -> Body:
        choice = {"index": 0, "text": text, "finish_reason": self.finish_reason}
        return {
            "id": f"cmpl-{self.id}",
            "object": "text_completion",
            "model": MODEL_NAME,
            "choices": [choice],
        }

    def usage(self) -> Body:
        counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.tokens}
        return {"usage": counts | {"total_tokens": self.prompt_tokens + self.tokens}}
