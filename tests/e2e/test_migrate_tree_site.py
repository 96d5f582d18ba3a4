"""A site stays available while it is migrated with the manual's hooks, even if the migration fails."""

import shutil
import threading

import databases
import pytest
from conftest import skip_unavailable_suite
from harness import wait_until
from photo_site import NEW_FILER, OLD_FILER, USERS, PhotoSite
from tree_migration import RECORDS_PREFIX, build_wait_command, kill_running_process

WAIT_FOR_KILL = f"touch here; {build_wait_command('killed')}"


@pytest.fixture(scope="module")
def postgres():
    if not (shutil.which("initdb") and shutil.which("psql")):
        skip_unavailable_suite("the postgres suite")
    with databases.start_postgres() as database:
        yield database


@pytest.fixture
def site(postgres, s3_migration):
    return PhotoSite(postgres, s3_migration)


def test_site_migrates_under_load(postgres, migration):
    site = PhotoSite(postgres, migration)
    with site.run_workload():
        assert migration(*site.build_hook_args())["owners"]["switched"] == len(USERS)


@pytest.mark.parametrize("step", ["lock", "switch", "unlock"])
@pytest.mark.parametrize(
    "hook",
    [
        f"{WAIT_FOR_KILL}; sleep 0.3; false",
        f"{WAIT_FOR_KILL}; sleep 0.5; $hook",
        f"$hook; {WAIT_FOR_KILL}; sleep 0.3",
    ],
    ids=["never done", "done late", "done"],
)
def test_migration_killed_at_each_hook_resumes(site, s3_migration, step, hook):
    with site.run_workload():
        process = s3_migration.start(*site.build_hook_args(**{step: hook}))
        wait_until((s3_migration.directory / "here").exists)
        kill_running_process(process)
        s3_migration.tunnel.write_file("killed", "")
        s3_migration(*site.build_hook_args())


@pytest.mark.parametrize(
    "key",
    ["ann/old/3", "ann/last", f"{RECORDS_PREFIX}switching/ann", f"{RECORDS_PREFIX}switched/ann"],
)
def test_migration_killed_at_each_write_resumes(site, s3_migration, key):
    reached = threading.Event()
    killed = threading.Event()

    def intercept(request):
        if request.command == "PUT" and request.key == key:
            reached.set()
            killed.wait()

    s3_migration.add_proxy(intercept)
    site.photos["ann/last"] = b""
    hooks = site.build_hook_args(lock="touch from/ann/last; $hook")
    with site.run_workload():
        process = s3_migration.start(*hooks)
        assert reached.wait(60)
        kill_running_process(process)
        killed.set()
        s3_migration(*hooks)


@pytest.mark.parametrize(
    ("step", "hook", "expected_ann_row"),
    [
        ("lock", "$hook; false", ("active", OLD_FILER)),
        ("lock", "$hook; sleep 60", ("active", OLD_FILER)),
        ("switch", "false", ("migrating:active", OLD_FILER)),
        ("switch", "$hook; sleep 60", ("migrating:active", NEW_FILER)),
        ("unlock", "false", ("migrating:active", NEW_FILER)),
    ],
)
def test_failed_or_timed_out_hook_affects_one_owner_for_one_run(
    site, s3_migration, step, hook, expected_ann_row
):
    with site.run_workload():
        expected_message = ['"ann"', f"the {step} hook"]
        s3_migration.assert_fails(
            *site.build_hook_args(**{step: hook}),
            "--hook-timeout",
            # The timeout also applies to the hooks that must succeed, which wait for writers.
            "6s" if "sleep" in hook else "60s",
            expected_message=expected_message,
        )
        assert site.get_users() == {user: (status, NEW_FILER) for user, status in USERS.items()} | {
            "ann": expected_ann_row
        }
        assert s3_migration.get_owner_states()["ann"] == ("failed" if step == "lock" else "locked")
        s3_migration(*site.build_hook_args())


def test_hook_that_fails_once_is_retried(site, s3_migration):
    with site.run_workload():
        s3_migration(
            *site.build_hook_args(switch="! mkdir s && $hook", unlock="! mkdir u && $hook")
        )


def test_directory_without_user_is_not_switched(site, s3_migration):
    s3_migration.source.put("stray/f", b"f")
    s3_migration.assert_fails(
        *site.build_hook_args(),
        "--owner",
        "stray",
        expected_message=["the lock hook failed", "no rows"],
    )
    assert s3_migration.get_owner_states()["stray"] == "failed"
