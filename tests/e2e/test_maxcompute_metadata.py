"""Projects, tables, partitions and DDL, through stock PyODPS."""

import datetime as dt
import http.client

import pytest
from maxcompute import connect, start_listener
from odps import errors
from odps.config import option_context
from odps.models import TableSchema
from odps.types import Column, Partition

MARKUP = "a <b> & 'c' \"d\" \\n\n\t注释"


def list_columns(table):
    table.reload()
    return [
        (column.name, str(column.type), column.comment) for column in table.table_schema.columns
    ]


def list_specs(partitions):
    return [str(partition.partition_spec) for partition in partitions]


def test_table_metadata_round_trips(maxcompute):
    odps = maxcompute.odps
    schema = TableSchema(
        columns=[Column("ID", "bigint", nullable=False), Column("值", "json", comment=MARKUP)],
        partitions=[Partition("pt", "string", comment="day")],
    )
    assert not odps.exist_table("t")
    table = odps.create_table(
        "t", schema, comment=MARKUP, lifecycle=7, table_properties={"team": "sales"}
    )
    assert list_columns(table) == [
        ("id", "BIGINT", ""),
        ("值", "JSON", MARKUP),
        ("pt", "STRING", "day"),
    ]
    assert [column.name for column in table.table_schema.partitions] == ["pt"]
    assert not table.table_schema["id"].nullable
    assert (table.comment, table.lifecycle, table.size) == (MARKUP, 7, 0)
    assert table.table_properties == {"team": "sales"}
    assert dt.datetime(2020, 1, 1) < table.creation_time <= table.last_data_modified_time
    assert not table.is_transactional and not table.primary_key

    description = maxcompute.cli.run_json("describe", "t")
    assert description["lifecycle_days"] == 7
    assert "never deletes data" in maxcompute.cli("describe", "t")
    assert maxcompute.cli.get_column_types("t")["值"] == "STRING"

    ddl = table.get_ddl()
    columns = list_columns(table)
    table.drop()
    assert not odps.exist_table("t")
    odps.execute_sql(ddl)
    assert list_columns(odps.get_table("t")) == columns


def test_alter_statements(maxcompute):
    table = maxcompute.odps.create_table("t", "a int, b string")
    maxcompute.cli("upload", "-", "t", "--format", "csv", stdin="a,b\n1,x\n")
    table.add_columns("c double")
    table.add_columns("c double, d date", if_not_exists=True)
    table.add_columns("d date", if_not_exists=True)
    table.delete_columns(["c"])
    table.rename_column("a", "n")
    table.rename_column("b", "s", comment="text")
    maxcompute.odps.execute_sql("set odps.sql.x=1; ALTER TABLE t CHANGE COLUMN d COMMENT 'day';")
    table.set_comment("first")
    table.set_lifecycle(3)
    table.rename("u")
    assert list_columns(table) == [("n", "INT", ""), ("s", "STRING", "text"), ("d", "DATE", "day")]
    assert (table.comment, table.lifecycle, table.record_num) == ("first", 3, 1)
    assert maxcompute.cli.download_rows("u") == [(1, "x", None)]
    table.truncate()
    assert maxcompute.cli.download_rows("u") == []


def test_keyed_table_shows_its_key_without_partition_columns(maxcompute):
    table = maxcompute.odps.create_table(
        "k", ("id bigint not null, v string", "pt string"), transactional=True, primary_key="id"
    )
    assert table.is_transactional and table.primary_key == ["id"]
    assert maxcompute.cli.run_json("describe", "k")["primary_key"] == ["id", "pt"]


def test_partitions_are_listed_in_pages(maxcompute):
    table = maxcompute.odps.create_table("t", ("n bigint", "a string, b string"))
    specs = ["a='1',b='x'", "a='1',b='y+<&%41'", "a='2',b='x'"]
    for spec in specs[:2]:
        table.create_partition(spec)
    table.create_partition(specs[0], if_not_exists=True)
    maxcompute.cli("upload", "-", "t/a=2,b=x", "--format", "csv", stdin="n\n1\n2\n")

    assert list_specs(table.partitions) == specs
    assert list_specs(table.iterate_partitions(max_items=2)) == specs
    assert list_specs(table.iterate_partitions(reverse=True, max_items=1)) == specs[::-1]
    assert list_specs(table.iterate_partitions("a=1")) == specs[:2]
    assert all(table.exist_partition(spec) for spec in specs)
    assert not table.exist_partition("a=3,b=x") and not table.exist_partitions("a=3")
    partition = table.get_partition(specs[2])
    assert (partition.record_num, partition.file_num) == (2, 1)
    assert partition.size == maxcompute.cli.run_json("describe", "t")["bytes"]
    assert str(table.get_max_partition().partition_spec) == specs[2]

    partition.truncate()
    assert maxcompute.cli.download_rows("t") == []
    table.delete_partition(specs[0])
    table.delete_partition(specs[0], if_exists=True)
    assert list_specs(table.partitions) == specs[1:]


