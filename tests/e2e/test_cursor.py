"""`--cursor` loads each row of a database once, whatever fails or runs concurrently."""

import itertools
import json
import signal

import pytest
from databases import PASSWORD
from proxies import TcpProxy

only_postgres = pytest.mark.parametrize("database", ["postgres"], indirect=True)
TABLE_NUMBERS = itertools.count()
NOON = "2020-01-01 12:00:00"


class SourceTable:
    """A new table of `database`, which is loaded into the Tunnel table `t`."""

    def __init__(self, database, columns="id BIGINT"):
        self.database = database
        self.name = f"cursor_source_{next(TABLE_NUMBERS)}"
        database(f"CREATE TABLE {self.name} ({columns})")

    def execute(self, statement):
        self.database(statement.format(self.name))

    def insert(self, values):
        self.database(f"INSERT INTO {self.name} VALUES {values}")

    def build_command(self, *args, cursor="id", url=None, verb="upload"):
        url = url or self.database.get_url()
        return [verb, url, "t", "--table", self.name, "--cursor", cursor, "--create", *args]

    def build_upsert(self, *args, cursor="changed"):
        return self.build_command("--key", "id", *args, cursor=cursor, verb="upsert")


def read_ids(client):
    return sorted(client.download_column("t"))


def get_version(client):
    return client.run_json("describe", "t")["version"]


def test_each_run_appends_only_new_rows(tunnel, database):
    source = SourceTable(database)
    command = source.build_command()
    result = tunnel.run_json(*command)
    assert result["created"] and result["rows"] == 0 and result["cursor"]["value"] is None
    assert tunnel.run_json(*command)["up_to_date"]

    # These ids are distinct only as integers, not as doubles.
    first_id = 2**60
    source.insert(f"(-1), ({first_id})")
    assert tunnel.run_json(*command)["rows"] == 2
    source.insert(f"({first_id + 1})")
    result = tunnel.run_json(*command)
    assert result["rows"] == 1
    assert result["cursor"]["previous"] == str(first_id)
    assert result["cursor"]["value"] == str(first_id + 1)

    version = get_version(tunnel)
    result = tunnel.run_json(*command)
    assert result["up_to_date"] and not result["committed"] and result["rows"] == 0
    assert get_version(tunnel) == version
    assert read_ids(tunnel) == [-1, first_id, first_id + 1]


def test_append_requires_unique_values_without_nulls(tunnel, database):
    source = SourceTable(database)
    command = source.build_command()
    source.insert("(1), (2)")
    tunnel(*command)
    for values, expected_message in [
        ("(3), (3)", "is not unique"),
        ("(2)", "is not unique"),
        ("(3), (NULL)", "is NULL"),
    ]:
        source.insert(values)
        tunnel.assert_fails(*command, expected_message=[expected_message, "--key"])
        source.execute("DELETE FROM {}")
        source.insert("(1), (2)")
    tunnel.assert_fails(*command, "--lookback", "5", expected_message="requires a key", exit_code=2)
    assert read_ids(tunnel) == [1, 2]


def test_append_loads_rows_that_commit_below_the_mark(tunnel, database):
    source = SourceTable(database)
    command = source.build_command()
    expected_ids = []
    for ids in [[2, 3, 9], [1, 6], [4, 12], [11, 8, 5], [7, 10, 13]]:
        source.insert(", ".join(f"({number})" for number in ids))
        result = tunnel.run_json(*command)
        assert (result["rows"], result["cursor"]["missed_rows"]) == (len(ids), 0)
        assert tunnel.run_json(*command)["up_to_date"]
        expected_ids += ids
    assert read_ids(tunnel) == sorted(expected_ids)

    source.insert("(15)")
    tunnel(*command)
    source.insert("(14), (14)")
    tunnel.assert_fails(*command, expected_message="is not unique")


@pytest.mark.parametrize(
    ("column_type", "value_format"),
    [
        ("BIGINT", "-9000000000000000{:03}"),
        ("DECIMAL(30,2)", "1234567890123456789{:03}.50"),
        ("TIMESTAMP(6)", f"'{NOON}.{{:03}}'"),
        ("VARCHAR(20)", "'it''s {:03}'"),
    ],
)
def test_append_loads_late_rows_of_every_type(tunnel, database, column_type, value_format):
    if database.kind == "postgres":
        column_type = column_type.replace("TIMESTAMP", "TIMESTAMPTZ")
    source = SourceTable(database, f"id INT, changed {column_type}")
    command = source.build_command(cursor="changed")
    for ids in [range(2, 300, 2), [*range(1, 300, 2), 300]]:
        source.insert(", ".join(f"({n}, {value_format.format(n)})" for n in ids))
        assert tunnel.run_json(*command)["rows"] == len(ids)
    assert tunnel.run_json(*command)["up_to_date"]
    assert read_ids(tunnel) == list(range(1, 301))


