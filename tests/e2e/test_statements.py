"""RENAME TO, UNDROP, TRUNCATE, table properties, partitions without rows, and SELECT."""

import polars as pl
import pytest


def create_numbers_table(client, name, numbers):
    client("upload", client.write_numbers("numbers.csv", numbers), name, "--create")


def list_operations(client, table):
    return [version["operation"] for version in client.run_json("history", table)][::-1]


def select_rows(client, query):
    return client.run_json("sql", query)["rows"]


def stage_block(client, table, content):
    session = client.create_session(table)
    client("upload", "-", table, "--session", session, "--block-id", 0, stdin=content)
    return session


def test_rename_keeps_location_history_and_sessions(remote_cli):
    replica = remote_cli.start_server()
    create_numbers_table(remote_cli, "t", [1])
    remote_cli("upload", "-", "t", "--overwrite", stdin="2\n")
    location = replica.get_location("t")
    upload = stage_block(remote_cli, "t", "3\n")
    download = remote_cli.create_session("t", "--download")
    remote_cli("sql", "ALTER TABLE t RENAME TO archive.u")

    replica.assert_fails("describe", "t", expected_message="there is no table")
    assert replica.get_location("archive.u") == location
    assert select_rows(replica, "SHOW PROJECTS") == [["archive"]]
    assert replica.download_column("t", "--session", download) == [2]
    create_numbers_table(replica, "t", [9])
    replica("session", "commit", upload, "--blocks", 0)
    assert sorted(replica.download_column("archive.u")) == [2, 3]
    assert replica.download_column("t") == [9]
    assert list_operations(replica, "archive.u")[2:] == ["RENAME TABLE", "APPEND"]

    assert replica.run_json("vacuum", "t", "--retain", "0s", "--yes")["files"] == 0
    assert replica.download_column("archive.u", "--version", 0) == [1]
    replica.assert_fails("sql", "ALTER TABLE t RENAME TO archive.u", expected_message="exists")


def test_concurrent_renames_leave_each_table_one_name(tunnel):
    for index in range(3):
        create_numbers_table(tunnel, f"t{index}", [index])
    renames = [(f"t{index}", new_name) for index in range(3) for new_name in ["a", "b"]]
    processes = [tunnel.start("sql", f"ALTER TABLE {old} RENAME TO {new}") for old, new in renames]
    assert sum(process.wait() == 0 for process in processes) == 2
    names = tunnel("sql", "SHOW TABLES").split()
    assert sorted(tunnel.download_column(name) for name in names) == [[0], [1], [2]]


def test_undrop_restores_the_last_dropped_table_in_place(remote_cli):
    replica = remote_cli.start_server()
    create_numbers_table(remote_cli, "t", [1])
    location = replica.get_location("t")
    upload = stage_block(remote_cli, "t", "7\n")
    remote_cli("sql", "DROP TABLE t")
    create_numbers_table(remote_cli, "t", [2])
    remote_cli.assert_fails("sql", "UNDROP TABLE t", expected_message="rename this one first")
    remote_cli("sql", "DROP TABLE t; UNDROP TABLE t; ALTER TABLE t RENAME TO u; UNDROP TABLE t")

    assert (replica.download_column("t"), replica.download_column("u")) == ([1], [2])
    assert replica.get_location("t") == location
    assert list_operations(replica, "t")[1:] == ["DROP TABLE", "UNDROP TABLE"]
    replica.assert_fails("session", "commit", upload, "--blocks", 0, expected_message="was dropped")
    replica("upload", "-", "t", stdin="3\n")
    replica("vacuum", "--retain", "0s", "--yes")
    assert sorted(replica.read_with_deltalake("t")["n"].to_pylist()) == [1, 3]
    assert replica.open_delta_table("t").protocol().min_reader_version == 1


def test_undrop_fails_after_a_vacuum_or_without_a_drop(tunnel):
    tunnel.assert_fails("sql", "UNDROP TABLE t", expected_message="no table was dropped")
    create_numbers_table(tunnel, "t", [1])
    tunnel("sql", "DROP TABLE t")
    tunnel("vacuum", "--yes")
    tunnel("sql", "UNDROP TABLE t")
    assert pl.read_delta(tunnel.get_location("t"))["n"].to_list() == [1]
    tunnel("sql", "DROP TABLE t")
    tunnel("vacuum", "--retain", "0s", "--yes")
    tunnel.assert_fails("sql", "UNDROP TABLE t", expected_message="vacuum has deleted its files")


