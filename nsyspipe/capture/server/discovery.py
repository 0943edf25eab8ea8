"""Recognising a server from its processes and its own routes."""

import ipaddress
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import Any
from urllib.parse import urlsplit

from nsyspipe.capture.processes import Process, read_process
from nsyspipe.capture.server.client import Client, base_url
from nsyspipe.capture.server.live import Server
from nsyspipe.capture.server.model_files import read_model_config
from nsyspipe.capture.server.settings import flatten, keep, read_settings, read_switches
from nsyspipe.errors import NsyspipeError
from nsyspipe.servers import GENERIC, candidates, known_servers
from nsyspipe.servers.generic import ServerType, Settings, has_any
from nsyspipe.servers.routes import Reply, count, objects

OTHER_LOADS = "record its own traffic with --no-load, or bring a load with --load-command."


def find_server(pids: Sequence[int], url: str | None = None) -> Server:
    """`pids` are the server's whole tree, parents first."""
    given = Client(base_url(url)) if url is not None else None
    processes = list(filter(None, map(read_process, pids)))
    if not processes:
        raise NsyspipeError("the server has ended.")
    front_end, own, models = _find_port(processes)
    follower = front_end.title.server.is_follower(read_settings(front_end, front_end.title.server)[0])
    if follower:  # its port, if it has one, says yes to health checks and knows nothing else
        own = models = None
    if given:
        models = given.ask("/v1/models")
    cards = [card for card in objects(models and models.json.get("data")) if isinstance(card.get("id"), str)]
    server = Server(front_end, _server_type(processes, cards), client=given or own, control=own or given)
    server.follower = follower
    settings, gap = read_settings(front_end, server.type)
    of_this_node = {name: settings[name] for name in ("node_rank",) if name in settings}
    card = _model_card(cards, settings, server.type)
    server.served_name = card.get("id") or settings.get("model_path")
    try:
        settings |= (
            flatten(server.type.ask_settings(server.control.ask) if server.control else {}) | of_this_node
        )
    except NsyspipeError as error:
        server.notes.append(f"The server did not tell its settings, so those left unset are unknown: {error}")
    if gap:
        server.notes.append(gap)
    if not settings.get("model_path") and (path := card.get("root") or server.served_name):
        settings["model_path"] = path
    _describe(server, settings, processes, all_read=not gap)
    _read_model(server, settings, card)
    routed = bool((server.decode_node or server.prefill_node) and given and not _is_own(given, own))
    server.load_refusal = _load_refusal(server, models, routed)
    _count_replicas(server, processes)
    return server


def _find_port(processes: list[Process]) -> tuple[Process, Client | None, Reply | None]:
    """Find the front end and its HTTP port, and ask that for its models."""
    fronts = sorted(
        (p for p in processes if not p.is_worker), key=lambda process: not process.title.server.name
    )
    for process in fronts:
        if _shares_our_network(process) and (url := _http_url(process)):
            client = Client(url)
            return process, client, client.ask("/v1/models")
    return (fronts or processes)[0], None, None


def _shares_our_network(process: Process) -> bool:
    with suppress(OSError):
        return process.shares_namespace("net")
    return True


def _http_url(process: Process) -> str | None:
    """A stray request can upset NCCL, Gloo or ZeroMQ, so ports are not tried in turn.

    It is the port in the settings, else the server's default. Only where neither tells is a process's
    sole port taken for HTTP.
    """
    urls, (settings, gap) = process.listening(), read_settings(process, process.title.server)
    port = count(settings.get("port", process.title.server.default_port))
    if port in urls:
        return urls[port]
    may_differ = not port or ("port" not in settings and gap)
    return next(iter(urls.values())) if may_differ and len(urls) == 1 else None


def _is_own(given: Client, own: Client | None) -> bool:
    """Whether --url is the server's own port under any of this machine's names.

    A plain request can crash a decode node, so the node's answer to one is no way to find out.
    """
    if own and urlsplit(given.url).port == urlsplit(own.url).port:
        with suppress(OSError), closing(given.connection(timeout_s=10)) as connection:
            connection.connect()
            here, there = connection.sock.getsockname()[0], connection.sock.getpeername()[0]
            return bool(here == there) or ipaddress.ip_address(there).is_loopback
    return False


