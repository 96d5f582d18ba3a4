"""Switching owners: the order of the hooks, and the state after each failure."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import threading

import pytest
from harness import wait_until
from proxies import build_s3_error
from tree_migration import (
    RECORDS_PREFIX,
    DirectoryTree,
    build_wait_command,
    is_running,
    is_sleeping,
    kill_running_process,
)

ALL_HOOKS = ["lock", "switch", "unlock"]
FILES = {"ann/a/1": b"1", "ann/a/2": b"2", "ann/b/3": b"3", "bob/4": b"4"}


def restrict_to_ann(command):
    return f'[ "$TUNNEL_OWNER" != ann ] || {{ {command}; }}'


def test_final_changes_are_copied_before_switch(migration):
    migration.source.fill(FILES | {"ann/turns": b"file", "ann/c/5": b"5", "top": b"t"})
    changes = "cd from/ann; printf X > a/1; mv a/2 a/two; rm -r b c turns; printf c > c"
    result = migration(
        *migration.build_hook_args(
            lock=restrict_to_ann(f"{changes}; mkdir turns; printf d > turns/d")
        )
    )
    assert migration.destination.read_all() == migration.source.read_all("ann") | {"bob/4": b"4"}
    assert migration.get_hook_calls("ann") == migration.get_hook_calls("bob") == ALL_HOOKS
    assert (result["owners"]["switched"], result["removed"]) == (2, 4)
    assert [entry["path"] for entry in result["exceptions"]] == ["top"]


def test_earlier_copy_is_reused_by_run_with_hooks(migration):
    migration.source.fill(FILES)
    migration()
    migration.source.delete("ann/a/1")
    assert migration(*migration.build_hook_args())["files"] == 0
    assert migration.destination.read_all() == migration.source.read_all()


def test_no_owner_is_switched_to_emptied_destination(directory_migration):
    directory_migration.source.fill(FILES)
    directory_migration.assert_fails(
        "--owner", "ann/", *directory_migration.build_hook_args(switch="false")
    )
    shutil.rmtree(directory_migration.destination.root)
    calls = directory_migration.get_hook_calls("ann")
    directory_migration.assert_fails(
        *directory_migration.build_hook_args(), expected_message="has lost its records"
    )
    assert directory_migration.get_hook_calls("ann") == calls and "unlock" not in calls


def test_owner_name_from_different_source_is_reported(directory_migration):
    directory_migration.source.fill(FILES)
    directory_migration(*directory_migration.build_hook_args())
    DirectoryTree(directory_migration.directory / "other").fill({"ann/9": b"9", "cy/8": b"8"})
    directory_migration.command[2] = str(directory_migration.directory / "other")
    directory_migration.assert_fails(
        *directory_migration.build_hook_args(), expected_message=["ann", "another directory"]
    )
    assert directory_migration.destination.read_all() == FILES | {"cy/8": b"8"}
    directory_migration.tunnel.assert_fails(
        "migrate", "tree", "other", "s3:/b/x", expected_message="s3://BUCKET", exit_code=2
    )


def test_owner_name_is_not_interpreted_by_shell(directory_migration):
    name = "$(touch ran) `touch ran`; ' \" \n-x"
    directory_migration.source.put(f"{name}/f", b"f")
    directory_migration(*directory_migration.build_hook_args())
    assert (
        directory_migration.get_hook_calls(name) == ALL_HOOKS
        and not (directory_migration.directory / "ran").exists()
    )


def test_switched_owner_is_not_recopied_without_journal(migration):
    migration.source.fill(FILES)
    migration.assert_fails(
        *migration.build_hook_args(switch=restrict_to_ann("exit 1")),
        expected_message='still locked, until a run whose hooks succeed: "ann"',
    )
    migration.assert_fails(expected_message="without hooks")
    assert "unlock" not in migration.get_hook_calls("ann")
    migration.destination.fill({"ann/a/1": b"newer", "bob/4": b"newer"})
    newer = migration.destination.read_all()
    shutil.rmtree(migration.history)
    (migration.directory / "calls").unlink()
    assert migration.get_owner_states() == {"ann": "locked", "bob": "switched"}
    migration.assert_fails(
        *migration.build_hook_args(),
        "--owner-depth",
        2,
        expected_message="--owner-depth 1",
        exit_code=2,
    )
    assert (
        migration(*migration.build_hook_args(), "--overwrite")["files"]
        == migration("--overwrite")["files"]
        == 0
    )
    assert (migration.get_hook_calls("ann"), migration.get_hook_calls("bob")) == (
        ["switch", "unlock"],
        [],
    )
    assert migration.destination.read_all() == newer


def test_owner_with_failed_file_or_symlink_is_not_switched(directory_migration):
    directory_migration.source.fill(FILES | {os.fsdecode(b"cy/\xff"): b"x"})
    (directory_migration.source.root / "ann/link").symlink_to("a/1")
    directory_migration.assert_fails(
        *directory_migration.build_hook_args(),
        expected_message=["ann/link", "--skip-links", "cy/\\xff"],
    )
    assert directory_migration.get_owner_states() == {
        "ann": "failed",
        "bob": "switched",
        "cy": "failed",
    }
    assert (
        directory_migration.get_hook_calls("ann") == directory_migration.get_hook_calls("cy") == []
    )
    directory_migration.assert_fails(
        *directory_migration.build_hook_args(), "--skip-links", expected_message="skipped ann/link"
    )
    assert directory_migration.get_owner_states()["ann"] == "switched"


def test_owner_with_removed_directory_keeps_copy_and_is_not_switched(directory_migration):
    directory_migration.source.fill(FILES)
    directory_migration.assert_fails(
        *directory_migration.build_hook_args(lock=restrict_to_ann("mv from/ann away")),
        expected_message='"ann"',
    )
    assert directory_migration.get_hook_calls("ann") == ["lock", "unlock"]
    assert [
        entry["path"]
        for entry in directory_migration(*directory_migration.build_hook_args())["exceptions"]
    ] == ["ann"]
    assert directory_migration.destination.read_all() == FILES


@pytest.mark.parametrize("is_emptied_under_lock", [False, True])
def test_owner_with_empty_source_keeps_copy_and_is_not_switched(migration, is_emptied_under_lock):
    migration.source.fill(FILES)
    migration()
    empty_source = "mv from/ann away; mkdir -p from/ann/a"
    if is_emptied_under_lock:
        hooks = migration.build_hook_args(lock=restrict_to_ann(empty_source))
    else:
        hooks = migration.build_hook_args()
        subprocess.run(["sh", "-c", empty_source], cwd=migration.directory, check=True)
    migration.assert_fails(*hooks, expected_message=["has no files", "--even-if-empty"])
    assert migration.destination.read_all() == FILES
    assert migration.get_hook_calls("ann") == ["lock", "unlock"] * is_emptied_under_lock
    assert migration.get_owner_states() == {"ann": "failed", "bob": "switched"}
    assert migration(*migration.build_hook_args(), "--even-if-empty")["removed"] == 3


def test_owner_who_never_had_files_is_switched(directory_migration):
    (directory_migration.source.root / "ann").mkdir()
    assert directory_migration(*directory_migration.build_hook_args())["owners"]["switched"] == 1


@contextlib.contextmanager
def mount_file_system(path, mount_args):
    path.mkdir(parents=True, exist_ok=True)
    if subprocess.run(["mount", *mount_args, path], capture_output=True).returncode:
        pytest.skip("this user cannot mount a file system")
    try:
        yield
    finally:
        subprocess.run(["umount", path], check=True)


@pytest.mark.parametrize("mount_point", ["", "ann", "ann/a"])
@pytest.mark.parametrize("is_bind_mount", [False, True])
def test_unmounted_file_system_is_not_treated_as_deleted(
    directory_migration, tmp_path_factory, mount_point, is_bind_mount
):
    volume = tmp_path_factory.mktemp("volume")
    mount_args = ["--bind", volume] if is_bind_mount else ["-t", "tmpfs", "none"]
    with mount_file_system(directory_migration.source.root / mount_point, mount_args):
        directory_migration.source.fill(FILES)
        directory_migration()
    # The application has written under the mount point since.
    directory_migration.source.put("ann/a/1", b"new")
    hooks = directory_migration.build_hook_args()
    directory_migration.assert_fails(*hooks, expected_message="no longer mounted")
    assert directory_migration.destination.read_all() == FILES
    assert not directory_migration.get_hook_calls("ann")
    directory_migration(*hooks, "--even-if-empty")
    assert directory_migration.destination.read_all("ann") == directory_migration.source.read_all(
        "ann"
    )


def test_owner_whose_copy_changed_at_same_size_is_not_switched(migration):
    migration.source.fill(FILES)
    migration()
    # A copy that is rewritten with the same content still belongs to the migration.
    migration.destination.fill({"ann/a/1": b"X", "bob/4": b"4"})
    migration.source.put("bob/4", b"5")
    migration.assert_fails(
        *migration.build_hook_args(), expected_message=["ann/a/1", "--overwrite"]
    )
    assert migration.get_owner_states() == {"ann": "failed", "bob": "switched"}
    assert migration.destination.get("ann/a/1") == b"X"
    assert migration(*migration.build_hook_args(), "--overwrite")["files"] == 1
    assert migration.destination.read_all() == migration.source.read_all()


def test_copies_changed_during_live_passes_are_detected_before_lock(s3_migration):
    s3_migration.source.fill({f"ann/{n}": b"1" for n in range(3)})
    written_keys = []

    def intercept(request):
        if request.command == "PUT" and request.key.startswith("ann/"):
            written_keys.append(request.key)
            if len(written_keys) == 3:
                s3_migration.destination.put(written_keys[0], b"X")
                s3_migration.destination.delete(written_keys[1])

    s3_migration.add_proxy(intercept)
    s3_migration.assert_fails(
        *s3_migration.build_hook_args(), "--workers", 1, expected_message="different content"
    )
    assert not s3_migration.get_hook_calls("ann") and written_keys[3:] == [written_keys[1]]


def test_copies_recorded_without_checksum_are_verified_and_given_content_type(s3_migration):
    files = s3_migration.source.fill({"ann/1": b"1", "bob/2": b"2", "bob/a.css": b"3"})
    s3_migration()
    for path in filter(lambda path: path.is_file(), s3_migration.history.rglob("*")):
        path.write_bytes(re.sub(rb"\],\[\d+,\d+\]\]\}", b"]]}", path.read_bytes()))
    destination = s3_migration.destination
    destination.fill(files | {"ann/1": b"X"})
    s3_migration.assert_fails(*s3_migration.build_hook_args(), "--json", expected_message="ann/1")
    assert json.loads(s3_migration.tunnel.stdout)["files"] == 1
    assert s3_migration.get_owner_states() == {"ann": "failed", "bob": "switched"}
    response = destination.client.head_object(Bucket=destination.bucket, Key="to/bob/a.css")
    assert response["ContentType"] == "text/css"


def test_write_during_lock_is_detected(s3_migration):
    s3_migration.source.fill(FILES)
    s3_migration.add_proxy(
        lambda request: (
            s3_migration.source.put("ann/later", b"") if request.key == "ann/late" else None
        )
    )
    s3_migration.assert_fails(
        *s3_migration.build_hook_args(lock=restrict_to_ann("touch from/ann/late")),
        expected_message="while it was locked",
    )
    assert s3_migration.get_hook_calls("ann") == ["lock", "unlock"]


def test_new_owner_is_reported_and_migrated_by_next_run(directory_migration):
    directory_migration.source.fill(FILES)
    hooks = directory_migration.build_hook_args(
        switch=restrict_to_ann("mkdir from/new; touch from/new/f")
    )
    directory_migration.assert_fails(*hooks, "--json", expected_message="new: this owner appeared")
    assert json.loads(directory_migration.tunnel.stdout)["owners"]["pending"] == 1
    assert directory_migration(*hooks)["owners"]["switched"] == 3


def test_hook_timeout_kills_process_group(directory_migration):
    directory_migration.source.fill(FILES)
    hooks = directory_migration.build_hook_args(
        lock=restrict_to_ann("echo busy; sleep 60 & echo $! > p; mv p pid; wait")
    )
    directory_migration.assert_fails(
        *hooks, "--hook-timeout", "1s", expected_message="the lock hook was killed"
    )
    # On a loaded machine, the timeout can expire at any point of any hook.
    stderr = directory_migration.tunnel.stderr
    pid_path = directory_migration.directory / "pid"
    if pid_path.exists():
        assert ": busy" in stderr
        wait_until(lambda: not is_running(int(pid_path.read_text())), 30)
    calls = directory_migration.get_hook_calls("ann")
    assert "switch" not in calls
    assert calls[-1:] == ["unlock"] or "the unlock hook was killed" in stderr


def test_owners_are_unlocked_when_source_is_missing(directory_migration):
    directory_migration.source.fill(FILES)
    directory_migration.assert_fails(
        *directory_migration.build_hook_args(lock="false", unlock="false"),
        expected_message="2 owners still locked",
    )
    shutil.rmtree(directory_migration.source.root)
    directory_migration.assert_fails(
        *directory_migration.build_hook_args(unlock='touch "free-$TUNNEL_OWNER"'),
        expected_message="source",
        exit_code=1,
    )
    assert {path.name for path in directory_migration.directory.glob("free-*")} == {
        "free-ann",
        "free-bob",
    }


def start_orphaned_hook(directory_migration, sleep_seconds):
    """Kills a run during a lock hook, which continues for `sleep_seconds`. Returns the hook's pid."""
    directory_migration.source.fill(FILES)
    slow_hook = (
        f"exec >/dev/null 2>&1; echo $$ > p; mv p pid; {build_wait_command('killed')}; "
        f"sleep {sleep_seconds}; echo lock >> order"
    )
    process = directory_migration.start(
        *directory_migration.build_hook_args(lock=restrict_to_ann(slow_hook))
    )
    wait_until((directory_migration.directory / "pid").exists)
    kill_running_process(process)
    directory_migration.tunnel.write_file("killed", "")
    return int((directory_migration.directory / "pid").read_text())


