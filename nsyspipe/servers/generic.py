"""A server of which nothing is known. Each known server overrides what it does differently."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from nsyspipe.servers.cures import Cures
from nsyspipe.servers.routes import Counters, Get, PauseRoutes, ProfilerRoutes
from nsyspipe.servers.serving import shared_serving
from nsyspipe.servers.situation import Situation

# A speculative step is its draft passes, the verify pass, and a follow-up that updates the draft model.
Pass = Literal["decode", "prefill", "idle", "draft", "verify", "follow-up"]
# A front end still has the command line that the user typed. An engine is the ranks' parent, or itself the
# rank where it has no workers.
Role = Literal["front end", "rank", "engine", "helper"]
# By the flag's name with underscores. A dot reaches into a value that is JSON or YAML.
Settings = Mapping[str, Any]


def has_any(settings: Settings, wanted: Settings) -> bool:
    """Whether one of the wanted values, which are in lower case, is set."""
    return any(str(settings.get(name)).lower() == value for name, value in wanted.items())


@dataclass(frozen=True)
class Marker:
    """The NVTX range or PyTorch annotation that a server puts around each forward pass."""

    pattern: str
    passes: tuple[tuple[str, Pass], ...] = ()  # the first pattern found in its name tells the kind of pass
    batch: str | None = None  # a pattern whose group is the number of requests that decode
    tokens: str | None = None  # a pattern whose groups add up to the tokens of a prefill or mixed step


@dataclass(frozen=True)
class PythonCode:
    """How to read samples of a server's stack. The patterns are searched in `package/file.py:function`."""

    package: str = ""
    idle: str = ""  # runs only while there are no requests; after a space it may name what that calls
    waits: str = ""  # waits for other ranks or for the scheduler, in a loop of its own
    result_waits: str = ""  # the scheduler's regular wait for a step's tokens


class ServerType:
    name: ClassVar[str | None] = None  # as in manifests and results
    title: ClassVar[str] = "the server"
    # The first pattern that matches the start of a process's title or program tells its role. A trace may
    # hold only the first 15 characters.
    processes: ClassVar[tuple[tuple[str, Role], ...]] = ()
    process_prefix: ClassVar[str] = ""  # before `worker_TP0`, it makes a title that `processes` matches
    python: ClassVar[PythonCode] = PythonCode()
    markers: ClassVar[tuple[Marker, ...]] = ()
    cures: ClassVar[type[Cures] | None] = None
    # Where attention has projections that do not need each other: each order in which it launches them.
    projection_orders: ClassVar[tuple[str, ...]] = ()
    serving = staticmethod(shared_serving)  # what its flags say about the floor

    # Flags. Where servers share a setting, it goes under SGLang's name.
    aliases: ClassVar[Mapping[str, str]] = {}  # another name of a setting: the name that is stored
    respellings: ClassVar[Mapping[str, str]] = {}  # a pattern for a whole argument: what it is short for
    list_flags: ClassVar[tuple[str, ...]] = ()  # those that take several numbers
    # A verbose pattern. No other setting reaches a manifest, so it must match none that can hold a key.
    kept_flags: ClassVar[str] = r"""
        model_path | revision | dtype | quantization | kv_cache_dtype | context_length | device | backend
        | (tp|pp|dp|ep|dcp|pcp)_size | nnodes | node_rank | max_running_requests | stream_interval
        | attention_backend | disable_custom_all_reduce | enable_(chunked_prefill|eplb|lora) | cpu_offload_gb
    """
    # Environment variables that are kept as true or false, each with its value when unset, if that is known.
    switch_variables: ClassVar[Mapping[str, bool | None]] = {}
    settings_file_flags: ClassVar[tuple[str, ...]] = ()  # those that name a YAML file
    command_line_wins: ClassVar[bool] = True  # over that file; False if it depends on the release
    speculation_flags: ClassVar[tuple[str, ...]] = ()
    no_graphs_or_no_overlap: ClassVar[Settings] = {}  # any one of these values turns one of the two off
    decode_node: ClassVar[Settings] = {}  # the value that makes it that node of a prefill/decode pair
    prefill_node: ClassVar[Settings] = {}
    prefill_chunk_flag: ClassVar[str | None] = None  # the most tokens that one step prefills
    numa_flag: ClassVar[str | None] = None  # binds a rank's CPUs and memory to its GPU's NUMA node
    launch_variables: ClassVar[Mapping[str, str]] = {}  # what it needs in order to run under `nsys launch`

    # Routes.
    default_port: ClassVar[int | None] = None
    owned_by: ClassVar[str | None] = None  # what /v1/models says
    token_route: ClassVar[str | None] = None  # a GET that generates a token, without a key or a router
    needs_router: ClassVar[str | None] = None  # in a decode node's answer to a plain request
    locked_routes: ClassVar[str] = ""  # what to do about a 403 from an administrator's route
    pause: ClassVar[PauseRoutes | None] = None
    profiler: ClassVar[ProfilerRoutes | None] = None
    no_step_counters: ClassVar[str] = "nsyspipe knows no step counters of this server"

    def cure(self, finding_id: str, situation: Situation) -> str | None:
        """The whole advice, with the best change first. None if no setting helps."""
        return self.cures(situation).advice(finding_id) if self.cures else None

    def settings_from_file(self, document: Settings) -> Settings:
        """A chance to spell out what its YAML file says with null or an empty section."""
        return document

    def ask_settings(self, get: Get) -> Settings:
        """Its `version`, and what else it tells, which may be nested. `speculative` is true or false.

        Raises NsyspipeError if a route that should tell all settings does not.
        """
        return {}

    def read_counters(self, get: Get, flags: Settings) -> list[Counters]:
        """One for each replica. Empty if the server does not tell."""
        return []

    def is_follower(self, settings: Settings) -> bool:
        """Whether this is a further node of a server that spans machines, where requests go to the first."""
        return False

    def replicas_meet(self, flags: Settings, model_config: Settings | None) -> bool:
        """Whether its data-parallel replicas may share collectives, so that an idle one runs empty steps."""
        return True

    def mixes_prefill(self, flags: Settings) -> bool:
        """Whether a step that prefills also decodes the running requests."""
        return False

    def pause_obstacle(self, status: int, answer: Mapping[str, Any]) -> str | None:
        """What the answer to `pause.probe` says against a pause, apart from a missing key."""
        return None

    def profile_folder(self, settings: Settings, variable: Callable[[str], str | None]) -> str | None:
        """Where its traces go, if that is fixed at launch. `variable` reads its environment."""
        return None

    def profiles_front_end(self, settings: Settings) -> bool:
        """Whether /start_profile also traces the process that answers requests."""
        return False

    def profile_request(self, steps: int, folder: str) -> dict[str, Any]:
        """The body of /start_profile."""
        return {"output_dir": folder, "num_steps": steps, "activities": ["CPU", "GPU"]}
