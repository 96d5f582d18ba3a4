"""A lazy Polars scan, which sends the query's columns, filters and row limit to the server.

Polars applies every filter again, so a filter that is not translated only costs time. The
serialized form of an expression is not stable, so any form that is not recognized is skipped.
"""

import contextlib
import datetime as dt
import io
import json
from collections.abc import Iterator
from typing import Any

import polars as pl
from polars.io.plugins import register_io_source

from ._pushdown import PinnedQuery
from ._sql import UntranslatableError, format_in_list, format_like, format_literal, format_path

_COMPARISONS = {
    "Eq": "=",
    "NotEq": "<>",
    "Lt": "<",
    "LtEq": "<=",
    "Gt": ">",
    "GtEq": ">=",
    "EqValidity": "IS NOT DISTINCT FROM",
    "NotEqValidity": "IS DISTINCT FROM",
}
_CONNECTIVES = {"And": "AND", "LogicalAnd": "AND", "Or": "OR", "LogicalOr": "OR"}
_INTERVAL_OPERATORS = {
    "Both": ("GtEq", "LtEq"),
    "Left": ("GtEq", "Lt"),
    "Right": ("Gt", "LtEq"),
    "None": ("Gt", "Lt"),
}
_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)


def create_lazy_frame(query: PinnedQuery, schema: pl.Schema) -> pl.LazyFrame:
    def read_frames(
        columns: list[str] | None,
        predicate: pl.Expr | None,
        limit: int | None,
        _batch_size: int | None,
    ) -> Iterator[pl.DataFrame]:
        output_names = columns or schema.names()
        filter_names = [] if predicate is None else predicate.meta.root_names()
        read_names = list(dict.fromkeys(output_names + filter_names))
        predicates = []
        # `limit` counts the rows before `predicate` is applied.
        if predicate is not None and limit is None:
            predicates = translate_predicate(predicate, schema)
        with (
            query.open_session(predicates, limit) as session,
            session.open_arrow_reader(0, limit, columns=read_names) as reader,
        ):
            view_reader = reader._native.with_views()
            while (batches := view_reader.read_batch()) is not None:
                frame = pl.DataFrame(batches)
                if predicate is not None:
                    frame = frame.filter(predicate)
                yield pl.DataFrame([frame.get_column(name) for name in output_names])

    return register_io_source(read_frames, schema=schema)


def translate_predicate(predicate: pl.Expr, schema: pl.Schema) -> list[str]:
    """Return the predicates of those conjuncts of `predicate` that can be translated."""
    try:
        pending = [json.loads(predicate.meta.serialize(format="json"))]
    except (pl.exceptions.PolarsError, ValueError, RecursionError):
        return []
    translator = _Translator(schema)
    predicates = []
    while pending:
        match pending.pop():
            case {"BinaryExpr": {"left": left, "op": "And" | "LogicalAnd", "right": right}}:
                pending += [right, left]
            case conjunct:
                with contextlib.suppress(UntranslatableError, RecursionError):
                    predicates.append(translator.translate_condition(conjunct))
    return predicates