def test_orphaned_hook_ends_before_next_hook_starts(directory_migration):
    pid = start_orphaned_hook(directory_migration, sleep_seconds=1)
    directory_migration(
        *directory_migration.build_hook_args(unlock=restrict_to_ann("echo unlock >> order"))
    )
    order = (directory_migration.directory / "order").read_text().split()
    assert order == ["lock", "unlock", "unlock"]
    assert not is_running(pid)


def test_orphaned_hook_is_killed_at_the_timeout(directory_migration):
    pid = start_orphaned_hook(directory_migration, sleep_seconds=60)
    tunnel = directory_migration.tunnel
    hooks = directory_migration.build_hook_args()
    exit_code = tunnel.try_run(*directory_migration.command, *hooks, "--hook-timeout", "1s")
    # On a loaded machine, this run's own hooks can exceed the timeout too.
    assert exit_code == 0 or "hook was killed after" in tunnel.stderr, tunnel.stderr
    wait_until(lambda: not is_running(pid), 30)
    assert not (directory_migration.directory / "order").exists()
    if exit_code == 0:
        assert directory_migration.get_owner_states() == {"ann": "switched", "bob": "switched"}


@pytest.mark.parametrize(
    ("step", "calls", "state"),
    [("lock", ["lock", "unlock"], "pending"), ("switch", ALL_HOOKS, "switched")],
)
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_leaves_no_owner_locked(directory_migration, step, calls, state, signal_number):
    directory_migration.source.fill(FILES)
    # The process handles a signal asynchronously, so the hook outlasts its delivery.
    hook = f"{build_wait_command('signalled')}; sleep 0.7"
    process = directory_migration.start(
        *directory_migration.build_hook_args(**{step: hook}), "--owners-at-once", 1
    )
    wait_until(lambda: step in directory_migration.get_hook_calls("ann"))
    process.send_signal(signal_number)
    wait_until(lambda: is_sleeping(process.pid))
    directory_migration.tunnel.write_file("signalled", "")
    assert process.wait() == 130
    assert directory_migration.get_hook_calls("ann") == calls
    assert directory_migration.get_owner_states() == {"ann": state, "bob": "pending"}