@only_postgres
def test_deleted_rows_neither_hide_a_late_row_nor_return(tunnel, database):
    source = SourceTable(database)
    command = source.build_command()
    source.insert("(1), (3), (4), (5)")
    tunnel(*command)
    tunnel("sql", "DELETE FROM t WHERE id = 4")
    source.execute("DELETE FROM {} WHERE id = 3")
    source.insert("(2)")
    tunnel(*command)
    assert read_ids(tunnel) == [1, 2, 3, 5]


@only_postgres
def test_late_row_below_the_window_fails_the_run(tunnel, database):
    source = SourceTable(database, "id BIGINT PRIMARY KEY")
    command = source.build_command()
    source.execute("INSERT INTO {} SELECT generate_series(11, 100020)")
    source.execute("DELETE FROM {} WHERE id = 100")
    name = tunnel.run_json(*command)["cursor"]["name"]
    # Only the last 100,000 rows are in the window. Deleting an older one is no error.
    source.execute("DELETE FROM {} WHERE id = 11")
    source.insert("(100), (100021)")
    assert tunnel.run_json(*command)["rows"] == 2

    source.insert("(1)")
    tunnel.assert_fails(*command, expected_message=["(1 in all)", "--key", "--lookback 0"])
    version = get_version(tunnel)
    assert tunnel.run_json(*command, "--lookback=0")["rows"] == 0
    assert tunnel.run_json(*command)["rows"] == 0

    tunnel("restore", "t", "--version", version)
    tunnel("loads", "forget", "t", name)
    assert tunnel.run_json(*source.build_upsert(cursor="id"))["inserted"] == 1
    assert read_ids(tunnel) == [1, *range(11, 100022)]


@only_postgres
def test_changed_column_type_repeats_no_row(tunnel, database):
    source = SourceTable(database, "id DECIMAL(9,1)")
    command = source.build_command()
    source.insert("(1.2), (3)")
    tunnel(*command)
    source.execute("ALTER TABLE {} ALTER id TYPE DECIMAL(9,2)")
    assert tunnel.run_json(*command)["rows"] == 0
    source.execute("ALTER TABLE {} ALTER id TYPE DECIMAL(9,0)")
    tunnel.assert_fails(*command, expected_message="has changed from DECIMAL(9,2)")


@only_postgres
def test_late_row_fails_the_run_after_one_with_no_window(tunnel, database):
    source = SourceTable(database)
    command = source.build_command()
    source.insert("(2), (4)")
    tunnel(*command, "--lookback=0")
    source.insert("(3), (5)")
    tunnel.assert_fails(*command, expected_message="(1 in all)")
    source.execute("DELETE FROM {} WHERE id = 3")
    tunnel(*command)
    assert read_ids(tunnel) == [2, 4, 5]


@only_postgres
def test_append_after_an_overwrite_repeats_no_row(tunnel, database):
    source = SourceTable(database)
    command = source.build_command()
    overwrite = ["upload", database.get_url(), "t", "--table", source.name, "--overwrite"]
    source.insert("(1)")
    name = tunnel.run_json(*command)["cursor"]["name"]
    # A run with no new row shows that the overwrite had none.
    tunnel(*overwrite)
    assert tunnel.run_json(*command)["rows"] == 0
    source.insert("(2)")
    assert tunnel.run_json(*command)["rows"] == 1

    tunnel(*overwrite)
    source.insert("(3)")
    tunnel.assert_fails(*command, expected_message=["overwrote", "--if-version"])
    assert tunnel.run_json(*command, "--if-version", get_version(tunnel))["rows"] == 1

    source.insert("(4)")
    tunnel(*overwrite)
    tunnel.assert_fails(*command, expected_message="truncate the table")
    tunnel("sql", "TRUNCATE TABLE t")
    tunnel("loads", "forget", "t", name)
    tunnel(*command)
    assert read_ids(tunnel) == [1, 2, 3, 4]


@only_postgres
@pytest.mark.parametrize("key", [[], ["--key=id", "--lookback=0"]], ids=["append", "upsert"])
def test_mark_is_committed_with_a_schema_change(tunnel, database, key):
    source = SourceTable(database, "id INT")
    command = source.build_command(*key, "--evolve-schema", verb="upsert" if key else "upload")
    source.insert("(1)")
    tunnel(*command)
    source.execute("ALTER TABLE {} ADD COLUMN note TEXT")
    source.insert("(2, 'b')")
    assert tunnel.run_json(*command)["schema_changes"] == ["added note STRING"]
    assert tunnel.run_json(*command)["cursor"]["previous"] == "2"
    assert sorted(tunnel.download_rows("t")) == [(1, None), (2, "b")]