def test_tables_are_listed_in_pages(maxcompute):
    odps = maxcompute.odps
    odps.execute_sql("; ".join(f"CREATE TABLE {t} (n INT)" for t in ["ab", "ac", "b", "other.ad"]))
    assert [table.name for table in odps.list_tables()] == ["ab", "ac", "b"]
    assert [table.name for table in odps.list_tables(prefix="A")] == ["ab", "ac"]
    assert [table.name for table in odps.list_tables("other")] == ["ad"]
    assert not list(odps.list_tables(type="virtual_view"))
    page = odps.rest.get(
        odps.get_project().tables.resource(), params={"maxitems": 1, "marker": "ab"}
    )
    assert "<Marker>ac</Marker>" in page.text and page.text.count("<Table>") == 1


def test_failed_statements_raise_the_matching_exception(maxcompute):
    odps = maxcompute.odps
    odps.create_table("t", ("n bigint", "pt string"))
    for sql, exception, message in [
        ("DROP TABLE absent", errors.NoSuchTable, "absent"),
        ("TRUNCATE TABLE absent", errors.NoSuchTable, "absent"),
        ("SELECT * FROM absent", errors.NoSuchTable, "absent"),
        ("CREATE TABLE u (n", errors.ParseError, "expected a type"),
        ("CREATE TABLE t (n INT)", errors.ODPSError, "exists already"),
        ("ALTER TABLE t DROP PARTITION (pt='1')", errors.ODPSError, "no partition"),
        ("ALTER TABLE t TOUCH", errors.ODPSError, "TOUCH is not supported"),
        ("CREATE TABLE u AS SELECT * FROM t", errors.ODPSError, "AS is not supported"),
        ("CREATE TABLE default.s.u (n INT)", errors.NoSuchTable, 'no schema "s"'),
        ("CREATE TABLE u (n INT); SHOW TABLES", errors.ODPSError, "not a query engine"),
        ("SELECT count(*) FROM t", errors.ODPSError, "not a query engine"),
        ("SELECT * FROM t WHERE n = 1", errors.ODPSError, "not a query engine"),
        ("SELECT * FROM t LIMIT 1", errors.ODPSError, "not a query engine"),
        ("INSERT INTO t VALUES (1, 'a')", errors.ODPSError, "not a query engine"),
    ]:
        with pytest.raises(errors.ODPSError, match=message) as failure:
            odps.execute_sql(sql)
        assert failure.type is exception, sql
    assert not odps.exist_table("u")
    with pytest.raises(errors.NotSupportedError, match="instance tunnel"):
        odps.execute_sql("SELECT * FROM t").open_reader(tunnel=False)
    assert not odps.exist_instance("20250101000000000gabcdefgh")


@pytest.fixture
def enabled_schemas():
    with option_context() as options:
        options.enable_schema = True
        yield


def test_only_the_default_schema_exists(maxcompute, enabled_schemas):
    odps = maxcompute.connect(project="shop")
    assert odps.create_table("t", "n bigint").full_table_name == "shop.default.`t`"
    odps.execute_sql("ALTER TABLE default.t ADD COLUMNS (s STRING)")
    assert list(maxcompute.cli.get_column_types("shop.t")) == ["n", "s"]
    with pytest.raises(errors.NoSuchSchema):
        odps.get_table("t", schema="other").reload()
    with pytest.raises(errors.ODPSError, match="no schema"):
        odps.execute_sql("DROP TABLE t", default_schema="other")
    assert odps.exist_table("t")


def test_any_replica_answers_for_an_instance(start_maxcompute):
    first = start_maxcompute()
    second = start_maxcompute(key=first.key)
    created = first.odps.run_sql("CREATE TABLE t (n INT)")
    failed = first.odps.run_sql("CREATE TABLE t (n INT)")
    first.cli.server.kill()
    assert second.odps.get_instance(created.id).is_successful()
    with pytest.raises(errors.ODPSError, match="exists already"):
        second.odps.get_instance(failed.id).wait_for_success()


def test_headers_have_the_case_that_the_java_sdk_expects(tunnel):
    url = start_listener(tunnel).maxcompute_url
    instance = connect(url, ("any", "key")).run_sql("CREATE TABLE t (n INT)")
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    for path, expected_names in [
        ("", {"x-odps-owner", "x-odps-creation-time", "Last-Modified", "Content-Type"}),
        (f"/instances/{instance.id}", {"x-odps-start-time", "x-odps-end-time"}),
        ("/tables/absent", {"x-odps-request-id", "Content-Length"}),
    ]:
        connection.request("GET", f"/api/projects/default{path}")
        response = connection.getresponse()
        response.read()
        assert expected_names <= set(response.headers.keys())
    connection.close()
