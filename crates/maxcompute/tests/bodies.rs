//! Round trips of whole bodies, and the rejection of malformed ones.

#![expect(clippy::unwrap_used)]

use std::io::Write;

use arrow_array::cast::AsArray;
use arrow_array::types::{Int32Type, Int64Type};
use arrow_array::{Array, RecordBatch};
use arrow_ipc::reader::StreamReader;
use arrow_select::concat::concat_batches;
use bytes::Bytes;
use fastrand::Rng;
use lz4_flex::frame::{BlockSize, FrameEncoder, FrameInfo};
use tunnel_maxcompute::{
    BodyDecoder, BodyEncoder, ClientKind, ContentEncoding, DecodeStep, WireFormat,
};
use tunnel_types::limits::MIB;
use tunnel_types::testing::generate_table;
use tunnel_types::text::{TextFormat, parse_value};
use tunnel_types::{
    Column, ColumnBuilder, Error, ErrorKind, Result, TimestampKind, Type, Value, to_arrow_schema,
};

use ContentEncoding::Identity;
use WireFormat::Records;

const JAVA_ARROW: WireFormat = WireFormat::Arrow(ClientKind::Java);
const PYODPS_ARROW: WireFormat = WireFormat::Arrow(ClientKind::PyOdps);

/// What PyODPS sends for the row `(1, 'hi')`. Its last CRC is sign-extended.
const PYODPS_BODY: &[u8] = b"\x08\x02\x12\x02hi\x80\xc0\xff\x7f\x9a\xa9\xee\xe9\x04\
    \xf0\xff\xff\x7f\x02\xf8\xff\xff\x7f\xbc\xeb\xd7\xc1\xfc\xff\xff\xff\xff\x01";

fn build_columns(types: &[&str]) -> Vec<Column> {
    let build_column =
        |(index, name): (usize, &&str)| Column::new(format!("c{index}"), name.parse().unwrap());
    types.iter().enumerate().map(build_column).collect()
}

/// Builds a batch of the only one of `columns` from the text of its values.
fn build_batch(columns: &[Column], texts: &[&str]) -> RecordBatch {
    let data_type = &columns[0].data_type;
    let mut builder = ColumnBuilder::new(data_type);
    for text in texts {
        builder.push(&parse_value(text, data_type, &TextFormat::default()).unwrap());
    }
    RecordBatch::try_new(to_arrow_schema(columns), vec![builder.finish().unwrap()]).unwrap()
}

fn encode_body(
    columns: &[Column],
    format: WireFormat,
    encoding: ContentEncoding,
    batches: &[RecordBatch],
) -> Result<Vec<u8>> {
    let mut encoder = BodyEncoder::new(columns, format, encoding)?;
    let mut body = Vec::new();
    for batch in batches {
        body.extend(encoder.encode_batch(batch)?);
    }
    body.extend(encoder.finish()?);
    Ok(body)
}

fn decode_body(
    columns: &[Column],
    format: WireFormat,
    encoding: ContentEncoding,
    body: &[u8],
    slice_bytes: usize,
) -> Result<RecordBatch> {
    let mut decoder = BodyDecoder::new(columns, format, encoding)?;
    let mut slices = body.chunks(slice_bytes);
    let mut batches = Vec::new();
    loop {
        match decoder.decode()? {
            DecodeStep::Batch(batch) => batches.push(batch),
            DecodeStep::Pending => {}
            DecodeStep::NeedsInput => match slices.next() {
                Some(slice) => decoder.push(Bytes::copy_from_slice(slice)),
                None => decoder.end_input(),
            },
            DecodeStep::End => return Ok(concat_batches(&to_arrow_schema(columns), &batches)?),
        }
    }
}

/// Encodes `texts` as `written_type`, and decodes them as `read_type`.
fn transfer_values(
    format: WireFormat,
    written_type: &str,
    texts: &[&str],
    read_type: &str,
) -> Result<RecordBatch> {
    let columns = build_columns(&[written_type]);
    let body = encode_body(&columns, format, Identity, &[build_batch(&columns, texts)])?;
    decode_body(&build_columns(&[read_type]), format, Identity, &body, 7)
}

#[track_caller]
fn assert_message(error: Error, prefix: &str, fragment: &str) {
    let message = error.message();
    assert!(
        message.starts_with(prefix) && message.contains(fragment),
        "{message}"
    );
}