class _Translator:
    """Translates a serialized expression to a predicate with the same true, false and null results."""

    def __init__(self, schema: pl.Schema) -> None:
        self._schema = schema

    def translate_condition(self, node: Any) -> str:
        match node:
            case {"BinaryExpr": {"left": left, "op": str(name), "right": right}}:
                if name not in _CONNECTIVES:
                    return self._translate_comparison(left, name, right)
                terms = map(self.translate_condition, (left, right))
                return "(" + f" {_CONNECTIVES[name]} ".join(terms) + ")"
            case {"Function": {"input": inputs, "function": {"Boolean": function}}}:
                return self._translate_boolean_function(function, inputs)
            case {"Function": {"input": [column, literal], "function": {"StringExpr": function}}}:
                return self._translate_string_function(function, column, literal)
        path, data_type = self._resolve_column(node)
        if data_type != pl.Boolean:
            raise UntranslatableError
        return format_path(path)

    def _translate_boolean_function(self, function: Any, inputs: Any) -> str:
        match function, inputs:
            case "Not", [condition]:
                return f"(NOT {self.translate_condition(condition)})"
            case "IsNull" | "IsNotNull", [column]:
                path, _ = self._resolve_column(column)
                return f"{format_path(path)} IS {'NULL' if function == 'IsNull' else 'NOT NULL'}"
            case {"IsBetween": {"closed": str(closed)}}, [column, low, high] if (
                closed in _INTERVAL_OPERATORS
            ):
                low_operator, high_operator = _INTERVAL_OPERATORS[closed]
                low_test = self._translate_comparison(column, low_operator, low)
                high_test = self._translate_comparison(column, high_operator, high)
                return f"({low_test} AND {high_test})"
            case {"IsIn": {"nulls_equal": False}}, [column, literal]:
                path, data_type = self._resolve_column(column)
                lists = _evaluate_literal(literal)
                if not isinstance(lists.dtype, pl.List) or data_type.is_float():
                    raise UntranslatableError
                # Unlike in SQL, a null in the list has no effect, and an empty list keeps nulls.
                values = lists.item()
                if values is None or values.null_count() == len(values):
                    raise UntranslatableError
                return format_in_list(format_path(path), _to_python(values.drop_nulls(), data_type))
        raise UntranslatableError

    def _translate_string_function(self, function: Any, column: Any, literal: Any) -> str:
        path, data_type = self._resolve_column(column)
        if data_type != pl.String:
            raise UntranslatableError
        match function:
            case "StartsWith" | "EndsWith" | {"Contains": {"literal": True}}:
                return format_like(
                    format_path(path),
                    _evaluate_literal(literal).item(),
                    is_prefix=function == "StartsWith",
                    is_suffix=function == "EndsWith",
                )
        raise UntranslatableError

    def _translate_comparison(self, left: Any, name: str, right: Any) -> str:
        if name not in _COMPARISONS:
            raise UntranslatableError
        is_literal_first = "Literal" in left
        column, literal = (right, left) if is_literal_first else (left, right)
        path, data_type = self._resolve_column(column)
        (value,) = _to_python(_evaluate_literal(literal), data_type)
        operands = [format_path(path), format_literal(value)]
        if is_literal_first:
            operands.reverse()
        return f" {_COMPARISONS[name]} ".join(operands)

    def _resolve_column(self, node: Any) -> tuple[list[str], Any]:
        """Return the path and the type of a column or a struct field."""
        match node:
            case {"Column": str(name)} if name in self._schema:
                return [name], self._schema[name]
            case {
                "Function": {"input": [parent], "function": {"StructExpr": {"FieldByName": name}}}
            }:
                path, parent_type = self._resolve_column(parent)
                fields = parent_type.to_schema() if isinstance(parent_type, pl.Struct) else {}
                if name in fields:
                    return [*path, name], fields[name]
        raise UntranslatableError


def _evaluate_literal(node: Any) -> pl.Series:
    """Return a series of one value."""
    match node:
        case {"Literal": {"Scalar": _} | {"Dyn": _}}:
            try:
                literal = pl.Expr.deserialize(io.StringIO(json.dumps(node)), format="json")
                return pl.select(literal).to_series()
            except pl.exceptions.PolarsError as cause:
                # JSON cannot represent NaN or an infinity.
                raise UntranslatableError from cause
    raise UntranslatableError


def _to_python(values: pl.Series, column_type: Any) -> list[Any]:
    """Convert `values`, unless Polars might round them or the column in order to compare the two."""
    is_exact = (
        values.dtype == column_type
        or (values.dtype.is_integer() and column_type.is_integer())
        or (values.dtype.is_decimal() and column_type.is_decimal())
    )
    if not is_exact or values.has_nulls() or column_type.is_nested():
        raise UntranslatableError
    if not column_type.is_temporal():
        return values.to_list()
    unit = dt.timedelta(days=1) if column_type == pl.Date else dt.timedelta(microseconds=1)
    try:
        # A literal in UTC may also be compared with a DATE or a DATETIME.
        return [_EPOCH + count * unit for count in values.to_physical()]
    except OverflowError as cause:
        raise UntranslatableError from cause
