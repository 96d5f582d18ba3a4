"""`download --overwrite` replaces an earlier export directory, and no other."""

import fcntl
import json
import threading

import pytest
from harness import wait_until
from proxies import S3Proxy, build_s3_error


@pytest.fixture
def export(tunnel):
    """A directory with a CSV export of table `t`, which has two partitions."""
    tunnel("sql", "CREATE TABLE t (n INT, s STRING) PARTITIONED BY (p INT)")
    tunnel("upload", "-", "t", stdin='n,s,p\n1,a,1\n2,"b,c",2\n')
    tunnel("download", "t", "out/")
    return tunnel.directory / "out"


def read_files(directory):
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def test_overwrite_replaces_every_file_of_the_earlier_export(tunnel, export):
    tunnel.write_file("out/.keep", "")
    tunnel.assert_fails("download", "t", "out/", expected_message="--overwrite")
    tunnel("download", "t", "out/", "--overwrite", "--where", "p = 2", "--format", "jsonl")
    assert set(read_files(export)) == {".keep", "_manifest.json", "p=2/part-000000.jsonl"}
    assert not (export / "p=1").exists()

    tunnel("download", "t", "out/", "--overwrite")
    tunnel("download", "t", "new/", "--overwrite")
    assert read_files(export) == read_files(tunnel.directory / "new") | {".keep": b""}


def test_overwrite_replaces_shards_but_is_never_a_shard(tunnel, export):
    for shard in ["0/2", "1/2"]:
        tunnel("download", "t", "shards/", "--version", 1, "--shard", shard)
    arguments = ["download", "t", "shards/", "--overwrite"]
    tunnel.assert_fails(
        *arguments, "--version", 1, "--shard", "0/2", expected_message="--shard", exit_code=2
    )
    tunnel(*arguments)
    assert read_files(tunnel.directory / "shards") == read_files(export)


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("notes.txt", "mine", "no download's manifest lists"),
        ("p=1/part-000007.csv", "n\n7\n", "no download's manifest lists"),
        ("p=1/part-000000.csv", "edited", "has changed"),
        ("p=3/_manifest.json", "{}", "no download's manifest lists"),
        ("_manifest.json", '{"files": []}', "is not the manifest of a download"),
    ],
)
def test_directory_with_any_other_file_is_unchanged(
    tunnel, export, name, content, expected_message
):
    tunnel.write_file(f"out/{name}", content)
    expected_files = read_files(export)
    tunnel.assert_fails(
        "download", "t", "out/", "--overwrite", expected_message=[name, expected_message]
    )
    assert read_files(export) == expected_files


@pytest.mark.parametrize(
    ("name", "has_manifest"), [("p=1/part-000007.csv", True), ("p=1/part-000000.csv.bak", False)]
)
def test_marker_does_not_make_other_files_part_of_the_export(tunnel, export, name, has_manifest):
    tunnel.write_file("out/_manifest.json.tunnel-partial", "")
    tunnel.write_file(f"out/{name}", "mine")
    if not has_manifest:
        (export / "_manifest.json").unlink()
    expected_files = read_files(export)
    tunnel.assert_fails("download", "t", "out/", "--overwrite", expected_message=name)
    assert read_files(export) == expected_files


def test_store_is_not_an_export(tunnel, export):
    tunnel.assert_fails(
        "download", "t", tunnel.get_location("t"), "--overwrite", expected_message="replaces only"
    )
    assert tunnel.download_column("t") == [1, 2]


def test_failed_overwrite_keeps_the_earlier_export(tunnel, export):
    expected_files = read_files(export)
    tunnel.assert_fails(
        "download", "t", "out/", "--overwrite", "--quote", "none", expected_message="b,c"
    )
    assert read_files(export) == expected_files

    with (export / "_manifest.json.tunnel-partial").open("w") as marker:
        fcntl.flock(marker, fcntl.LOCK_EX)
        tunnel.assert_fails(
            "download", "t", "out/", "--overwrite", expected_message="another download is writing"
        )
    assert read_files(export) == expected_files | {"_manifest.json.tunnel-partial": b""}


def test_overwrite_completes_an_interrupted_replacement(tunnel, export):
    expected_files = read_files(export)
    (export / "_manifest.json").rename(export / "_manifest.json.tunnel-partial")
    tunnel.write_file("out/p=3/part-000002.parquet", "published")
    tunnel.write_file("out/p=4/part-000003.parquet.tunnel-partial", "unpublished")
    tunnel("download", "t", "out/", "--overwrite")
    assert read_files(export) == expected_files


class S3Export:
    """An export in MinIO, and overwrites of it that pause before a request."""

    def __init__(self, tunnel, minio, bucket):
        self.minio = minio
        self.bucket = bucket
        self.client = tunnel.with_env(AWS_ENDPOINT_URL=minio.meta.endpoint_url)
        self.arguments = ["download", "t", f"s3://{bucket}/out/", "--overwrite"]
        self.client(*self.arguments)

    def read_files(self):
        keys = [
            entry["Key"] for entry in self.minio.list_objects_v2(Bucket=self.bucket)["Contents"]
        ]
        bodies = {key: self.minio.get_object(Bucket=self.bucket, Key=key)["Body"] for key in keys}
        return {key.removeprefix("out/"): body.read() for key, body in bodies.items()}

    def connect(self, intercept):
        proxy = S3Proxy(self.minio.meta.endpoint_url, intercept)
        return self.client.with_env(AWS_ENDPOINT_URL=proxy.url)

    def start_paused(self, is_paused_request, *options):
        """Returns a function that continues the overwrite, and returns its exit code."""
        is_paused = threading.Event()
        may_continue = threading.Event()

        def pause_request(request):
            if is_paused_request(request):
                is_paused.set()
                may_continue.wait()

        process = self.connect(pause_request).start(*self.arguments, *options)
        wait_until(is_paused.is_set)

        def finish_overwrite():
            may_continue.set()
            _, stderr = process.communicate(timeout=120)
            assert process.returncode == 0 or b"another download is writing" in stderr, stderr
            return process.returncode

        return finish_overwrite