/// Reduces each time in `value` to the precision and the range that every format holds.
fn reduce_times(value: &mut Value, data_type: &Type) {
    match (value, data_type) {
        (Value::Int(micros), Type::Timestamp(TimestampKind::DateTime)) => {
            *micros -= micros.rem_euclid(1000);
        }
        (Value::Int(micros), Type::Timestamp(_)) => *micros %= i64::MAX / 1000,
        (Value::List(items), _) => {
            let item_types = data_type.children().into_iter().cycle();
            for (item, item_type) in items.iter_mut().zip(item_types) {
                reduce_times(item, item_type);
            }
        }
        (Value::Map(entries), Type::Map(key_type, value_type)) => {
            for (key, value) in entries.iter_mut() {
                reduce_times(key, key_type);
                reduce_times(value, value_type);
            }
            entries.dedup_by_key(|(key, _)| format!("{key:?}"));
        }
        _ => {}
    }
}

fn generate_transferable_table(rng: &mut Rng, row_count: usize) -> (Vec<Column>, RecordBatch) {
    let (columns, batch) = generate_table(rng, row_count, 3);
    let mut arrays = Vec::new();
    for (column, array) in columns.iter().zip(batch.columns()) {
        let mut builder = ColumnBuilder::new(&column.data_type);
        for row in 0..array.len() {
            let mut value = Value::from_array(array, row, &column.data_type);
            reduce_times(&mut value, &column.data_type);
            builder.push(&value);
        }
        arrays.push(builder.finish().unwrap());
    }
    let batch = RecordBatch::try_new(batch.schema(), arrays).unwrap();
    (columns, batch)
}

#[test]
fn random_tables_round_trip_in_every_format_and_encoding() {
    for seed in 0..360 {
        let mut rng = Rng::with_seed(seed as u64);
        let format = [Records, JAVA_ARROW, PYODPS_ARROW][seed % 3];
        let encoding = ContentEncoding::ALL[seed / 3 % ContentEncoding::ALL.len()];
        let row_count = [0, 1, 40, 40, 1500][seed % 5];
        let (columns, batch) = generate_transferable_table(&mut rng, row_count);
        let split_row = rng.usize(..=row_count);
        let slices = [
            batch.slice(0, split_row),
            batch.slice(split_row, row_count - split_row),
        ];
        let body = encode_body(&columns, format, encoding, &slices).unwrap();
        let slice_bytes = 1 + rng.usize(..=body.len() / 50);
        let decoded = decode_body(&columns, format, encoding, &body, slice_bytes);
        assert_eq!(decoded, Ok(batch), "seed {seed}");
    }
}

#[test]
fn large_incompressible_values_round_trip_in_every_encoding() {
    let columns = build_columns(&["BINARY"]);
    let mut builder = ColumnBuilder::new(&Type::Binary);
    for size_bytes in [5 * MIB, 0, 100_000] {
        let mut bytes = vec![0; size_bytes];
        Rng::with_seed(1).fill(&mut bytes);
        builder.push(&bytes.into());
    }
    let arrays = vec![builder.finish().unwrap()];
    let batches = [RecordBatch::try_new(to_arrow_schema(&columns), arrays).unwrap()];
    let formats = [Records, JAVA_ARROW].into_iter().cycle();
    for (encoding, format) in ContentEncoding::ALL.into_iter().zip(formats) {
        let body = encode_body(&columns, format, encoding, &batches).unwrap();
        let decoded = decode_body(&columns, format, encoding, &body, 9973).unwrap();
        assert!(decoded == batches[0], "{encoding:?}");
    }
}

#[test]
fn body_from_pyodps_is_decoded() {
    let columns = build_columns(&["BIGINT", "STRING"]);
    let batch = decode_body(&columns, Records, Identity, PYODPS_BODY, 1).unwrap();
    let get_value = |index| Value::from_array(batch.column(index), 0, &columns[index].data_type);
    assert_eq!(batch.num_rows(), 1);
    assert_eq!(get_value(0), Value::Int(1));
    assert_eq!(get_value(1), Value::Text("hi".into()));
}

