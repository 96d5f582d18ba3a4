//! Reads a Parquet footer, and derives the Arrow schema that gives each column its meaning.
//!
//! The `parquet` crate drops the months of an INTERVAL and either the range or the precision of an
//! INT96, so both are read as bytes. They, and the other logical types that Arrow lacks, are marked
//! with extension types, which the cast interprets.

use std::sync::Arc;

use arrow_buffer::i256;
use arrow_schema::{DataType, Field, FieldRef, Fields, Schema, TimeUnit};
use base64::prelude::{BASE64_STANDARD, Engine};
use parquet::arrow::ARROW_SCHEMA_META_KEY;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::basic::{ConvertedType, LogicalType, Type as PhysicalType};
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataOptions, ParquetMetaDataReader};
use parquet::file::statistics::Statistics;
use parquet::schema::types::{SchemaDescriptor, Type as ParquetType, TypePtr};
use tunnel_codec::external_parquet;
use tunnel_runtime::cpu;
use tunnel_types::calendar::{DAY_RANGE, MICROS_RANGE};
use tunnel_types::cast::{
    LegacyCalendar, extension_names, has_interpreted_extension, set_extension_name,
};
use tunnel_types::{Result, Type, error};

use super::pandas_index::PANDAS_METADATA_KEY;
use super::parquet_file::ParquetFile;

const GEOPARQUET_METADATA_KEY: &str = "geo";
/// The size of an INT96 and of an INTERVAL.
const RAW_VALUE_BYTES: i32 = 12;

/// The footer of a file, with everything that its metadata says about the values.
pub(super) struct ParquetFooter {
    /// Its Arrow schema has the extension types and the pandas metadata.
    pub(super) metadata: ArrowReaderMetadata,
    pub(super) calendar: LegacyCalendar,
    /// For each field, whether it means more than its Parquet type says.
    is_annotated: Vec<bool>,
}

impl ParquetFooter {
    pub(super) fn read(file: &ParquetFile) -> Result<Self> {
        cpu::catch_panic(|| Self::parse(file)).map_err(|cause| file.classify_error(cause))
    }

    fn parse(file: &ParquetFile) -> Result<Self> {
        let stored = Arc::new(ParquetMetaDataReader::new().parse_and_finish(file)?);
        let plain = external_parquet::build_reader_metadata(expose_raw_values(file, &stored)?)?;
        let entries = stored.file_metadata().key_value_metadata();
        let get_value = |key: &str| {
            let entry = entries?.iter().find(|entry| entry.key == key)?;
            Some(entry.value.as_deref().unwrap_or_default())
        };
        let writer_schema = match get_value(ARROW_SCHEMA_META_KEY) {
            Some(encoded) => decode_arrow_schema(file, encoded)?,
            None => Schema::empty(),
        };
        let calendar = LegacyCalendar::from_metadata(get_value);
        let mut annotator = Annotator {
            footer: &stored,
            calendar,
            geoparquet: get_value(GEOPARQUET_METADATA_KEY)
                .and_then(|json| serde_json::from_str(json).ok())
                .unwrap_or_default(),
            leaf_index: 0,
        };
        let plain_fields = plain.schema().fields();
        let fields = annotator.annotate_fields(plain_fields, Some(writer_schema.fields()), 0);
        let field_pairs = fields.iter().zip(plain_fields);
        let is_annotated: Vec<_> = field_pairs.map(|(field, plain)| field != plain).collect();
        let mut schema = Schema::new(fields);
        let pandas_metadata = get_value(PANDAS_METADATA_KEY)
            .map(str::to_owned)
            .or_else(|| writer_schema.metadata.get(PANDAS_METADATA_KEY).cloned());
        let has_pandas_metadata = pandas_metadata.is_some();
        if let Some(json) = pandas_metadata {
            schema.metadata.insert(PANDAS_METADATA_KEY.to_owned(), json);
        }
        let metadata = if has_pandas_metadata || is_annotated.contains(&true) {
            let options = ArrowReaderOptions::new().with_schema(Arc::new(schema));
            ArrowReaderMetadata::try_new(plain.metadata().clone(), options)?
        } else {
            plain
        };
        Ok(Self {
            metadata,
            calendar,
            is_annotated,
        })
    }

    /// Returns whether the stored values of a field mean the same in a table's data file, which has
    /// none of this footer's metadata, as a column of `data_type`.
    pub(super) fn is_self_describing(&self, field_index: usize, data_type: &Type) -> bool {
        let is_temporal = |leaf: &&Type| matches!(leaf, Type::Date | Type::Timestamp(_));
        let needs_rebase =
            self.calendar.affects_dates() && data_type.leaves().iter().any(is_temporal);
        !self.is_annotated[field_index] && !needs_rebase
    }

    pub(super) fn count_rows(&self) -> u64 {
        self.metadata.metadata().file_metadata().num_rows() as u64
    }
}

