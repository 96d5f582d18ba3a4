"""Times commits while a table goes to MinIO and back, under eight writers and four readers.

The table stays in MinIO for a while, which measures the same workload's latency with no move.
"""

import statistics
import time
from pathlib import Path

from inputs import create_workspace

# isort: split
import servers
from live_workload import LiveWorkload


def get_last_log_version(location, minio):
    """Returns the version of the last log entry, which is the fence at a table's old location."""
    if location.startswith("s3://"):
        prefix = location.removeprefix("s3://bench/").rstrip("/") + "/_delta_log/"
        pages = minio.get_paginator("list_objects_v2").paginate(Bucket="bench", Prefix=prefix)
        names = [Path(entry["Key"]) for page in pages for entry in page["Contents"]]
    else:
        names = Path(location, "_delta_log").iterdir()
    return max(int(name.stem) for name in names if name.suffix == ".json")


def main(pause_seconds):
    with create_workspace() as tunnel, servers.start_minio(tunnel.directory) as minio:
        minio.create_bucket(Bucket="bench")
        tunnel = tunnel.with_env(AWS_ENDPOINT_URL=minio.meta.endpoint_url)
        replicas = [tunnel.start_server("--add-store", "cold=s3://bench/cold") for _ in range(2)]
        replicas[0]("sql", "CREATE TABLE t (n BIGINT)")
        switches = []
        move_intervals = []
        with LiveWorkload(replicas, "t", pause_seconds=pause_seconds) as workload:
            for replica, store, idle_seconds in zip(
                replicas, ["cold", "home"], [2, 12], strict=True
            ):
                time.sleep(idle_seconds)
                old_location = replica.get_location("t")
                start_time = time.monotonic()
                moved = replica.run_json("migrate", "table", "t", "--to", store)
                move_intervals.append((start_time, time.monotonic()))
                switches.append(get_last_log_version(old_location, minio) - 1)
                print(
                    f"to {store}: {moved['files']} files in {time.monotonic() - start_time:.1f} s"
                )
            time.sleep(2)
        assert sorted(replicas[0].download_column("t")) == sorted(workload.acknowledged_rows)
    print(
        f"{len(workload.commits)} commits, {workload.read_count} downloads, {len(workload.failures)} failed calls"
    )
    # A session that was open at a switch copies its staged files. The next commit bounds the switch time.
    bounds = {
        v: min(done_time for *_, done_time, version in workload.commits if version > v)
        for v in switches
    }
    latencies = {"with no move": [], "during a move": [], "that copy staged files": []}
    for open_time, commit_time, done_time, version in workload.commits:
        copies_staged_files = any(version > v and open_time < bound for v, bound in bounds.items())
        is_moving = any(
            commit_time < end_time and start_time < done_time
            for start_time, end_time in move_intervals
        )
        latencies[list(latencies)[2 if copies_staged_files else is_moving]].append(
            done_time - commit_time
        )
    for kind, times in latencies.items():
        median = statistics.median(times or [0])
        maximum = max(times, default=0)
        print(f"{len(times)} {kind}: {median:.3f} s at the median, and {maximum:.3f} s at most")


if __name__ == "__main__":
    for pause_seconds in [0.25, 0]:
        print(f"Each writer pauses {pause_seconds} s between commits")
        main(pause_seconds)
