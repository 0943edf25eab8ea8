"""Copy an export with only the tables and columns that analysis needs."""

import sqlite3
from contextlib import closing
from pathlib import Path

import sqlite_utils

from nsyspipe.errors import NsyspipeError
from nsyspipe.trace.readers.nsys import rows
from nsyspipe.trace.readers.nsys.export import Export, open_export
from nsyspipe.trace.readers.nsys.stacks import SCRUBBED
from nsyspipe.trace.readers.reader import RankLabels
from nsyspipe.trace.samples import encode

_ON_GPU = "start end deviceId streamId correlationId globalPid"
# Nothing else leaves an export, but for StringIds that these name, and PROCESSES, which is written anew.
ALLOWED = {
    rows.KERNELS: f"{_ON_GPU} demangledName shortName mangledName gridX gridY gridZ graphNodeId",
    rows.COPIES: f"{_ON_GPU} copyKind bytes graphNodeId",
    rows.MEMSETS: f"{_ON_GPU} bytes graphNodeId",
    rows.GRAPHS: _ON_GPU,
    rows.RUNTIME: "start end globalTid correlationId nameId returnValue",
    rows.NVTX: "start end eventType globalTid text textId",
    "TARGET_INFO_GPU": "id cuDevice name memoryBandwidth",
    "TARGET_INFO_CUDA_DEVICE": "gpuId cudaId pid",
    "TARGET_INFO_SESSION_START_TIME": "utcEpochNs",
    "ANALYSIS_DETAILS": "duration",
    "META_DATA_EXPORT": "name value",
}
_STRING_COLUMNS = {*rows.KERNEL_NAMES, "nameId", "textId"}
_PIDS = {"globalPid": "globalPid >> 24", "globalTid": "globalTid >> 24", "pid": "pid"}
_VERSIONS = "name like 'EXPORT_PRODUCT_VERSION' or name like 'EXPORT_SCHEMA_VERSION%'"


def scrub_export(path: Path, labels: RankLabels, target: Path) -> None:
    with open_export(path) as export:
        try:
            with closing(sqlite3.connect(target.absolute().as_uri(), uri=True)) as connection, connection:
                _copy_export(labels, export, sqlite_utils.Database(connection, execute_plugins=False))
        except sqlite3.Error as error:
            raise NsyspipeError(f"cannot write the copy of {path}: {error}. Check the disk.") from error


def _copy_export(labels: RankLabels, export: Export, database: sqlite_utils.Database) -> None:
    database.execute("pragma journal_mode = off")
    database.execute("attach ? as raw", [export.uri])
    pids = ", ".join(map(str, [rows.NO_PROCESS, *labels.numbers]))
    only = {
        rows.RUNTIME: rows.calls_that_matter(rows.api_names(export)),
        rows.NVTX: rows.ranges_only(export),
        "META_DATA_EXPORT": _VERSIONS,
    }
    strings = []
    for table, allowed in ALLOWED.items():
        columns = [column for column in allowed.split() if export.has(table, column)]
        if not columns or not export.has(table, *rows.REQUIRED.get(table, ())):
            continue
        ours = [
            f"ifnull({sql}, 0) & {rows.LOW_BITS - 1} in ({pids})" for c, sql in _PIDS.items() if c in columns
        ]
        where = " and ".join([f"({only.get(table, 1)})", *ours])
        database.execute(
            f"create table main.{table} as select {', '.join(columns)} from raw.{table} where {where}"
        )
        strings += [f"select {column} from main.{table}" for column in columns if column in _STRING_COLUMNS]
    database.table("StringIds").create({"id": int, "value": str}, pk="id")
    if strings:
        named = " union ".join(strings)
        database.execute(
            f"insert into main.StringIds select id, value from raw.StringIds where id in ({named})"
        )
    processes = database.table("PROCESSES").create({"pid": int, "name": str})
    processes.insert_all({"pid": pid, "name": labels.title(pid)} for pid in labels.numbers)
    if labels.samples:
        database.table(SCRUBBED).insert({"value": encode(labels.samples)})
    # This tells the reader that they were traced, so a rank without kernels is still missed.
    database.execute(
        "create table main.TARGET_INFO_CUDA_CONTEXT_INFO as select pid as processId from main.PROCESSES"
    )