fn decode_arrow_schema(file: &ParquetFile, encoded: &str) -> Result<Schema> {
    let schema = cpu::catch_panic(|| {
        let bytes = BASE64_STANDARD
            .decode(encoded)
            .map_err(|cause| error!(BadData, "{cause}"))?;
        Ok(arrow_ipc::convert::try_schema_from_ipc_buffer(&bytes)?)
    });
    schema.map_err(|cause| {
        error!(
            Unsupported,
            "{}: its Arrow schema is invalid or has an unknown type, such as a 128-bit integer \
             ({cause}); convert such columns to text or a decimal first",
            file.name
        )
        .with_source(cause)
    })
}

/// Returns the footer with each INT96 and INTERVAL declared as plain bytes, whose pages are equal.
fn expose_raw_values(
    file: &ParquetFile,
    footer: &Arc<ParquetMetaData>,
) -> Result<Arc<ParquetMetaData>> {
    let schema = footer.file_metadata().schema_descr();
    let mut leaves = schema.columns().iter();
    if !leaves.any(|leaf| is_read_as_bytes(leaf.self_type())) {
        return Ok(footer.clone());
    }
    let raw_schema = SchemaDescriptor::new(replace_raw_types(&schema.root_schema_ptr())?);
    let options = ParquetMetaDataOptions::new().with_schema(Arc::new(raw_schema));
    let reader = ParquetMetaDataReader::new().with_metadata_options(Some(options));
    Ok(Arc::new(reader.parse_and_finish(file)?))
}

fn is_read_as_bytes(leaf: &ParquetType) -> bool {
    leaf.get_physical_type() == PhysicalType::INT96
        || leaf.get_basic_info().converted_type() == ConvertedType::INTERVAL
}

fn replace_raw_types(node: &TypePtr) -> Result<TypePtr> {
    Ok(match node.as_ref() {
        ParquetType::GroupType { basic_info, fields } => Arc::new(ParquetType::GroupType {
            basic_info: basic_info.clone(),
            fields: fields
                .iter()
                .map(replace_raw_types)
                .collect::<Result<_>>()?,
        }),
        leaf if is_read_as_bytes(leaf) => {
            ParquetType::primitive_type_builder(leaf.name(), PhysicalType::FIXED_LEN_BYTE_ARRAY)
                .with_length(RAW_VALUE_BYTES)
                .with_repetition(leaf.get_basic_info().repetition())
                .build()?
                .into()
        }
        ParquetType::PrimitiveType { .. } => node.clone(),
    })
}

/// Visits the fields in the order of their Parquet leaves.
///
/// A hint is the field that the writer recorded in its Arrow schema. Only its meaning is applied,
/// never its memory layout, and only if the stored type fits it, since tools copy stale metadata.
struct Annotator<'a> {
    footer: &'a ParquetMetaData,
    calendar: LegacyCalendar,
    /// The GeoParquet metadata, which is null if the file has none.
    geoparquet: serde_json::Value,
    leaf_index: usize,
}

