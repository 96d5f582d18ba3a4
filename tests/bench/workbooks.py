"""A workbook of 500,000 rows, beside Polars' `read_excel` and a Parquet write.

Usage: workbooks.py [ROWS]. The workbook has shared strings, as those that Excel saves do.
"""

import sys
import time

import duckdb
import polars as pl
import xlsxwriter
from inputs import create_workspace, measure_seconds, print_comparison, remove_path

RUN_COUNT = 3
ORDERS_SQL = """
SELECT n AS id,
       (hash(n) % 50000)::BIGINT AS customer,
       DATE '2020-01-01' + (hash(n, 1) % 2000)::INT AS day,
       TIMESTAMP '2020-01-01' + to_seconds((hash(n, 2) % 100000000)::BIGINT) AS shipped,
       (hash(n, 3) % 100000) / 100 AS price,
       ['open', 'paid', 'shipped', 'returned'][(hash(n, 4) % 4)::INT + 1] AS status,
       'order ' || md5(n::VARCHAR)[:16] AS note,
       hash(n, 5) % 2 = 0 AS is_gift
FROM range({row_count}) t(n)
"""


def save_workbook(frame, path):
    with xlsxwriter.Workbook(path, {"strings_to_urls": False}) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, frame.columns)
        for index, column in enumerate(frame):
            code = {pl.Date: "yyyy-mm-dd", pl.Datetime: "yyyy-mm-dd hh:mm:ss"}.get(
                column.dtype.base_type()
            )
            cell_format = workbook.add_format({"num_format": code}) if code else None
            sheet.write_column(1, index, column.to_list(), cell_format)


def run_benchmark(remote_cli, row_count):
    frame = duckdb.sql(ORDERS_SQL.format(row_count=row_count)).pl()
    path = remote_cli.directory / "orders.xlsx"
    output_path = remote_cli.directory / "out.parquet"
    start = time.perf_counter()
    save_workbook(frame, path)
    peer_write_seconds = time.perf_counter() - start

    def drop_table():
        remote_cli("sql", "DROP TABLE IF EXISTS t")

    peer_seconds = measure_seconds(
        lambda: pl.read_excel(path).write_parquet(output_path),
        lambda: remove_path(output_path),
        RUN_COUNT,
    )
    note = f"({path.stat().st_size / 1e6:.1f} MB)"
    seconds = measure_seconds(
        lambda: remote_cli("upload", path, "t", "--create"), drop_table, RUN_COUNT
    )
    assert pl.DataFrame(remote_cli.download_arrow("t")).equals(frame)
    print_comparison("workbook, create", seconds, {"Polars": peer_seconds}, note)
    seconds = measure_seconds(
        lambda: remote_cli("upload", path, "t", "--overwrite"), runs=RUN_COUNT
    )
    print_comparison("workbook, existing table", seconds, {"Polars": peer_seconds}, note)
    seconds = measure_seconds(lambda: remote_cli("download", "t", "out.xlsx"), runs=RUN_COUNT)
    print_comparison("to-workbook", seconds, {"XlsxWriter": peer_write_seconds})


if __name__ == "__main__":
    with create_workspace() as tunnel:
        run_benchmark(tunnel.start_server(), int(sys.argv[1]) if sys.argv[1:] else 500_000)
