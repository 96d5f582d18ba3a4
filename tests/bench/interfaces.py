"""Python, Arrow Flight, HTTP, `tunnel stream` and Spark, each beside its peer, on tables in memory.

Usage: interfaces.py [KIND... | FILE.parquet...] [python] [flight] [text] [spark]
"""

import functools
import json
import os
import statistics
import subprocess
import sys

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable, write_deltalake
from inputs import (
    RUNS,
    create_workspace,
    load_tables,
    measure_seconds,
    print_comparison,
    remove_path,
    select_from_argv,
)
from pyarrow import flight
from python_package import PACKAGE_DIRECTORY, connect

# isort: split
from harness import BINARY

# A Flight server that only writes Parquet, with no check and no commit.
SINK = """
import sys, pyarrow.flight, pyarrow.parquet
class Sink(pyarrow.flight.FlightServerBase):
    def do_put(self, context, descriptor, reader, writer):
        with pyarrow.parquet.ParquetWriter(sys.argv[1], reader.schema) as file:
            for chunk in reader:
                file.write_batch(chunk.data)
server = Sink("grpc://127.0.0.1:0")
print(server.port, flush=True)
server.serve()
"""


def reset_table(remote_cli):
    remote_cli("sql", "DROP TABLE IF EXISTS t")
    remote_cli("vacuum", "--retain", "0s", "--yes")


def benchmark_python(remote_cli, kind, table):
    client = connect(remote_cli)
    peer_directory = remote_cli.directory / "delta"
    tunnel_seconds = measure_seconds(
        lambda: client.upload(table, "t", create=True), lambda: reset_table(remote_cli)
    )
    peer_seconds = measure_seconds(
        lambda: write_deltalake(peer_directory, table), lambda: remove_path(peer_directory)
    )
    print_comparison(f"{kind}, Python upload", tunnel_seconds, {"deltalake": peer_seconds})
    rows = client.read("t").to_arrow()
    location = client.describe("t").location
    assert rows.equals(table.cast(rows.schema))
    del rows
    readers = {
        "deltalake": lambda: DeltaTable(location).to_pyarrow_dataset().to_table(),
        "its other reader": lambda: DeltaTable(location).to_pyarrow_table(engine="datafusion"),
    }
    tunnel_seconds = measure_seconds(lambda: client.read("t").to_arrow())
    print_comparison(
        f"{kind}, Python download",
        tunnel_seconds,
        {name: measure_seconds(read) for name, read in readers.items()},
    )
    print_comparison(
        f"{kind}, Polars download",
        measure_seconds(lambda: client.read("t").to_polars()),
        {"deltalake": measure_seconds(lambda: pl.DataFrame(readers["its other reader"]()))},
    )