impl Annotator<'_> {
    fn annotate_fields(&mut self, fields: &Fields, hints: Option<&Fields>, depth: usize) -> Fields {
        let annotate = |(index, field): (usize, &FieldRef)| {
            let hint = hints.and_then(|hints| {
                let same_position = hints.get(index).filter(|hint| hint.name() == field.name());
                same_position.or_else(|| Some(hints.find(field.name())?.1))
            });
            self.annotate_field(field, hint, depth)
        };
        fields.iter().enumerate().map(annotate).collect()
    }

    fn annotate_field(&mut self, field: &Field, hint: Option<&FieldRef>, depth: usize) -> FieldRef {
        use DataType::*;
        let hint_type = hint.map(|hint| match hint.data_type() {
            Dictionary(_, value_type) => value_type,
            hint_type => hint_type,
        });
        let hint_child = match hint_type {
            Some(
                List(child)
                | LargeList(child)
                | FixedSizeList(child, _)
                | ListView(child)
                | LargeListView(child)
                | Map(child, _),
            ) => Some(child),
            _ => None,
        };
        let set_type = |data_type| field.clone().with_data_type(data_type);
        let mut field = match field.data_type() {
            List(element) => set_type(List(self.annotate_field(element, hint_child, depth + 1))),
            Map(entries, is_sorted) => {
                let entries = self.annotate_field(entries, hint_child, depth + 1);
                set_type(Map(entries, *is_sorted))
            }
            Struct(children) => {
                let hints = match hint_type {
                    Some(Struct(hints)) => Some(hints),
                    _ => None,
                };
                let is_variant = self.is_variant(field);
                let group = set_type(Struct(self.annotate_fields(children, hints, depth + 1)));
                if is_variant {
                    set_extension_name(group, extension_names::VARIANT)
                } else {
                    group
                }
            }
            _ => {
                let leaf = self.annotate_leaf(field, hint_type, depth == 0);
                self.leaf_index += 1;
                leaf
            }
        };
        if let Some(hint) = hint.filter(|hint| has_interpreted_extension(hint)) {
            field.set_metadata(hint.metadata().clone());
        }
        Arc::new(field)
    }

    /// Returns whether `field`, whose leaves are next, is a group with the logical type VARIANT.
    fn is_variant(&self, field: &Field) -> bool {
        let schema = self.footer.file_metadata().schema_descr();
        let Some(leaf) = schema.columns().get(self.leaf_index) else {
            return false;
        };
        let mut node = schema.get_column_root(self.leaf_index);
        for name in &leaf.path().parts()[1..] {
            let logical_type = node.get_basic_info().logical_type_ref();
            if matches!(logical_type, Some(LogicalType::Variant(_))) {
                return node.name() == field.name();
            }
            match node.get_fields().iter().find(|child| child.name() == name) {
                Some(child) if child.is_group() => node = child,
                _ => break,
            }
        }
        false
    }

    fn annotate_leaf(&self, field: &Field, hint: Option<&DataType>, is_top_level: bool) -> Field {
        use DataType::*;
        let file_metadata = self.footer.file_metadata();
        let leaf = file_metadata.schema_descr().column(self.leaf_index);
        let extension_name = match (leaf.logical_type_ref(), leaf.converted_type()) {
            _ if leaf.physical_type() == PhysicalType::INT96 => {
                // Spark, Hive and Trino store instants, and Impala stores local times.
                let writer = file_metadata.created_by().unwrap_or_default();
                if writer.starts_with("impala") || matches!(hint, Some(Timestamp(_, None))) {
                    extension_names::INT96_LOCAL
                } else {
                    extension_names::INT96_INSTANT
                }
            }
            (_, ConvertedType::INTERVAL) => extension_names::INTERVAL,
            (Some(LogicalType::Uuid), _) => extension_names::UUID,
            (_, ConvertedType::ENUM) => extension_names::TEXT,
            (Some(LogicalType::Geometry(_) | LogicalType::Geography(_)), _)
            | (_, ConvertedType::BSON) => extension_names::DOCUMENT,
            _ if is_top_level && self.geoparquet["columns"][field.name()]["encoding"] == "WKB" => {
                extension_names::DOCUMENT
            }
            _ if is_top_level && self.has_out_of_range_value(field.data_type()) => {
                extension_names::OUT_OF_RANGE
            }
            _ => match (field.data_type(), hint) {
                (Binary, Some(Utf8 | LargeUtf8 | Utf8View)) => extension_names::TEXT,
                (Int64, Some(hint @ (Duration(_) | Timestamp(..) | Time64(_) | Date64)))
                | (Int32, Some(hint @ Time32(_))) => {
                    return field.clone().with_data_type(hint.clone());
                }
                _ => return field.clone(),
            },
        };
        set_extension_name(field.clone(), extension_name)
    }

    /// Returns whether the next leaf's statistics show a value that its column type cannot hold.
    fn has_out_of_range_value(&self, arrow_type: &DataType) -> bool {
        let convert_range = |start: i64, end: i64| i256::from(start)..=i256::from(end);
        let (min_micros, max_micros) = MICROS_RANGE.into_inner();
        let range = match arrow_type {
            DataType::Date32 | DataType::Timestamp(..) if self.calendar.affects_dates() => {
                return false;
            }
            DataType::Date32 => convert_range(*DAY_RANGE.start(), *DAY_RANGE.end()),
            DataType::Timestamp(TimeUnit::Microsecond, _) => convert_range(min_micros, max_micros),
            DataType::Timestamp(TimeUnit::Millisecond, _) => {
                convert_range(min_micros / 1000, max_micros / 1000)
            }
            DataType::Decimal256(..) => {
                let Some(range) = Type::from_arrow(arrow_type)
                    .ok()
                    .and_then(|data_type| data_type.integer_range())
                else {
                    return true;
                };
                i256::from_i128(*range.start())..=i256::from_i128(*range.end())
            }
            _ => return false,
        };
        let row_groups = self.footer.row_groups().iter();
        row_groups
            .filter_map(|row_group| row_group.column(self.leaf_index).statistics())
            .flat_map(get_integer_bounds)
            .flatten()
            .any(|bound| !range.contains(&bound))
    }
}

/// Returns the minimum and the maximum of a chunk of integers or decimals.
fn get_integer_bounds(statistics: &Statistics) -> [Option<i256>; 2] {
    let parse_bound = |bytes: &[u8]| {
        let mut bytes = bytes.to_vec();
        if matches!(statistics, Statistics::Int32(_) | Statistics::Int64(_)) {
            bytes.reverse();
        }
        let mut extended = [if *bytes.first()? < 0x80 { 0 } else { 0xff }; 32];
        extended[32_usize.checked_sub(bytes.len())?..].copy_from_slice(&bytes);
        Some(i256::from_be_bytes(extended))
    };
    [statistics.min_bytes_opt(), statistics.max_bytes_opt()].map(|bytes| parse_bound(bytes?))
}