#[test]
fn truncated_or_corrupt_body_never_yields_other_rows() {
    let columns = build_columns(&["MAP<STRING,ARRAY<INT>>"]);
    let batches = [build_batch(&columns, &[r#"{"a":[1,null]}"#, "null", "{}"])];
    for format in [Records, JAVA_ARROW] {
        for encoding in ContentEncoding::ALL {
            let body = encode_body(&columns, format, encoding, &batches).unwrap();
            // Compression formats have bytes that do not affect their output.
            let check_body = |damaged: &[u8], is_rejection_required: bool| {
                if let Ok(batch) = decode_body(&columns, format, encoding, damaged, 50) {
                    assert!(!is_rejection_required, "{format:?} {damaged:?}");
                    assert_eq!(batch, batches[0], "{format:?} {encoding:?}");
                }
            };
            for index in 1..body.len() {
                check_body(&body[..index], encoding == Identity);
                let mut corrupt = body.clone();
                corrupt[index] ^= 1;
                check_body(&corrupt, encoding == Identity && index >= 4);
            }
            check_body(&[&body[..], b"trailing bytes"].concat(), true);
        }
    }
}

#[test]
fn only_the_arrow_format_allows_an_empty_body() {
    let columns = build_columns(&["INT"]);
    for encoding in ContentEncoding::ALL {
        let batch = decode_body(&columns, JAVA_ARROW, encoding, &[], 1).unwrap();
        assert_eq!(batch.num_rows(), 0);
        let error = decode_body(&columns, Records, encoding, &[], 1).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Checksum);
    }
    let batch = decode_body(&columns, PYODPS_ARROW, Identity, &[0; 4], 1).unwrap();
    assert_eq!(batch.num_rows(), 0);
}

#[test]
fn rejected_value_is_reported_with_its_record_and_column() {
    let arrays = [r#"["a","b"]"#, r#"["c","long"]"#];
    let maps = [r#"{"a":1}"#, r#"{"a":1,"a ":2}"#];
    for format in [Records, JAVA_ARROW, PYODPS_ARROW] {
        for (written_type, texts, read_type, reason) in [
            ("BINARY", ["41", "ff"], "STRING", "not UTF-8"),
            ("ARRAY<STRING>", arrays, "ARRAY<VARCHAR(2)>", "longer than"),
            ("MAP<STRING,INT>", maps, "MAP<CHAR(2),INT>", "key twice"),
            ("DECIMAL(9,1)", ["1", "100"], "DECIMAL(3,1)", "digits"),
            ("DECIMAL(9,0)", ["1", "100"], "DECIMAL(2,0)", "digits"),
            ("INT", ["1", "99999999"], "DATE", "years 1 to 9999"),
        ] {
            let error = transfer_values(format, written_type, &texts, read_type).unwrap_err();
            assert_message(error, "record 2: column c0: ", reason);
        }
        let times = ["2020-01-01 00:00:00.001", "2020-01-01 00:00:00.000001"];
        let error = transfer_values(format, "DATETIME", &times, "DATETIME").unwrap_err();
        assert_message(error, "record 2: column c0: ", "has microseconds");
    }
}

#[test]
fn null_in_a_required_column_is_rejected() {
    let mut columns = build_columns(&["ARRAY<INT>"]);
    let batches = [build_batch(&columns, &["[]", "null"])];
    for format in [Records, JAVA_ARROW] {
        columns[0].nullable = true;
        let body = encode_body(&columns, format, Identity, &batches).unwrap();
        columns[0].nullable = false;
        let error = decode_body(&columns, format, Identity, &body, 1).unwrap_err();
        assert_message(error, "record 2: column c0: ", "NOT NULL");
    }
}

#[test]
fn malformed_records_are_rejected_before_their_crc() {
    for (data_type, body, reason) in [
        ("TINYINT", &b"\x08\x80\x02"[..], "128 is outside the range"),
        ("BOOLEAN", b"\x08\x02", "expected 0 or 1"),
        ("INT", b"\x08\x02\x08\x02", "out of order"),
        ("INT", b"\x10\x02", "the number 2"),
        ("STRING", b"\x0a\xff\xff\xff\x7f", "at most 128 MiB"),
        ("ARRAY<INT>", b"\x0a\xff\xff\xff\x7f", "at most 8388608"),
        ("MAP<INT,INT>", b"\x0a\x01\x01", "NULL key"),
        ("MAP<INT,INT>", b"\x0a\x00\x01\x01", "0 keys, but 1 values"),
        ("TIMESTAMP", b"\x0a\x00\x02", "has nanoseconds"),
    ] {
        let columns = build_columns(&[data_type]);
        let error = decode_body(&columns, Records, Identity, body, 1).unwrap_err();
        assert_message(error, "record 1: ", reason);
    }
}

#[test]
fn char_is_padded_on_the_wire_only() {
    let strings = build_columns(&["STRING"]);
    for format in [Records, JAVA_ARROW] {
        let sent = transfer_values(format, "CHAR(3)", &["é", ""], "STRING").unwrap();
        assert_eq!(sent, build_batch(&strings, &["é  ", "   "]));
        let stored = transfer_values(format, "CHAR(3)", &["é", ""], "CHAR(3)").unwrap();
        assert_eq!(stored, build_batch(&strings, &["é", ""]));
    }
}

#[test]
fn arrow_scale_of_an_integral_decimal_is_never_guessed() {
    let columns = build_columns(&["DECIMAL(38,0)"]);
    let batches = [build_batch(&columns, &["5"])];
    let body = encode_body(&columns, JAVA_ARROW, Identity, &batches).unwrap();
    let error = decode_body(&columns, PYODPS_ARROW, Identity, &body, 9).unwrap_err();
    assert_message(error, "record 1: column c0: ", "has a fraction");
    let format = WireFormat::Arrow(ClientKind::from_user_agent(Some("curl/8")));
    let upload_error = decode_body(&columns, format, Identity, &body, 9).unwrap_err();
    assert_eq!(upload_error.kind(), ErrorKind::Unsupported);
    let download_error = encode_body(&columns, format, Identity, &batches).unwrap_err();
    assert_eq!(download_error, upload_error);
}

#[test]
fn arrow_batch_with_other_columns_is_rejected() {
    let columns = build_columns(&["STRUCT<a:INT>"]);
    let batches = [build_batch(&columns, &[r#"{"a":1}"#])];
    let body = encode_body(&columns, JAVA_ARROW, Identity, &batches).unwrap();
    let error = decode_body(&build_columns(&["INT"]), JAVA_ARROW, Identity, &body, 9).unwrap_err();
    assert_message(error, "the Arrow batch after 0 records", "2 arrays");
}

#[test]
fn highly_compressed_body_is_decoded_in_bounded_steps() {
    let columns = build_columns(&["STRING"]);
    let batch = build_batch(&columns, &["x".repeat(100_000).as_str(); 100]);
    let encoding = ContentEncoding::Zstd;
    let body = encode_body(&columns, Records, encoding, &[batch]).unwrap();
    let mut decoder = BodyDecoder::new(&columns, Records, encoding).unwrap();
    decoder.push(body.into());
    decoder.end_input();
    loop {
        match decoder.decode().unwrap() {
            DecodeStep::Batch(batch) => assert!(batch.num_rows() < 20),
            DecodeStep::End => break,
            DecodeStep::Pending | DecodeStep::NeedsInput => {}
        }
        assert!(decoder.buffered_bytes() < 3 * MIB);
    }
    assert_eq!(decoder.row_count(), 100);
}

#[test]
fn response_is_compressed_only_for_a_single_accepted_encoding() {
    let choose = |header| ContentEncoding::from_accept_encoding(Some(header));
    assert_eq!(choose("deflate"), ContentEncoding::Deflate);
    assert_eq!(choose("gzip, deflate"), Identity);
    assert!(ContentEncoding::from_content_encoding(Some("br")).is_err());
}

#[test]
fn buffers_that_a_frame_header_chooses_are_counted() {
    let columns = build_columns(&["BIGINT", "STRING"]);
    let mut zstd_encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    zstd_encoder.window_log(24).unwrap();
    zstd_encoder.write_all(PYODPS_BODY).unwrap();
    let compress_lz4 = |block_size, bytes: &[u8]| {
        let frame = FrameInfo::new().block_size(block_size);
        let mut encoder = FrameEncoder::with_frame_info(frame, Vec::new());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    };
    let (head, tail) = PYODPS_BODY.split_at(3);
    let small_frame = compress_lz4(BlockSize::Max64KB, head);
    let large_frame = compress_lz4(BlockSize::Max4MB, tail);
    for (encoding, body, expected_mib) in [
        (ContentEncoding::Zstd, zstd_encoder.finish().unwrap(), 16),
        (
            ContentEncoding::Lz4,
            compress_lz4(BlockSize::Max64KB, PYODPS_BODY),
            0,
        ),
        (
            ContentEncoding::Lz4,
            [small_frame, large_frame].concat(),
            12,
        ),
    ] {
        let mut decoder = BodyDecoder::new(&columns, Records, encoding).unwrap();
        decoder.push(body.into());
        decoder.end_input();
        while !matches!(decoder.decode().unwrap(), DecodeStep::End) {}
        assert_eq!(decoder.row_count(), 1);
        assert_eq!(decoder.buffered_bytes() / MIB, expected_mib, "{encoding:?}");
    }
}

#[test]
fn java_preview_has_struct_timestamps_at_every_depth() {
    let columns = build_columns(&["ARRAY<TIMESTAMP_NTZ>"]);
    let batch = build_batch(&columns, &[r#"["1970-01-01 00:00:02.000003"]"#]);
    let format = WireFormat::Preview(ClientKind::Java);
    let body = encode_body(&columns, format, Identity, &[batch]).unwrap();
    let mut reader = StreamReader::try_new(&body[..], None).unwrap();
    let batch = reader.next().unwrap().unwrap();
    let times = batch.column(0).as_list::<i32>().values().as_struct();
    assert_eq!(times["sec"].as_primitive::<Int64Type>().value(0), 2);
    assert_eq!(times["nano"].as_primitive::<Int32Type>().value(0), 3000);
}