def benchmark_flight(remote_cli, kind, table):
    def put(client):
        command = json.dumps({"table": "t", "create": True, "rows": len(table)})
        writer, _ = client.do_put(flight.FlightDescriptor.for_command(command), table.schema)
        with writer:
            writer.write_table(
                table, max_chunksize=min(65_536, (16 << 20) * len(table) // table.nbytes)
            )

    client = flight.connect(remote_cli.url.replace("http", "grpc"))
    output_path = remote_cli.directory / "sink.parquet"
    tunnel_seconds = measure_seconds(lambda: put(client), lambda: reset_table(remote_cli))
    assert remote_cli.run_json("describe", "t")["rows"] == len(table)
    with subprocess.Popen(
        [sys.executable, "-c", SINK, output_path], stdout=subprocess.PIPE
    ) as sink:
        peer_client = flight.connect(f"grpc://127.0.0.1:{int(sink.stdout.readline())}")
        peer_seconds = measure_seconds(lambda: put(peer_client), lambda: remove_path(output_path))
        sink.kill()
    print_comparison(f"{kind}, Flight DoPut", tunnel_seconds, {"pyarrow's server": peer_seconds})


def benchmark_text(remote_cli, kind, table):
    """Compares the other ways to move CSV with `upload` and `download`."""
    cli = remote_cli.start_server("--http-listen", "127.0.0.1:0")
    rows_url = f"{cli.server.stdout.readline().decode().split()[-1]}/v1/tables/t/rows?format=csv"
    source = cli.directory / "source.csv"
    output_path = cli.directory / "output.csv"
    reset_table(cli)
    connect(cli).upload(table, "t", create=True)
    cli("download", "t", source)

    def run_curl(*args):
        subprocess.run(["curl", "-fsS", "-o", output_path, *args, rows_url], check=True)

    def measure_load(load):
        seconds = measure_seconds(load, lambda: cli("sql", "TRUNCATE TABLE t"))
        assert cli.run_json("describe", "t")["rows"] == len(table)
        return seconds

    def stream_file():
        with source.open("rb") as file:
            command = [BINARY, "stream", "t", "--format", "csv", "--quiet"]
            subprocess.run(command, stdin=file, env=cli.env, check=True)

    upload = {"upload": measure_load(lambda: cli("upload", source, "t"))}
    print_comparison(f"{kind}, stream", measure_load(stream_file), upload)
    exec_seconds = measure_load(lambda: cli("upload", "--exec", "cat source.csv", "t"))
    print_comparison(f"{kind}, --exec", exec_seconds, upload)
    print_comparison(f"{kind}, HTTP PUT", measure_load(lambda: run_curl("-T", source)), upload)
    download_seconds = measure_seconds(
        lambda: cli("download", "t", output_path), lambda: remove_path(output_path)
    )
    http_seconds = measure_seconds(run_curl, lambda: remove_path(output_path))
    print_comparison(f"{kind}, HTTP GET", http_seconds, {"download": download_seconds})


def define_baseline_source():
    """Returns a Python data source that does no work, and so measures Spark's Python bridge alone.

    It reads a memory-mapped Arrow file in `tasks` parts, and discards what is written.
    """
    from pyspark.sql import datasource
    from pyspark.sql.pandas.types import from_arrow_schema

    def map_table(path):
        return pa.ipc.open_file(pa.memory_map(path)).read_all()

    class MappedReader(datasource.DataSourceReader):
        def __init__(self, options):
            self.path = options["path"]
            self.task_count = int(options["tasks"])

        def partitions(self):
            return [datasource.InputPartition(index) for index in range(self.task_count)]

        def read(self, partition):
            table = map_table(self.path)
            task_rows = -(-len(table) // self.task_count)
            yield from table.slice(partition.value * task_rows, task_rows).to_batches()

    class DiscardingWriter(
        datasource.DataSourceArrowWriter, datasource.DataSourceStreamArrowWriter
    ):
        def write(self, iterator):
            for _ in iterator:
                pass
            return datasource.WriterCommitMessage()

        def commit(self, *_):
            pass

    class BaselineSource(datasource.DataSource):
        def schema(self):
            schema = map_table(self.options["path"]).schema
            return from_arrow_schema(schema, prefer_timestamp_ntz=True)

        def reader(self, schema):
            return MappedReader(self.options)

        def writer(self, schema, overwrite):
            return DiscardingWriter()

        streamWriter = writer

    return BaselineSource


def benchmark_spark(remote_cli, kind, table):
    """Compares Tunnel with Spark's own Parquet, and with a Python data source that does no work."""
    from pyspark.sql import SparkSession
    from pyspark.sql.pandas.types import to_arrow_schema

    os.environ.update(
        SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable, PYTHONPATH=str(PACKAGE_DIRECTORY)
    )
    builder = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false")
    session = builder.config("spark.ui.showConsoleProgress", "false").getOrCreate()
    session.sparkContext.setLogLevel("OFF")
    from tunnel.spark import TunnelDataSource

    session.dataSource.register(TunnelDataSource)
    session.dataSource.register(define_baseline_source())
    source = remote_cli.directory / "source.parquet"
    parquet_path = remote_cli.directory / "spark"
    arrow_path = remote_cli.directory / "baseline.arrow"
    checkpoint_path = remote_cli.directory / "checkpoint"
    pq.write_table(table, source, row_group_size=122_880)
    frame = session.read.parquet(str(source))

    def compare(job, run, **sources):
        """Each of `sources` has a format's options, and the function that resets its output."""
        times = {name: [] for name in sources}
        # The sources alternate, since the JVM gets faster as it compiles. The first round is discarded.
        for _ in range(1 + RUNS):
            for name, (options, reset) in sources.items():
                operation = functools.partial(run, name, options)
                times[name].append(measure_seconds(operation, reset, runs=1))
        seconds = {name: statistics.median(runs[1:]) for name, runs in times.items()}
        baseline_seconds = seconds["BaselineSource"]
        print_comparison(
            f"{kind}, Spark {job}",
            seconds["tunnel"],
            {"Spark's Parquet": seconds["parquet"]},
            f"(no work in Python: {baseline_seconds:.3f}; {baseline_seconds / seconds['tunnel']:.2f}x)",
        )

    def write_frame(name, options):
        frame.write.format(name).options(**options).mode("append").save()

    def write_stream(name, options):
        remove_path(checkpoint_path)
        rows = session.readStream.schema(frame.schema).parquet(f"{source}*")
        sink = rows.writeStream.format(name).trigger(availableNow=True)
        sink.options(checkpointLocation=str(checkpoint_path), **options).start().awaitTermination()

    def drain_rows(name, options):
        rows = session.read.format(name).options(**options).load()
        rows.write.format("noop").mode("append").save()

    tunnel_options = {"path": "t", "endpoint": remote_cli.url}
    parquet_options = {"path": str(parquet_path)}
    for job, write in {"stream": write_stream, "write": write_frame}.items():
        compare(
            job,
            write,
            BaselineSource=({}, lambda: None),
            parquet=(parquet_options, lambda: remove_path(parquet_path)),
            tunnel=(tunnel_options | {"create": True}, lambda: reset_table(remote_cli)),
        )
        assert remote_cli.run_json("describe", "t")["rows"] == len(table)

    # The baseline has Tunnel's batches and number of tasks.
    stored_frame = session.read.format("tunnel").options(**tunnel_options).load()
    arrow_schema = to_arrow_schema(stored_frame.schema, timezone="UTC")
    with pa.ipc.new_file(arrow_path, arrow_schema) as file:
        file.write_table(connect(remote_cli).read("t").to_arrow().cast(arrow_schema))
    baseline_options = {"path": str(arrow_path), "tasks": stored_frame.rdd.getNumPartitions()}
    compare(
        "read",
        drain_rows,
        BaselineSource=(baseline_options, lambda: None),
        parquet=(parquet_options, lambda: None),
        tunnel=(tunnel_options, lambda: None),
    )


if __name__ == "__main__":
    interfaces = {
        "python": benchmark_python,
        "flight": benchmark_flight,
        "text": benchmark_text,
        "spark": benchmark_spark,
    }
    for kind, table in load_tables():
        with create_workspace() as tunnel:
            remote_cli = tunnel.start_server()
            for name in select_from_argv(interfaces):
                interfaces[name](remote_cli, kind, table)
