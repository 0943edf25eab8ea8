"""Cutting a fresh export down to the stretch that the capture itself did not disturb."""

import sqlite3
from contextlib import closing
from pathlib import Path

from nsyspipe.errors import NsyspipeError

KERNELS = "CUPTI_ACTIVITY_KIND_KERNEL"
CALLS = "CUPTI_ACTIVITY_KIND_RUNTIME"
WORK = {KERNELS, *(f"CUPTI_ACTIVITY_KIND_{kind}" for kind in ("MEMCPY", "MEMSET", "GRAPH_TRACE"))}
OTHER_EVENTS = {"NVTX_EVENTS", "CUPTI_ACTIVITY_KIND_SYNCHRONIZATION"}
ERROR_SEVERITY = 3


def _tables(database: sqlite3.Connection) -> set[str]:
    return {name for (name,) in database.execute("select name from sqlite_master where type = 'table'")}


def trim(export: Path, window_ns: tuple[int, int], clock_offset_ns: int = 0) -> None:
    """Keep the GPU's work within `window_ns`, which is by the wall clock, and the calls that launched it.

    The offset takes this machine's wall clock to that of the window, on which the export then stays.
    """
    try:
        with closing(sqlite3.connect(export, isolation_level=None)) as database:
            tables = _tables(database)
            if {KERNELS, CALLS, "TARGET_INFO_SESSION_START_TIME"} <= tables:
                database.executescript("pragma journal_mode = off; pragma synchronous = off; begin")
                database.execute(
                    "update TARGET_INFO_SESSION_START_TIME set utcEpochNs = utcEpochNs + ?",
                    (clock_offset_ns,),
                )
                (origin,) = database.execute(
                    "select utcEpochNs from TARGET_INFO_SESSION_START_TIME"
                ).fetchone()
                _cut(database, tables, *(time - origin for time in window_ns))
                database.commit()
                database.execute("vacuum")
    except sqlite3.Error as error:
        raise NsyspipeError(f"cannot cut the export to its window: {error}.") from error


def _cut(database: sqlite3.Connection, tables: set[str], begin: int, end: int) -> None:
    """The host runs ahead, so a launch goes or stays with its work. Otherwise that would look lost."""
    inside = f"start >= {begin} and end <= {end}"
    database.execute(
        "create temp table launches (pid int, id int, kept int, primary key (pid, id)) without rowid"
    )
    for name in sorted(WORK & tables):
        database.execute(
            f"insert into launches select globalPid >> 24, correlationId, max({inside}) from {name} "
            "where globalPid is not null and correlationId is not null group by 1, 2 "
            "on conflict do update set kept = max(kept, excluded.kept)"
        )
        database.execute(f"delete from {name} where not ({inside})")
    kept = "select kept from launches where pid = globalTid >> 24 and id = correlationId"
    database.execute(f"delete from {CALLS} where not coalesce(({kept}), end >= {begin} and start <= {end})")
    (first,) = database.execute(f"select coalesce(min(start), {begin}) from {CALLS}").fetchone()
    for name in sorted(OTHER_EVENTS & tables):
        database.execute(f"delete from {name} where coalesce(end, start) < {first} or start > {end}")


def profiler_errors(export: Path) -> list[str]:
    """What nsys noted when it could not record. Its warnings appear in healthy traces too."""
    with closing(sqlite3.connect(f"{export.absolute().as_uri()}?mode=ro", uri=True)) as database:
        if "DIAGNOSTIC_EVENT" not in _tables(database):
            return []
        query = (
            "select distinct text from DIAGNOSTIC_EVENT where severity = ? or text like 'Timeout%' limit 5"
        )
        return [text for (text,) in database.execute(query, (ERROR_SEVERITY,))]
