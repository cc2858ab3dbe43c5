"""A real PostgreSQL server on a free loopback port."""

import glob
import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.support.servers import free_port, require

PASSWORD = "hunter2-of-the-tests"


class Postgres:
    def __init__(self):
        # Debian keeps the server's programs off the PATH.
        found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
        self._programs = Path(require(found, "PostgreSQL", "apt-get install postgresql")).resolve().parent
        self._folder, self.port = Path(tempfile.mkdtemp(prefix="postgres-")), free_port()
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        (self._folder / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(self._folder, self._user)
        self._run("initdb", "--no-sync", "-EUTF8", "--locale=C", "-Ukitaru", "-Apassword", "--pwfile=password")
        self.start()

    def url(self, schema=None):
        """A store that no other test uses."""
        schema = schema or f"s{secrets.token_hex(6)}"
        return f"postgresql://kitaru:{PASSWORD}@127.0.0.1:{self.port}/postgres?schema={schema}"

    def sessions_url(self, driver="asyncpg"):
        """For ADK's `DatabaseSessionService`: a database that no other test uses."""
        server, name = self.url().partition("?")[0], f"d{secrets.token_hex(6)}"
        with psycopg.connect(server, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server.rpartition('/')[0]}/{name}".replace(":", f"+{driver}:", 1)

    def start(self, fsync="off"):
        options = f"-p {self.port} -h 127.0.0.1 -k '' -c fsync={fsync} -c max_connections=300"
        self._run("pg_ctl", "start", "--wait", "--log=log", "-o", options)

    def stop(self, mode="immediate"):
        """By default as a crash would."""
        self._run("pg_ctl", "stop", "--wait", "-m", mode)

    def dump(self, schema):
        """A store as plain SQL statements."""
        server = self.url().partition("?")[0]
        command = [self._programs / "pg_dump", "--inserts", "--no-owner", f"--schema={schema}", server]
        lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
        return "\n".join(line for line in lines if not line.startswith(("\\", "--", "SET ")))

    def remove(self):
        if (self._folder / "data" / "postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self._folder)

    def _run(self, program, *arguments):
        command = [self._programs / program, "-D", "data", *arguments]
        subprocess.run(command, cwd=self._folder, user=self._user, check=True, stdout=subprocess.DEVNULL)


def query(url, statement):
    """Run SQL in a store's schema, beside the product."""
    import psycopg

    server, _, schema = url.partition("?schema=")
    with psycopg.connect(server, options=f"-c search_path={schema}", autocommit=True) as connection:
        cursor = connection.execute(statement, binary=True)
        return cursor.fetchall() if cursor.description else None


def stored_bytes(store):
    """All that a store holds: its files, or on PostgreSQL its rows."""
    if isinstance(store, Path):
        found = [path.read_bytes() for path in store.parent.glob(f"{store.name}*") if path.is_file()]
    else:
        tables = query(store, "SELECT tablename::text FROM pg_tables WHERE schemaname = current_schema")
        cells = [cell for (table,) in tables for row in query(store, f"SELECT * FROM {table}") for cell in row]
        found = [cell if isinstance(cell, bytes) else str(cell).encode() for cell in cells]
    assert found
    return b"".join(found)