@pytest.fixture
def s3_export(tunnel, export, minio, bucket):
    return S3Export(tunnel, minio, bucket)


def match_publication(name):
    """Matches a single PUT of the file `name`, or the completion of its multipart upload."""

    def is_match(request):
        path, _, query = request.path.partition("?")
        method = "POST" if "uploadId" in query else "PUT"
        return path.endswith(name) and request.command == method

    return is_match


def match_deletion(name):
    def is_match(request):
        return request.command == "POST" and f"{name}</Key>".encode() in request.body

    return is_match


def add_multipart_file(tunnel):
    """Makes the file of the first partition larger than one part."""
    tunnel("upload", "-", "t", stdin="n,s,p\n" + f"3,{'x' * 1000},1\n" * 9000)


@pytest.mark.parametrize("paused_name", ["part-000000.csv", "part-000001.csv", "_manifest.json"])
@pytest.mark.parametrize("options", [["--columns", "s,n"], ["--where", "p = 2"]])
def test_late_write_on_s3_leaves_the_later_overwrite_whole(s3_export, paused_name, options):
    finish_first = s3_export.start_paused(match_publication(paused_name))
    s3_export.client(*s3_export.arguments, *options)
    expected_files = s3_export.read_files()
    assert finish_first() != 0
    assert s3_export.read_files() == expected_files


def test_late_multipart_upload_on_s3_replaces_no_file(tunnel, s3_export):
    add_multipart_file(tunnel)
    finish_first = s3_export.start_paused(match_publication("part-000000.csv"), "--columns", "n,s")
    s3_export.client(*s3_export.arguments, "--columns", "s,n")
    expected_files = s3_export.read_files()
    assert finish_first() != 0
    assert s3_export.read_files() == expected_files


@pytest.mark.parametrize("paused_name", ["_manifest.json", "part-000000.csv"])
def test_late_deletion_on_s3_is_followed_by_a_whole_export(s3_export, paused_name):
    expected_files = s3_export.read_files()
    finish_first = s3_export.start_paused(match_deletion(paused_name))
    s3_export.client(*s3_export.arguments, "--format", "csv", "--columns", "s")
    assert finish_first() == 0
    assert s3_export.read_files() == expected_files


def test_late_manifest_on_s3_does_not_describe_a_running_overwrite(s3_export):
    expected_files = s3_export.read_files()
    finish_first = s3_export.start_paused(match_publication("_manifest.json"), "--columns", "s")
    finish_second = s3_export.start_paused(match_publication("part-000001.csv"))
    assert finish_first() != 0
    assert "_manifest.json" not in s3_export.read_files()
    assert finish_second() == 0
    assert s3_export.read_files() == expected_files


def test_late_deletion_of_the_marker_on_s3_is_undone(s3_export):
    marker_name = "_manifest.json.tunnel-partial"
    finish_first = s3_export.start_paused(match_deletion(marker_name))
    finish_second = s3_export.start_paused(match_publication("part-000000.csv"))
    assert finish_first() == 0
    assert finish_second() != 0
    assert set(s3_export.read_files()) == {marker_name, "p=1/part-000000.csv"}


@pytest.mark.parametrize("fault", ["drop response", build_s3_error(501, "NotImplemented")])
def test_overwrite_on_s3_survives_a_fault_of_each_conditional_write(tunnel, s3_export, fault):
    add_multipart_file(tunnel)
    s3_export.client(*s3_export.arguments)
    expected_files = s3_export.read_files()
    faulted_paths = set()

    def inject_fault(request):
        if "if-none-match" in request.headers and request.path not in faulted_paths:
            faulted_paths.add(request.path)
            return fault

    s3_export.connect(inject_fault)(*s3_export.arguments)
    assert len(faulted_paths) == len(expected_files)
    assert s3_export.read_files() == expected_files


def test_failed_overwrite_on_s3_is_marked_and_can_be_repeated(tunnel, export, minio, bucket):
    def list_keys():
        return {entry["Key"] for entry in minio.list_objects_v2(Bucket=bucket)["Contents"]}

    def reject_second_file(request):
        if request.command in ("PUT", "POST") and "part-000001.jsonl" in request.path:
            return build_s3_error(403, "AccessDenied")

    url = f"s3://{bucket}/out/"
    client = tunnel.with_env(AWS_ENDPOINT_URL=minio.meta.endpoint_url)
    client("download", "t", url)
    minio.put_object(Bucket=bucket, Key="outside/part-000000.csv", Body=b"")
    arguments = ["download", "t", url, "--overwrite", "--format", "jsonl"]
    proxy = S3Proxy(minio.meta.endpoint_url, reject_second_file)
    tunnel.with_env(AWS_ENDPOINT_URL=proxy.url).assert_fails(
        *arguments, expected_message="the earlier download is deleted"
    )
    proxy.shutdown()
    client.assert_fails("upload", url, "copy", "--create", expected_message="unfinished")

    client(*arguments)
    manifest = json.load(minio.get_object(Bucket=bucket, Key="out/_manifest.json")["Body"])
    assert manifest["rows"] == 2
    assert list_keys() == {
        "out/_manifest.json",
        "out/p=1/part-000000.jsonl",
        "out/p=2/part-000001.jsonl",
        "outside/part-000000.csv",
    }
