"""NCCL's variables. Only those named here ever leave this module: an environment holds keys."""

import pwd
import re
from contextlib import suppress

from nsyspipe.audit.checks import Reading, Unknown, check
from nsyspipe.audit.host import Host
from nsyspipe.support.text import shorten

_ENVIRONMENT = "environment"
_ON = "[1-9].*"
# The values that slow a decode step, and how.
_HARMFUL = {
    "NCCL_P2P_DISABLE": (_ON, "sends through host memory"),
    "NCCL_P2P_LEVEL": ("LOC|0", "sends through host memory"),
    "NCCL_SHM_DISABLE": (_ON, "sends through the network where there is no peer-to-peer"),
    "NCCL_PROTO": (r"simple|\^(.*,)?LL(,.*)?", "rules out the low-latency protocol"),
    "NCCL_DEBUG": ("TRACE", "logs every call"),
    "NCCL_CHECK_POINTERS": (_ON, "checks the buffers of every call"),
    "TORCH_NCCL_BLOCKING_WAIT": (_ON, "makes the host wait for every collective"),
}
# These override NCCL's own choice, for better or worse.
_TUNING = (
    "NCCL_ALGO", "NCCL_BUFFSIZE", "NCCL_DEBUG_SUBSYS", "NCCL_IB_DISABLE", "NCCL_LAUNCH_MODE", "NCCL_MAX_CTAS",
    "NCCL_MAX_NCHANNELS", "NCCL_MIN_NCHANNELS", "NCCL_NET_GDR_LEVEL", "NCCL_NTHREADS", "NCCL_NVLS_ENABLE",
)  # fmt: skip


def _environment(host: Host, pid: int) -> tuple[list[str], int]:
    """The process's variables, or its nearest ancestor's, and whose they are.

    Servers set their workers' titles, which overwrites what /proc shows of the environment.
    """
    seen = set()
    while pid > 0 and pid not in seen:
        seen.add(pid)
        entries = host.text(f"/proc/{pid}/environ").removesuffix("\0").split("\0")
        if all("=" in entry for entry in entries):
            return entries, pid
        pid = int(host.fields(f"/proc/{pid}/status")["PPid"])
    raise Unknown("the process's title has overwritten its environment")


def _user_file(host: Host, pid: int, variables: dict[str, str]) -> dict[str, str]:
    """By a name that tells no folder. NCCL takes the home from the user database, and not from $HOME."""
    if path := variables.get("NCCL_CONF_FILE"):
        return {"$NCCL_CONF_FILE": path}
    uid = host.fields(f"/proc/{pid}/status").get("Uid", "").split()[:1]
    users = (line.split(":") for line in _read(host, pid, "/etc/passwd").splitlines())
    homes = [user[5] for user in users if user[2:3] == uid and len(user) > 5]
    if not homes and uid and host.live:  # a directory service's user
        with suppress(KeyError):
            homes = [pwd.getpwuid(int(uid[0])).pw_dir]
    return {"~/.nccl.conf": f"{homes[0]}/.nccl.conf"} if homes else {}


def _read(host: Host, pid: int, path: str) -> str:
    """As the process sees it, which may be from inside a container."""
    start = f"/proc/{pid}/{'root' if path.startswith('/') else 'cwd'}"
    return host.optional(f"{start}/{path}" if host.exists(start) else path)


def _settings(host: Host, pid: int, entries: list[str]) -> dict[str, tuple[str, str]]:
    """Each value and where it is set. The first that NCCL meets wins (src/misc/param.cc)."""
    variables = dict(entry.split("=", 1) for entry in entries)
    found = {name: (value, _ENVIRONMENT) for name, value in variables.items()}
    for source, path in (_user_file(host, pid, variables) | {"/etc/nccl.conf": "/etc/nccl.conf"}).items():
        for name, equals, value in (line.partition("=") for line in _read(host, pid, path).splitlines()):
            if equals and name.startswith("NCCL_"):
                found.setdefault(name, (value, source))
    return {name: found[name] for name in (*_HARMFUL, *_TUNING) if name in found}


def _undoing(sources: dict[str, str]) -> str:
    commands = (
        f"unset {name}"
        if source == _ENVIRONMENT
        else f"{'sudo ' * source.startswith('/')}sed -i '/^{name}=/d' {source}"
        for name, source in sources.items()
    )
    return f"{'; '.join(commands)}  # as the server's user; then restart the server"


@check("none that slows collectives", "comm")
def nccl_variables(host: Host, pid: int) -> Reading:
    entries, owner = _environment(host, pid)
    settings = _settings(host, pid, entries)
    values = {name: value.strip() for name, (value, _) in settings.items()}
    harms = {
        name: harm for name, (bad, harm) in _HARMFUL.items() if re.fullmatch(bad, values.get(name, ""), re.I)
    }
    if values.get("NCCL_DEBUG", "").upper() == "INFO" and re.match(
        r"(?!\^).*\b(ALL|COLL|CALL)\b", values.get("NCCL_DEBUG_SUBSYS", ""), re.I
    ):
        harms["NCCL_DEBUG_SUBSYS"] = "logs every collective"
    found = " ".join(f"{name}={shorten(value, 40)}" for name, value in sorted(values.items()))
    if harms:
        note = "; ".join(f"{name} {harm}" for name, harm in harms.items())
        fix = _undoing({name: settings[name][1] for name in harms})
        return Reading("fault", found, f"{note}. It may have been set to cure a hang.", fix)
    if owner != pid:
        found = found or "none set"
        return Reading("info", found, "As inherited: the rank's title hides what the server set itself.")
    if values.keys() - {"NCCL_DEBUG"}:
        return Reading("info", found, "Not harmful in itself, but it overrides NCCL's own choice.")
    return Reading("ok", found or "none set")