def test_partition_without_rows_has_no_file(tunnel):
    tunnel("sql", "CREATE TABLE t (n INT) PARTITIONED BY (p INT)")
    tunnel("upload", "-", "t", stdin="1,1\n2,2\n3,3\n")
    tunnel("sql", "ALTER TABLE t ADD PARTITION (p=9); TRUNCATE TABLE t PARTITION (p=3)")
    assert sorted(partition["p"] for partition in tunnel.open_delta_table("t").partitions()) == [
        "1",
        "2",
    ]
    assert tunnel("sql", "SHOW PARTITIONS t").split() == ["p=1", "p=2", "p=3", "p=9"]
    assert tunnel.run_json("describe", "t")["partitions"] == 4
    assert tunnel.download_rows("t/p=9") == []
    tunnel.assert_fails("sql", "TRUNCATE TABLE t PARTITION (p=4)", expected_message="no partition")

    tunnel("sql", "ALTER TABLE t DROP PARTITION (p=9); TRUNCATE TABLE t")
    assert tunnel("sql", "SHOW PARTITIONS t") == "" and tunnel.download_rows("t") == []
    tunnel("restore", "t", "--version", 3)
    assert tunnel("sql", "SHOW PARTITIONS t").split() == ["p=1", "p=2", "p=3", "p=9"]


def test_properties_are_set_shown_and_obeyed(tunnel):
    tunnel("sql", "CREATE TABLE t (n INT) TBLPROPERTIES ('owner' = 'etl', team = 'data')")
    tunnel("upload", "-", "t", stdin="1\n")
    tunnel("sql", "ALTER TABLE t SET TBLPROPERTIES ('delta.appendOnly' = 'true')")
    tunnel("sql", "ALTER TABLE t UNSET TBLPROPERTIES ('team')")
    expected = {"delta.appendOnly": "true", "owner": "etl"}
    assert dict(select_rows(tunnel, "SHOW TBLPROPERTIES t")) == expected
    assert tunnel.open_delta_table("t").metadata().configuration == expected
    tunnel.assert_fails("sql", "TRUNCATE TABLE t", expected_message="append")
    for key, value in [("delta.appendOnly", "maybe"), ("delta.constraints.large", "n > 5")]:
        statement = f"ALTER TABLE t SET TBLPROPERTIES ('{key}' = '{value}')"
        assert tunnel.try_run("sql", statement) != 0 and key in tunnel.stderr
    assert tunnel.run_json("describe", "t")["version"] == 3


def test_restore_reaches_a_version_from_before_column_mapping(tunnel):
    create_numbers_table(tunnel, "t", [1])
    tunnel("sql", "ALTER TABLE t SET TBLPROPERTIES ('delta.columnMapping.mode' = 'name')")
    tunnel("sql", "ALTER TABLE t RENAME COLUMN n TO m; TRUNCATE TABLE t")
    tunnel("restore", "t", "--version", 0)
    assert tunnel.download_arrow("t").to_pydict() == {"n": [1]}
    assert tunnel.read_with_deltalake("t").to_pydict() == {"n": [1]}


def test_label_is_not_loaded_again_after_a_rename(tunnel):
    create_numbers_table(tunnel, "t", [1])
    tunnel("upload", "-", "t", "--label", "daily", stdin="2\n")
    tunnel("sql", "ALTER TABLE t RENAME TO u")
    command = ["upload", "-", "u", "--label", "daily"]
    tunnel.assert_fails(*command, stdin="2\n", expected_message="already has the label")
    assert sorted(tunnel.download_column("u")) == [1, 2]


@pytest.mark.parametrize("has_server", [False, True])
def test_select_filters_and_counts(tunnel, has_server):
    client = tunnel.start_server() if has_server else tunnel
    client("sql", "CREATE TABLE t (n INT, s STRING) PARTITIONED BY (p STRING)")
    client("upload", "-", "t", stdin="1,a;b,7\n2,,7\n3,it's,8\n4,d,\n")
    for query, expected in [
        ("SELECT count(*) FROM t", [[4]]),
        ("SELECT COUNT(1) AS total FROM t WHERE s IS NOT NULL AND n > 1.5", [[2]]),
        ("SELECT count(*) FROM t WHERE p = '0'", [[0]]),
        ("SELECT count(*) FROM t WHERE n > 0 LIMIT 1", [[4]]),
        ("SELECT count(*) FROM t LIMIT 0", []),
        ("SELECT n FROM t WHERE s = 'a;b'", [[1]]),
        ("SELECT * FROM t WHERE s LIKE 'it''%' -- comment", [[3, "it's", "8"]]),
        ("SELECT p FROM t WHERE n IN (1, 2) LIMIT 1", [["7"]]),
        ("SELECT n FROM t WHERE p = 8", [[3]]),
        ('SELECT n FROM t WHERE p = "8"', [[3]]),
        ("SELECT n FROM t WHERE p IS NULL", [[4]]),
        ("SELECT n FROM t WHERE p = '7' AND p = '8'", []),
    ]:
        assert select_rows(client, query) == expected, query
    assert client.try_run("sql", "TRUNCATE TABLE t; SELECT n FROM t WHERE n >") != 0
    assert client.try_run("sql", "SELECT n FROM t WHERE m = 1") != 0
    assert len(client.download_rows("t")) == 4


def test_unsupported_statement_keeps_earlier_ones_from_running(tunnel):
    statements = "CREATE TABLE t (n BIGINT); INSERT INTO t VALUES (1)"
    tunnel.assert_fails("sql", statements, expected_message=["statement 2 of 2", "query engine"])
    assert select_rows(tunnel, "SHOW TABLES") == []