def test_concurrent_run_with_other_journal_is_rejected(directory_migration):
    directory_migration.source.fill(FILES)
    process = directory_migration.start(
        *directory_migration.build_hook_args(lock=build_wait_command("go"))
    )
    wait_until(lambda: directory_migration.get_hook_calls("ann"))
    directory_migration.assert_fails(
        "--history-dir", "other", expected_message="running in another process", exit_code=1
    )
    directory_migration.tunnel.write_file("go", "")
    assert process.wait() == 0


def test_failing_hooks_stop_further_locking(directory_migration):
    directory_migration.source.fill({f"o{n:02}/f": b"f" for n in range(30)})
    directory_migration.assert_fails(
        *directory_migration.build_hook_args(switch="false"),
        "--owners-at-once",
        5,
        expected_message="lock no more",
    )
    assert 5 <= directory_migration("--status")["owners"]["locked"] < 10
    assert directory_migration(*directory_migration.build_hook_args())["owners"]["switched"] == 30


def test_switch_runs_only_after_intent_is_recorded(s3_migration):
    s3_migration.source.fill(FILES)
    rejected_keys = {f"{RECORDS_PREFIX}switching/ann"}
    s3_migration.add_proxy(
        lambda request: (
            build_s3_error(403, "AccessDenied") if request.key in rejected_keys else None
        )
    )
    s3_migration.assert_fails(*s3_migration.build_hook_args(), expected_message="stays locked")
    assert s3_migration.get_hook_calls("ann") == ["lock"]
    rejected_keys.clear()
    s3_migration(*s3_migration.build_hook_args())
    assert s3_migration.get_hook_calls("ann") == ALL_HOOKS


def test_one_directory_uses_all_workers_without_starving_locked_owner(s3_migration):
    s3_migration.source.fill({f"big/album/{n}": b"x" for n in range(40)} | {"ann/1": b"1"})
    blocked_keys = []
    released = threading.Event()

    def intercept(request):
        if request.command == "GET" and "big" in request.path:
            wait_until(lambda: s3_migration.get_hook_calls("ann"))
        elif request.key.startswith("big/"):
            blocked_keys.append(request.key)
            released.wait()

    s3_migration.add_proxy(intercept)
    lock = restrict_to_ann(f"{build_wait_command('go')}; touch from/ann/2")
    process = s3_migration.start(*s3_migration.build_hook_args(lock=lock), "--workers", 8)
    wait_until(lambda: len(blocked_keys) == 8)
    s3_migration.tunnel.write_file("go", "")
    wait_until(lambda: s3_migration.get_hook_calls("ann") == ALL_HOOKS)
    assert len(blocked_keys) == 8
    released.set()
    assert (
        process.wait() == 0
        and s3_migration.destination.read_all() == s3_migration.source.read_all()
    )