def test_upsert_reads_boundary_late_and_null_rows(tunnel, database):
    time_type = "timestamptz" if database.kind == "postgres" else "TIMESTAMP(6) NULL"
    source = SourceTable(database, f"id INT, v INT, changed {time_type}")
    source.insert(f"(1, 0, '2019-01-01'), (2, 0, '{NOON}.000001'), (3, 0, NULL)")
    assert tunnel.run_json(*source.build_upsert())["inserted"] == 3

    source.insert(f"(4, 0, '{NOON}.000001'), (5, 0, '2020-01-01 11:30:00'), (6, 0, NULL)")
    result = tunnel.run_json(*source.build_upsert("--lookback", "0"))
    assert (result["inserted"], result["updated"]) == (2, 2)
    # The table's primary key makes `upload` an upsert too.
    assert tunnel.run_json(*source.build_command(cursor="changed"))["inserted"] == 1

    # A time in the future does not raise the mark above later changes.
    source.insert("(7, 0, '2038-01-01')")
    tunnel(*source.build_upsert())
    source.execute("UPDATE {} SET v = 1, changed = '2020-06-01' WHERE id = 1")
    tunnel(*source.build_upsert())
    rows = sorted(row[:2] for row in tunnel.download_rows("t"))
    assert rows == [(1, 1)] + [(n, 0) for n in range(2, 8)]
    tunnel.assert_fails(
        *source.build_upsert("--lookback", "5"), expected_message="a duration", exit_code=2
    )


@pytest.mark.parametrize(
    ("column_type", "values"),
    [
        ("DECIMAL(30,2)", ["'1234567890123456789012.01'", "'1234567890123456789012.02'"]),
        ("DATE", ["'0001-01-01'", "'2020-02-29'"]),
        ("VARCHAR(20)", ["'a'' OR ''1''=''1'", "'b\\\\'"]),
    ],
)
def test_cursor_types(tunnel, database, column_type, values):
    source = SourceTable(database, f"id INT, changed {column_type}")
    tunnel("sql", f"CREATE TABLE keyed (id INT PRIMARY KEY, changed {column_type})")
    command = source.build_command(cursor="changed")
    keyed_command = ["keyed" if argument == "t" else argument for argument in command]
    for index, value in enumerate(values):
        source.insert(f"({index}, {value})")
        assert tunnel.run_json(*command)["rows"] == 1
        assert tunnel.run_json(*keyed_command)["inserted"] == 1
    assert tunnel.run_json(*command)["up_to_date"]


def test_each_source_has_its_own_mark(tunnel, database):
    first = SourceTable(database)
    second = SourceTable(database)
    first.insert("(100)")
    second.insert("(1)")
    tunnel(*first.build_command())
    tunnel(*second.build_command())
    query = f"SELECT id + 10 AS id FROM {second.name}"
    query_command = ["upload", database.get_url(), "t", "--cursor", "id", "--query"]
    tunnel(*query_command, query)
    second.insert("(2)")
    tunnel(*second.build_command())
    tunnel(*query_command, f" {query};\n")
    assert read_ids(tunnel) == [1, 2, 11, 12, 100]

    url = database.get_url(password=None).replace("127.0.0.1", "LOCALHOST") + "?sslmode=disable"
    url = url.replace("postgres:", "postgresql:")
    client = tunnel.with_env(TUNNEL_DB_PASSWORD=PASSWORD)
    assert client.run_json(*first.build_command(cursor="ID", url=url))["up_to_date"]

    for path in tunnel.directory.rglob("*"):
        assert not path.is_file() or PASSWORD.encode() not in path.read_bytes(), path


@only_postgres
def test_moved_source_continues_only_by_name(tunnel, database, pgbouncer):
    source = SourceTable(database, "id BIGINT, other BIGINT")
    source.insert("(1, 1)")
    name = tunnel.run_json(*source.build_command())["cursor"]["name"]
    source.insert("(2, 2)")
    moved_command = source.build_command(url=pgbouncer.get_url())
    tunnel.assert_fails(*moved_command, expected_message=["--cursor-name", name], exit_code=2)
    assert tunnel.run_json(*moved_command, "--cursor-name", name)["rows"] == 1
    tunnel.assert_fails(
        *source.build_command("--cursor-name", name, cursor="other"),
        expected_message='is for the column "id"',
        exit_code=2,
    )
    assert read_ids(tunnel) == [1, 2]


@only_postgres
def test_rows_that_the_mark_hides_are_reported(tunnel, database):
    source = SourceTable(database, "id DECIMAL(9,2)")
    command = source.build_command()
    source.insert("(1), (3)")
    tunnel(*command)
    source.insert("(2), (4)")
    assert tunnel.run_json(*command, "--lookback=0")["cursor"]["missed_rows"] == 1
    assert "below the mark" in tunnel.stderr

    source.execute("TRUNCATE {}")
    source.insert("(1)")
    tunnel.assert_fails(*command, expected_message=["greatest value", "--lookback 0"])
    assert tunnel.run_json(*command, "--lookback=0")["rows"] == 0
    assert "greatest value" in tunnel.stderr


