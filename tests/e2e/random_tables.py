"""Seeded random tables. A type is a tuple of its SQL name, Arrow type and value generator."""

import datetime as dt
import decimal
import hashlib
import struct

import pyarrow as pa

EPOCH = dt.datetime(1970, 1, 1)
EDGE_CASE_STRINGS = [
    "",
    " ",
    "NULL",
    "a,b",
    'q"',
    "up\ndown",
    "l\tr",
    "\r",
    "\\",
    "007",
    "北区",
    "|",
    " x ",
    "'",
    "c0",
]


def make_integer_generator(bits):
    return lambda rng: rng.choice(
        [-(2 ** (bits - 1)), 2 ** (bits - 1) - 1, 0, rng.randrange(-100, 100)]
    )


def make_decimal_generator(precision, scale):
    max_unscaled = 10**precision - 1
    return lambda rng: decimal.Decimal(
        f"{rng.choice([max_unscaled, -max_unscaled, 0, rng.randrange(max_unscaled)])}e-{scale}"
    )


def generate_double(rng):
    return rng.choice(
        [0.0, -0.0, 1e300, 5e-324, float("inf"), rng.random(), rng.randrange(10**6) / 100]
    )


def generate_timestamp(rng):
    extremes = [dt.datetime.min, dt.datetime.max]
    return rng.choice(
        [*extremes, EPOCH + dt.timedelta(microseconds=rng.randrange(-(2**50), 2**51))]
    )


SCALARS = {
    "BOOLEAN": (pa.bool_(), lambda rng: rng.random() < 0.5),
    "TINYINT": (pa.int8(), make_integer_generator(8)),
    "SMALLINT": (pa.int16(), make_integer_generator(16)),
    "INT": (pa.int32(), make_integer_generator(32)),
    "BIGINT": (pa.int64(), make_integer_generator(64)),
    "FLOAT": (pa.float32(), lambda rng: struct.unpack("f", struct.pack("f", rng.gauss(0, 1e4)))[0]),
    "DOUBLE": (pa.float64(), generate_double),
    "DECIMAL(5,2)": (pa.decimal128(5, 2), make_decimal_generator(5, 2)),
    "DECIMAL(18,0)": (pa.decimal128(18, 0), make_decimal_generator(18, 0)),
    "DECIMAL(38,10)": (pa.decimal128(38, 10), make_decimal_generator(38, 10)),
    "STRING": (pa.string(), lambda rng: rng.choice(EDGE_CASE_STRINGS) * rng.choice([1, 1, 40])),
    "VARCHAR(9)": (pa.string(), lambda rng: rng.choice(EDGE_CASE_STRINGS)),
    "CHAR(9)": (pa.string(), lambda rng: rng.choice(EDGE_CASE_STRINGS)),
    "BINARY": (pa.binary(), lambda rng: rng.randbytes(rng.randrange(4))),
    "DATE": (pa.date32(), lambda rng: generate_timestamp(rng).date()),
    "DATETIME": (pa.timestamp("us"), generate_timestamp),
    "TIMESTAMP_NTZ": (pa.timestamp("us"), generate_timestamp),
    "TIMESTAMP": (
        pa.timestamp("us", "UTC"),
        lambda rng: generate_timestamp(rng).replace(tzinfo=dt.UTC),
    ),
}


def get_scalar_type(name):
    return (name, *SCALARS[name])


def make_nullable(generate):
    return lambda rng: None if rng.random() < 0.2 else generate(rng)


def build_array_type(item):
    name, arrow_type, generate = item
    return (
        f"ARRAY<{name}>",
        pa.list_(arrow_type),
        lambda rng: [make_nullable(generate)(rng) for _ in range(rng.randrange(3))],
    )


def build_map_type(key, value):
    def generate(rng):
        return list(
            {key[2](rng): make_nullable(value[2])(rng) for _ in range(rng.randrange(3))}.items()
        )

    return f"MAP<{key[0]},{value[0]}>", pa.map_(key[1], value[1]), generate


def build_struct_type(a, b):
    arrow_type = pa.struct([("a", a[1]), ("b", b[1])])
    return (
        f"STRUCT<a:{a[0]},b:{b[0]}>",
        arrow_type,
        lambda rng: {"a": make_nullable(a[2])(rng), "b": make_nullable(b[2])(rng)},
    )


def choose_type(rng, depth=2):
    kind = rng.randrange(8) if depth else 7
    if kind == 0:
        return build_array_type(choose_type(rng, depth - 1))
    if kind == 1:
        return build_map_type(
            get_scalar_type(rng.choice(["STRING", "INT", "DATE"])), choose_type(rng, depth - 1)
        )
    if kind == 2:
        return build_struct_type(choose_type(rng, depth - 1), choose_type(rng, depth - 1))
    return get_scalar_type(rng.choice(list(SCALARS)))


ALL_TYPES = [
    *map(get_scalar_type, SCALARS),
    build_array_type(get_scalar_type("STRING")),
    build_map_type(get_scalar_type("STRING"), get_scalar_type("BIGINT")),
    build_struct_type(
        build_array_type(
            build_struct_type(get_scalar_type("DATETIME"), get_scalar_type("DECIMAL(38,10)"))
        ),
        get_scalar_type("DOUBLE"),
    ),
]


def generate_table(rng, types, row_count):
    """Returns the SQL column definitions and the Arrow table."""
    columns = {
        f"c{i}": pa.array([make_nullable(generate)(rng) for _ in range(row_count)], arrow_type)
        for i, (_, arrow_type, generate) in enumerate(types)
    }
    return ", ".join(f"c{i} {name}" for i, (name, _, _) in enumerate(types)), pa.table(columns)


def generate_csv(numbers):
    """Returns poorly compressible CSV with the columns `n` and `s`."""
    return "n,s\n" + "".join(f"{n},{hashlib.sha256(b'%d' % n).hexdigest()}\n" for n in numbers)
