"""A simulated photo site. PostgreSQL records who may write, and which filer holds their photos."""

import contextlib
import itertools
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
from databases import PASSWORD
from harness import ROOT, wait_until

OLD_FILER = 1
NEW_FILER = 99
USERS = {"ann": "active", "bob": "active", "o'hara; --": "active", "sue": "suspended"}


class PhotoSite:
    """In `run_workload`, active users add, replace and delete photos while a reader verifies them."""

    def __init__(self, database, migration):
        self.database = database
        self.filers = {OLD_FILER: migration.source, NEW_FILER: migration.destination}
        database("DROP TABLE IF EXISTS users")
        database("CREATE TABLE users (name TEXT PRIMARY KEY, status TEXT, filer_id INT)")
        for user in USERS.items():
            database.connection.execute(f"INSERT INTO users VALUES (%s, %s, {OLD_FILER})", user)
        # These photos are never modified, so the reader can verify their contents.
        self.immutable_photos = {
            f"{user}/old/{n}": random.randbytes(2000) for user in USERS for n in range(5)
        }
        self.photos = dict(migration.source.fill(self.immutable_photos))
        self.reads = set()
        self.writes = set()
        self.stopped = threading.Event()
        manual = (ROOT / "docs/migrating-trees.md").read_text()
        migration.tunnel.write_file(
            "hooks.sh", re.search(r"```sh\n(#!/bin/sh.*?)```", manual, re.S)[1]
        )
        self.login = {
            "host": "127.0.0.1",
            "port": database.port,
            "user": "app",
            "password": PASSWORD,
            "sslmode": "disable",
        }
        settings = {f"PG{name.upper()}": str(value) for name, value in self.login.items()}
        migration.tunnel = migration.tunnel.with_env(PGDATABASE="d", **settings)

    def build_hook_args(self, **wrappers):
        """Returns the manual's hooks. For `ann`, a wrapper replaces a hook, and can run it as `$hook`."""
        return [
            f'--{name}=hook="sh hooks.sh {name}"; if [ "$TUNNEL_OWNER" = ann ]; '
            f"then {wrappers.get(name, '$hook')}; else $hook; fi"
            for name in ["lock", "switch", "unlock"]
        ]

    def get_users(self):
        return {name: (status, filer) for name, status, filer in self.database("TABLE users")}

    def write_photos(self, user):
        with psycopg.connect(dbname="d", autocommit=True, **self.login) as connection:
            for number in itertools.takewhile(
                lambda _: not self.stopped.wait(0.04), itertools.count()
            ):
                with connection.transaction():
                    query = "SELECT status, filer_id FROM users WHERE name = %s FOR SHARE"
                    status, filer = connection.execute(query, [user]).fetchone()
                    if status != "active":
                        continue
                    # The lock hook has to wait for this transaction.
                    time.sleep(0.02)
                    key = f"{user}/new/{random.randrange(6) if number % 2 else number}"
                    if key in self.photos and random.random() < 0.4:
                        self.filers[filer].delete(key)
                        del self.photos[key]
                    else:
                        self.photos[key] = random.randbytes(2000)
                        self.filers[filer].put(key, self.photos[key])
                    self.writes.add((user, filer))

    def read_photos(self):
        with psycopg.connect(dbname="d", autocommit=True, **self.login) as connection:
            while not self.stopped.wait(0.01):
                key = random.choice(list(self.immutable_photos))
                query = "SELECT filer_id FROM users WHERE name = %s"
                (filer,) = connection.execute(query, [key.split("/")[0]]).fetchone()
                assert self.filers[filer].get(key) == self.immutable_photos[key]
                self.reads.add(filer)

    def wait_until_used(self, filer):
        expected_writes = {(user, filer) for user, status in USERS.items() if status == "active"}
        wait_until(
            lambda: (
                any(task.done() for task in self.tasks)
                or expected_writes <= self.writes
                and filer in self.reads
            )
        )

    @contextlib.contextmanager
    def run_workload(self):
        """On exit, asserts that every user is on the new filer with their status and all writes."""
        with ThreadPoolExecutor(len(USERS) + 1) as pool:
            self.tasks = [
                pool.submit(self.read_photos),
                *(pool.submit(self.write_photos, user) for user in USERS),
            ]
            try:
                self.wait_until_used(OLD_FILER)
                yield
                assert self.get_users() == {
                    user: (status, NEW_FILER) for user, status in USERS.items()
                }
                self.wait_until_used(NEW_FILER)
            finally:
                self.stopped.set()
        for task in self.tasks:
            task.result()
        assert self.filers[NEW_FILER].read_all() == self.photos
