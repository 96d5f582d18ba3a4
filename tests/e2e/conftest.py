import os
import platform
import shutil
import subprocess
import uuid

import databases
import fault_injection
import pytest
import servers
from harness import CommandLine
from maxcompute import maxcompute, start_maxcompute  # noqa: F401
from mock_bucket import MockBucket
from tree_migration import TreeMigration


def skip_unavailable_suite(suite):
    if os.environ.get("CI") == "true":
        pytest.fail(f"{suite} could not be set up")
    pytest.skip(f"{suite} could not be set up")


def stop_and_check(request, client):
    client.kill_processes()
    if not request.node.get_closest_marker("corrupts_store"):
        client.check_stores()


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """A boto3 client of a MinIO server on loopback."""
    if not shutil.which("minio"):
        skip_unavailable_suite("the MinIO suite")
    with servers.start_minio(tmp_path_factory.mktemp("minio")) as client:
        yield client


@pytest.fixture(scope="session", params=databases.SERVERS)
def database(request):
    """PostgreSQL, then MySQL, on loopback."""
    program, start = databases.SERVERS[request.param]
    if not shutil.which(program):
        skip_unavailable_suite(f"the {request.param} suite")
    with start() as database_server:
        yield database_server


@pytest.fixture
def pgbouncer(database):
    """PgBouncer in front of `database`, which a test must restrict to PostgreSQL."""
    if not shutil.which("pgbouncer"):
        skip_unavailable_suite("the PgBouncer suite")
    with databases.start_pgbouncer(database) as pooler:
        yield pooler


@pytest.fixture
def default_mysql():
    """MySQL with the certificate that it generates for itself."""
    if not shutil.which("mysqld"):
        skip_unavailable_suite("the mysql suite")
    with databases.start_mysql(generates_certificate=True) as database_server:
        yield database_server


@pytest.fixture
def mock_bucket(tunnel):
    """A mock bucket named `b`, which becomes the S3 endpoint of `tunnel`."""
    with MockBucket() as bucket:
        tunnel.env["AWS_ENDPOINT_URL"] = tunnel.settings["AWS_ENDPOINT_URL"] = bucket.url
        yield bucket


@pytest.fixture
def tunnel(tmp_path, request):
    """The command line, with an embedded server on a disk store that is checked at teardown."""
    processes = []
    settings = {"TUNNEL_STORE": str(tmp_path / "store")}
    if "minio" in request.fixturenames:
        settings["AWS_ENDPOINT_URL"] = request.getfixturevalue("minio").meta.endpoint_url
    yield CommandLine(tmp_path, {"TUNNEL_STORE": settings["TUNNEL_STORE"]}, processes)
    stop_and_check(request, CommandLine(tmp_path, settings, processes))


@pytest.fixture(scope="session")
def fault_library(tmp_path_factory):
    if platform.libc_ver()[0] != "glibc" or not shutil.which("cc"):
        skip_unavailable_suite("the suite of disk faults, which needs glibc and cc,")
    library = tmp_path_factory.mktemp("faults") / "faults.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", library, fault_injection.LIBRARY_SOURCE], check=True
    )
    return library


@pytest.fixture
def fault_injector(tunnel, fault_library):
    return fault_injection.FaultInjector(tunnel, fault_library)


@pytest.fixture
def bucket(minio):
    name = f"b{uuid.uuid4().hex}"
    minio.create_bucket(Bucket=name)
    return name


@pytest.fixture
def s3_cli(tunnel, minio, bucket, request):
    """The command line, with an embedded server on a store in MinIO."""
    settings = {"TUNNEL_STORE": f"s3://{bucket}/store", "AWS_ENDPOINT_URL": minio.meta.endpoint_url}
    yield tunnel.with_env(**settings)
    stop_and_check(request, tunnel.with_env(**settings))


@pytest.fixture(params=["disk", "minio"])
def backend_cli(request):
    """The command line, once with a disk store and once with a MinIO store."""
    return request.getfixturevalue("tunnel" if request.param == "disk" else "s3_cli")


@pytest.fixture
def remote_cli(backend_cli):
    """The command line as a client of a separate server, on each store backend."""
    return backend_cli.start_server()


@pytest.fixture
def list_data_files(request):
    """A function that lists a table's data files, committed or not."""

    def list_files(client, table):
        location = client.get_location(table)
        if location.startswith("s3://"):
            name, prefix = location[5:].split("/", 1)
            listing = request.getfixturevalue("minio").list_objects_v2(Bucket=name, Prefix=prefix)
            names = [entry["Key"] for entry in listing.get("Contents", [])]
        else:
            names = [
                f"{directory}/{name}" for directory, _, files in os.walk(location) for name in files
            ]
        return sorted(name for name in names if "_delta_log" not in name)

    return list_files


@pytest.fixture
def directory_migration(tunnel):
    """A tree migration whose destination is a local directory."""
    return TreeMigration(tunnel)


@pytest.fixture
def s3_migration(tunnel, minio, bucket):
    return TreeMigration(tunnel, minio, bucket)


@pytest.fixture(params=["directory_migration", "s3_migration"])
def migration(request):
    return request.getfixturevalue(request.param)