@only_postgres
def test_mark_passes_a_bad_record_only_if_it_is_discarded(tunnel, database):
    source = SourceTable(database, "id BIGINT, day DATE")
    command = source.build_command()
    source.insert("(1, '2020-01-01'), (2, 'infinity')")
    tunnel.assert_fails(*command, expected_message="infinity")
    discard = ["--discard-bad-records", "--bad-file", "bad.jsonl"]
    assert tunnel.run_json(*command, "--scan", "only", *discard)["cursor"]["value"] is None
    result = tunnel.run_json(*command, *discard)
    assert (result["rows"], result["bad_records"]) == (1, 1)
    assert tunnel.run_json(*command)["up_to_date"]


@only_postgres
def test_restore_and_forget_move_the_mark(tunnel, database):
    source = SourceTable(database)
    command = source.build_command()
    source.insert("(1)")
    first_result = tunnel.run_json(*command)
    source.insert("(2)")
    tunnel(*command)
    tunnel("restore", "t", "--version", first_result["version"])
    assert tunnel.run_json(*command)["rows"] == 1

    tunnel("sql", "TRUNCATE TABLE t")
    assert tunnel.run_json(*command)["up_to_date"]
    assert "truncated" in tunnel.stderr
    source.insert("(3)")
    tunnel(*command)
    assert read_ids(tunnel) == [3]
    tunnel("sql", "TRUNCATE TABLE t")
    tunnel("loads", "forget", "t", first_result["cursor"]["name"])
    tunnel(*command)
    assert read_ids(tunnel) == [1, 2, 3]


@only_postgres
def test_invalid_options_are_rejected(tunnel, database):
    source = SourceTable(database, "id BIGINT, ratio FLOAT")
    for command, expected_message in [
        (source.build_command("--overwrite"), "--overwrite cannot be combined with --cursor"),
        (source.build_command("--label", "a"), "--label cannot be combined with --cursor"),
        (source.build_command(cursor="absent"), "absent"),
        (["upload", tunnel.write_numbers("a.csv", [1]), "t", "--cursor", "n"], "database"),
    ]:
        assert tunnel.try_run(*command) in (1, 2)
        assert expected_message in tunnel.stderr and PASSWORD not in tunnel.stderr
    tunnel.assert_fails("describe", "t", expected_message="there is no table")


@only_postgres
@pytest.mark.parametrize("key", [[], ["--key", "id"]], ids=["append", "upsert"])
def test_overtaken_run_continues_from_the_new_mark(tunnel, database, key):
    source = SourceTable(database, "id BIGINT, v TEXT")
    client = tunnel.start_server()
    command = source.build_command(*key, verb="upsert" if key else "upload")
    client(*command)
    source.execute("INSERT INTO {} SELECT n, md5(n::text) FROM generate_series(1, 5000) AS n")
    proxy = TcpProxy(client.url, stall_after_bytes=20_000)
    slow_run = client.with_env(TUNNEL_ENDPOINT=proxy.url).start(*command, "--json")
    assert proxy.stalled.wait(60)

    source.insert("(5001, 'second')")
    assert client.run_json(*command)["rows"] == 5001
    source.insert("(5002, 'third')")
    proxy.released.set()
    stdout, stderr = slow_run.communicate(timeout=120)
    assert slow_run.returncode == 0, stderr
    assert json.loads(stdout)["cursor"]["previous"] == "5001"
    assert read_ids(client) == list(range(1, 5003))


@only_postgres
def test_concurrent_first_runs_hold_each_row_once(tunnel, database):
    source = SourceTable(database)
    source.execute("INSERT INTO {} SELECT generate_series(1, 1000)")
    client = tunnel.start_server()
    for process in [client.start(*source.build_command()) for _ in range(3)]:
        _, stderr = process.communicate(timeout=120)
        assert process.returncode == 0, stderr
    assert read_ids(client) == list(range(1, 1001))


@only_postgres
def test_kill_at_every_step_holds_each_row_once(fault_injector, database):
    source = SourceTable(database)
    command = source.build_command()
    client = fault_injector.client
    client(*command)
    for step in itertools.count(1):
        source.insert(f"({step})")
        faulty_client = fault_injector.traced.with_env(FAULT="kill", FAULT_STEP=str(step))
        exit_code = faulty_client.try_run(*command)
        if exit_code == 0:
            break
        assert exit_code == -signal.SIGKILL, faulty_client.stderr
        client(*command)
    assert step > 5
    assert read_ids(client) == list(range(1, step + 1))
