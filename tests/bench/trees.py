"""Moves file trees to MinIO beside s5cmd and rclone, and measures the lock and the memory.

Usage: trees.py small|large|lock|million... [--runs N]
"""

import argparse
import importlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "e2e"))
harness = importlib.import_module("harness")
servers = importlib.import_module("servers")

MAX_RSS_MIB = 256


class Measurement(NamedTuple):
    seconds: float
    cpu: float
    mib: int
    stdout: bytes


def measure_command(directory: Path, endpoint: str, *command: Any) -> Measurement:
    env = harness.AWS_ENV | {
        "PATH": os.environ["PATH"],
        "HOME": str(directory),
        "AWS_ENDPOINT_URL": endpoint,
    }
    start_time = time.perf_counter()
    with (directory / "out").open("wb") as out:
        process = subprocess.Popen(command, env=env, cwd=directory, stdout=out)
    peak = 0
    while not (wait_result := os.wait4(process.pid, os.WNOHANG))[0]:
        # The peak that wait4 gives would include this script's own memory.
        peak = max(peak, harness.get_peak_rss_mib(process.pid))
        time.sleep(0.01)
    seconds = time.perf_counter() - start_time
    (_, status, usage) = wait_result
    if status:
        raise SystemExit(f"{command[0]} failed")
    return Measurement(
        seconds, usage.ru_utime + usage.ru_stime, peak, (directory / "out").read_bytes()
    )


def write_files(root: Path, files: dict[str, int]) -> None:
    for name, size in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(os.urandom(size))


def build_migrate_command(destination: str, *options: str) -> list[Any]:
    return [harness.BINARY, "migrate", "tree", "from", destination, "--json", *options]


def create_bucket(s3: Any) -> str:
    name = f"b{uuid.uuid4().hex}"
    s3.create_bucket(Bucket=name)
    return name


def compare_with_peers(
    directory: Path, files: dict[str, int], runs: int
) -> dict[str, tuple[float, float]]:
    """Returns each tool's median seconds and CPU seconds. Every run has a new server, and is checked."""
    write_files(directory / "from", files)
    measurements: dict[str, list[Measurement]] = {"tunnel": [], "s5cmd": [], "rclone": []}
    for tool in list(measurements) * runs:
        with tempfile.TemporaryDirectory() as home, servers.start_minio(Path(home)) as s3:
            bucket = create_bucket(s3)
            url = s3.meta.endpoint_url
            rclone = [
                "--s3-provider=Minio",
                "--s3-env-auth",
                f"--s3-endpoint={url}",
                "--transfers=32",
            ]
            rclone += ["--s3-no-check-bucket", "--s3-no-head", "--no-check-dest", "-q"]
            command = {
                "tunnel": build_migrate_command(f"s3://{bucket}/"),
                "s5cmd": [
                    "s5cmd",
                    "--log=error",
                    f"--endpoint-url={url}",
                    "cp",
                    "from/",
                    f"s3://{bucket}/",
                ],
                "rclone": ["rclone", "copy", "from", f":s3:{bucket}", *rclone],
            }[tool]
            measurements[tool].append(measure_command(directory, url, *command))
            pages = s3.get_paginator("list_objects_v2").paginate(Bucket=bucket)
            assert {
                o["Key"]: o["Size"] for page in pages for o in page.get("Contents", [])
            } == files, tool
            for key in random.sample(list(files), 4):
                stored = s3.get_object(Bucket=bucket, Key=key)["Body"].read()
                assert stored == (directory / "from" / key).read_bytes()
    medians = {}
    for tool, results in measurements.items():
        seconds, cpu = (
            statistics.median(measurement[field] for measurement in results) for field in (0, 1)
        )
        print(
            f"{len(files):,} files, {tool}: {seconds:.2f} s, {cpu:.2f} s of CPU, {max(measurement.mib for measurement in results)} MiB"
        )
        medians[tool] = seconds, cpu
    return medians


def benchmark_small(directory: Path, runs: int) -> bool:
    sizes = random.Random(1)
    files = {
        f"user{n % 20}/album{n % 100}/{n}.jpg": sizes.randint(40_000, 60_000) for n in range(10_000)
    }
    peers = compare_with_peers(directory, files, runs)
    seconds, cpu = peers.pop("tunnel")
    return all(seconds < peer[0] and cpu <= peer[1] / 2 for peer in peers.values())


def benchmark_large(directory: Path, runs: int) -> bool:
    compare_with_peers(directory, {f"user{n % 2}/{n}.mp4": 256 << 20 for n in range(4)}, runs)
    return True


def benchmark_lock(directory: Path, _: int) -> bool:
    """One album of 30,000 files, of which ten change as it is locked, beside 40 small owners."""
    files = {f"big/album/{n}.jpg": 20_000 for n in range(30_000)}
    write_files(directory / "from", files | {f"small{n % 40}/{n}.jpg": 20_000 for n in range(400)})
    change = '[ "$TUNNEL_OWNER" != big ] || for n in 0 1 2 3 4 5 6 7 8 9; do echo new > from/big/album/$n.jpg; done'
    hooks = [f"--lock={change}", "--switch=:", '--unlock=touch "unlocked-$TUNNEL_OWNER"']
    with servers.start_minio(directory) as s3:
        bucket = create_bucket(s3)
        url = s3.meta.endpoint_url
        start_time = time.time()
        measurement = measure_command(
            directory, url, *build_migrate_command(f"s3://{bucket}/", *hooks)
        )
        status = json.loads(
            measure_command(
                directory, url, *build_migrate_command(f"s3://{bucket}/", "--status")
            ).stdout
        )
        assert s3.get_object(Bucket=bucket, Key="big/album/9.jpg")["Body"].read() == b"new\n"
    assert json.loads(measurement.stdout)["files"] == 30_410
    locks = {owner["owner"]: owner["locked_seconds"] for owner in status["details"]}
    big = locks.pop("big")
    others = max(path.stat().st_mtime for path in directory.glob("unlocked-small*")) - start_time
    print(
        f"the album took {measurement.seconds:.1f} s, and was locked for {big:.2f} s; the other owners "
        f"were done after {others:.1f} s, each locked for at most {max(locks.values()):.2f} s"
    )
    return bool(big < 1)


def benchmark_million(directory: Path, _: int) -> bool:
    """All in one album, which is the worst case, to a directory and then once more."""
    album = directory / "from/user/album"
    album.mkdir(parents=True)
    for number in range(1_000_000):
        os.mknod(f"{album}/IMG_{number:07}_0123456789abcdef0123456789abcdef.jpg")
    measurements = [
        measure_command(directory, "http://127.0.0.1:9", *build_migrate_command("to"))
        for _ in range(2)
    ]
    assert [json.loads(measurement.stdout)["files"] for measurement in measurements] == [
        1_000_000,
        0,
    ]
    assert sum(1 for _ in os.scandir(directory / "to/user/album")) == 1_000_000
    for outcome, measurement in zip(["copied", "found unchanged"], measurements, strict=True):
        print(f"1,000,000 files {outcome} in {measurement.seconds:.1f} s, {measurement.mib} MiB")
    return all(measurement.mib < MAX_RSS_MIB for measurement in measurements)


def main() -> None:
    parts = {
        part.__name__.removeprefix("benchmark_"): part
        for part in [benchmark_small, benchmark_large, benchmark_lock, benchmark_million]
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    targets_met = []
    for part in args.parts:
        with tempfile.TemporaryDirectory() as directory:
            targets_met.append(parts[part](Path(directory), args.runs))
    sys.exit(not all(targets_met))


if __name__ == "__main__":
    main()
