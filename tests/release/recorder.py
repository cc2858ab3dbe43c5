"""Writes the files of a new format: `python -m tests.release.recorder FOLDER`, once, on the lowest supported ADK.

Tracebacks and flows' references hold paths, so run it from a checkout at a neutral one.
"""

import contextlib
import gzip
import os
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path

from kitaru_adk import KitaruClient, KitaruExecutionError, configure
from kitaru_adk.governance.evidence import Evidence
from tests.release import shop
from tests.support.postgres import Postgres
from tests.support.processes import in_child

SCHEMA = "released"


def run(exec_id, trouble=None, **inputs):
    def child():
        with contextlib.suppress(KitaruExecutionError):
            shop.shop_refund.with_options(exec_id=exec_id, tags=["released"]).run(**inputs)

    if trouble:
        Path(trouble).touch()
    in_child(child)
    if trouble:
        Path(trouble).unlink()


def fill(store, folder, name):
    configure(store=store, secret_state_keys=["token"], lease_seconds=1)
    in_child(lambda: shop.every_type.with_options(exec_id="values").run(shop.VALUES).exec_id)
    run("completed")
    run("whole-turn", strategy="runner_call")
    run("failed", "outage")
    run("crashed", "power-cut")
    shutil.copy("idempotency-key", folder / f"{name}-idempotency-key.txt")
    run("parked", confirm=True)
    run("asking", governed=True)
    run("governed", governed=True)
    in_child(lambda: KitaruClient().executions.input("governed", wait="approve_refund", value=True, by="ops") and None)
    run("governed", governed=True)
    in_child(lambda: shop.ship.with_options(exec_id="parent").run().exec_id)
    in_child(lambda: KitaruClient().executions.send("parent", "payment", "paid") and None)
    Path("power-cut").touch()
    in_child(shop.serve_refund)
    Path("power-cut").unlink()


def export(folder):
    KitaruClient().executions.export("failed", to=folder / "export.jsonl.gz")
    Evidence().pin_key(folder / "evidence-keys.json")
    Evidence().export("governed", to=folder / "evidence.zip", content=True)


def main(folder):
    os.environ["KITARU_ADK_KEY"] = shop.KEY
    fill("store.db", folder, "sqlite")
    in_child(export, folder)
    with contextlib.closing(sqlite3.connect("store.db")) as db:
        db.execute("VACUUM INTO 'whole.db'")
    (folder / "sqlite.db.gz").write_bytes(gzip.compress(Path("whole.db").read_bytes()))
    server = Postgres()
    try:
        fill(server.url(SCHEMA), folder, "postgres")
        (folder / "postgres.sql.gz").write_bytes(gzip.compress(server.dump(SCHEMA).encode()))
    finally:
        server.remove()


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    target.mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        main(target)
