"""Read-only access to an nsys sqlite export."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import adbc_driver_manager as adbc
import adbc_driver_sqlite
import polars as pl

from nsyspipe.errors import NsyspipeError
from nsyspipe.trace.content import cut_short, plain_file, read_head
from nsyspipe.trace.readers.nsys import REPORT_MAGIC
from nsyspipe.trace.readers.nsys.cache import exported

BATCH_ROWS = 1 << 16
MAX_BATCHES = 1 << 14


@dataclass(frozen=True)
class Export:
    path: Path  # as the user knows it, which may be a compressed file or a report
    uri: str
    database: sqlite3.Connection
    tables: dict[str, frozenset[str]]  # the columns of each

    def has(self, table: str, *columns: str) -> bool:
        return table in self.tables and self.tables[table].issuperset(columns)

    def column(self, table: str, *choices: str, default: int = 0) -> str:
        """SQL for the first of these columns that exists and has a value."""
        present = [choice for choice in choices if self.has(table, choice)]
        return f"coalesce({', '.join(present)}, {default})" if present else str(default)

    def rows(self, table: str, *columns: str, where: str = "1") -> list[tuple[Any, ...]]:
        """The rows of a small table in which all these columns exist and have values."""
        if not self.has(table, *columns):
            return []
        # sqlite lets any column hold anything.
        typed = [f"cast({c} as {'text' if c in ('name', 'value') else 'integer'})" for c in columns]
        rows = self.database.execute(f"select {', '.join(typed)} from {table} where {where}")
        return [row for row in rows if None not in row]

    def batch_queries(self, table: str, columns: dict[str, str], where: str = "1") -> list[str]:
        """Queries that together read a large table's times and these columns, each a stretch of its rows."""
        bounds = f"select (select min(rowid) from {table}), (select max(rowid) from {table})"
        first, last = self.database.execute(bounds).fetchone()
        if first is None:
            return []
        step = max(BATCH_ROWS, (last - first) // MAX_BATCHES)
        selected = ", ".join(f"{sql} as {name}" for name, sql in columns.items())
        return [
            f"select start, end, {selected} from {table} where rowid between {row} and "
            f"{row + step - 1} and ({where})"
            for row in range(first, last + 1, step)
        ]

    def read(self, query: str) -> pl.DataFrame:
        """Threads can call this side by side: ADBC reads a query's first batch without the GIL."""
        with (
            adbc_driver_sqlite.connect(self.uri) as database,
            adbc.AdbcConnection(database) as connection,
            adbc.AdbcStatement(connection) as statement,
        ):
            # No page is read twice, and a cache would be fresh memory for each query.
            statement.set_sql_query("pragma cache_size = 16")
            statement.execute_update()
            statement.set_options(**{"adbc.sqlite.query.batch_rows": str(BATCH_ROWS + 1)})
            statement.set_sql_query(query)
            stream, _ = statement.execute_query()
            return pl.DataFrame(stream)


@contextmanager
def open_export(path: Path) -> Iterator[Export]:
    with exported(path) if read_head(path).startswith(REPORT_MAGIC) else plain_file(path) as file:
        _check_whole(file, path)
        written = file.stat().st_mtime_ns
        # Immutable: no locks and no journal, so nothing is written beside it and a read-only folder will do.
        uri = f"{file.absolute().as_uri()}?mode=ro&immutable=1"
        try:
            with closing(sqlite3.connect(uri, uri=True)) as connection:
                connection.text_factory = lambda text: text.decode(errors="replace")
                yield Export(path, uri, connection, _tables(connection))
        except (sqlite3.Error, adbc.Error, UnicodeDecodeError) as error:
            raise NsyspipeError(f"{path} is damaged ({error}). Copy or export it again.") from error
        if file.exists() and file.stat().st_mtime_ns != written:
            raise _being_written(path)


def _tables(database: sqlite3.Connection) -> dict[str, frozenset[str]]:
    names = database.execute("select name from sqlite_master where type = 'table'").fetchall()
    columns = "select name from pragma_table_info(?)"
    return {name: frozenset(each for (each,) in database.execute(columns, [name])) for (name,) in names}


def _check_whole(file: Path, path: Path) -> None:
    with file.open("rb") as content:
        header = content.read(100)
    page_bytes = int.from_bytes(header[16:18])
    pages = int.from_bytes(header[28:32])
    if file.stat().st_size < max(pages * (65536 if page_bytes == 1 else page_bytes), 512):
        raise cut_short(path)
    for journal in (Path(f"{file.resolve()}{suffix}") for suffix in ("-journal", "-wal")):
        if journal.exists() and journal.stat().st_size:
            raise _being_written(path)


def _being_written(path: Path) -> NsyspipeError:
    return NsyspipeError(
        f"{path} is still being written, or its writer was interrupted. "
        "Wait for it, or export the report again."
    )