def _server_type(processes: list[Process], cards: list[dict[str, Any]]) -> ServerType:
    titled = [process.title.server for process in processes if process.title.server.name]
    owners = [card.get("owned_by") for card in cards if card.get("owned_by")]
    return [*titled, *(each for each in known_servers().values() if each.owned_by in owners), GENERIC][0]


def _model_card(cards: list[dict[str, Any]], settings: Settings, server: ServerType) -> dict[str, Any]:
    for card in cards:
        if card["id"] in (settings.get("served_model_name"), settings.get("model_path")):
            return card
    # The known servers list their model before its adapters. Others, such as `transformers serve`, list
    # every model on the disk, and would load the one that a request names.
    return cards[0] if cards and (server.name or len(cards) == 1) else {}


def _speculates(server: Server, settings: Settings, all_read: bool) -> bool | None:
    switches = {"speculative", *(name for each in candidates(server.type) for name in each.speculation_flags)}
    if any(name.partition(".")[0] in switches and value for name, value in settings.items()):
        return True
    all_flags_seen = all_read and server.front_end.title.role == "front end"
    return False if all_flags_seen or "speculative" in settings else None


def _describe(server: Server, settings: Settings, processes: list[Process], all_read: bool) -> None:
    server.flags = keep(settings) | read_switches(processes, server.type)
    version = settings.get("version")
    server.version = version if isinstance(version, str) else None
    titles = [process.title for process in processes if process.title.role in ("rank", "engine")]
    server.tp = count(settings.get("tp_size"))
    if not server.tp and (titles or (all_read and server.type.name)):
        server.tp = max((title.rank or 0 for title in titles), default=0) + 1
    server.speculative = _speculates(server, settings, all_read)
    server.decode_node = any(has_any(settings, each.decode_node) for each in candidates(server.type))
    server.prefill_node = any(has_any(settings, each.prefill_node) for each in candidates(server.type))
    server.profile_folder = server.type.profile_folder(settings, server.front_end.variable)
    server.profiles_front_end = server.type.profiles_front_end(settings)


def _count_replicas(server: Server, processes: list[Process]) -> None:
    """Counters first: with a balancer outside, a front end has fewer replicas than its flags say."""
    counters = server.counters()
    titled = {process.title.replica for process in processes} - {None}
    server.replicas = len(counters) or len(titled) or server.type.serving(server.flags).dp
    server.cache_tokens = min((each.cache_tokens for each in counters if each.cache_tokens), default=None)


def _read_model(server: Server, settings: Settings, card: Mapping[str, Any]) -> None:
    if name := settings.get("model_path"):
        try:
            server.model_config = read_model_config(server.front_end, str(name), settings)
        except NsyspipeError as error:
            server.notes.append(f"The manifest has no model config, so there is no floor: {error}")
    server.context_length = (
        count(card.get("max_model_len"))
        or count(settings.get("context_length"))
        or count((server.model_config or {}).get("max_position_embeddings"))
    )


def _load_refusal(server: Server, models: Reply | None, routed: bool) -> str | None:
    if (server.decode_node or server.prefill_node) and not routed:
        return (
            f"this is the {'decode' if server.decode_node else 'prefill'} node of a prefill/decode pair, "
            "which takes requests only through its router. "
            f"Give the router's address with --url, {OTHER_LOADS}"
        )
    if server.follower and not server.client:
        return (
            "this is a further node of a server that spans machines, and only the first takes requests. "
            f"Give the first node's address with --url, {OTHER_LOADS}"
        )
    if not server.client or not models:
        why = (
            "no HTTP port was found: the server may be starting, be another user's, or have none"
            if _shares_our_network(server.front_end)
            else "the server is in another network namespace"
        )
        return f"{why}. Give its address with --url, {OTHER_LOADS}"
    if models.status in (401, 403):
        return f"{server.client.url} asks for a key ({models.status}). {server.client.key_cure()}"
    if models.status == 0:
        return f"{models.summary} Give the server's address with --url, with https:// if it uses TLS."
    if not server.served_name:
        return (
            f"{server.client.url}/v1/models does not name one model ({models.summary}). "
            f"Give an OpenAI-compatible address with --url, {OTHER_LOADS}"
        )
    return None
