//! Decodes untrusted Arrow IPC messages, within the size limits whatever their headers declare.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{AnyDictionaryArray, Array, ArrayRef, RecordBatch, make_array};
use arrow_buffer::Buffer;
use arrow_flight::FlightData;
use arrow_ipc::{Message, MessageHeader, reader};
use arrow_schema::{DataType, SchemaRef};
use tunnel_codec::ipc::{build_batch_too_large_error, saturating_sum, validate_declared_size};
use tunnel_proto::limits::MAX_DECOMPRESSED_BATCH_BYTES;
use tunnel_runtime::cpu;
use tunnel_types::arrays::get_offsets_and_bytes;
use tunnel_types::limits::{MAX_ROW_GROUP_BYTES, MIB};
use tunnel_types::{ErrorKind, Result, bail, error};

use super::text_columns::read_with_fast_text_validation;

/// A stream's dictionaries, by id.
type Dictionaries = Arc<HashMap<i64, ArrayRef>>;

/// The state of one IPC stream.
pub(super) struct IpcDecoder {
    schema: SchemaRef,
    dictionaries: Dictionaries,
    /// The CRC of the schema and the dictionaries so far, which determine what a batch's bytes
    /// mean.
    context_crc: u32,
}

impl IpcDecoder {
    /// Reads the schema from a stream's first message.
    pub(super) fn new(message: &FlightData) -> Result<Self> {
        let Some(ipc_schema) = parse_header(message)?.header_as_schema() else {
            bail!(
                Invalid,
                "a DoPut's first message must hold its descriptor and its schema"
            );
        };
        // Arrow panics on some malformed schemas.
        let schema = cpu::catch_panic(|| Ok(arrow_ipc::convert::try_fb_to_schema(ipc_schema)?))
            .map_err(|error| error.with_kind(ErrorKind::BadData))?;
        Ok(Self {
            schema: Arc::new(schema),
            dictionaries: Dictionaries::default(),
            context_crc: crc32fast::hash(&message.data_header),
        })
    }

    pub(super) fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// Returns the batch in `message` without decoding it, or stores its dictionary.
    pub(super) async fn push(&mut self, message: FlightData) -> Result<Option<IpcBatch>> {
        let header = parse_header(&message)?;
        if let Some(batch) = header.header_as_record_batch() {
            return Ok(Some(IpcBatch {
                row_count: batch.length() as u64,
                estimated_decoded_bytes: validate_declared_size(batch, &message.data_body)?,
                crc: self.compute_crc(&message),
                schema: self.schema.clone(),
                dictionaries: self.dictionaries.clone(),
                message,
            }));
        }
        if header.header_type() != MessageHeader::DictionaryBatch {
            bail!(
                Invalid,
                "after its schema, a DoPut's messages must be batches and their dictionaries"
            );
        }
        self.context_crc = self.compute_crc(&message);
        let schema = self.schema.clone();
        let dictionaries = self.dictionaries.clone();
        self.dictionaries =
            cpu::spawn(move || add_dictionary(dictionaries, &schema, &message)).await?;
        Ok(None)
    }

    fn compute_crc(&self, message: &FlightData) -> u32 {
        let mut hasher = crc32fast::Hasher::new_with_initial(self.context_crc);
        hasher.update(&message.data_header);
        hasher.update(&message.data_body);
        hasher.finalize()
    }
}

/// A record batch that is not decoded yet.
pub(super) struct IpcBatch {
    pub(super) row_count: u64,
    pub(super) estimated_decoded_bytes: usize,
    /// Covers the message, the schema and the dictionaries, so equal CRCs imply equal rows.
    pub(super) crc: u32,
    message: FlightData,
    schema: SchemaRef,
    dictionaries: Dictionaries,
}

impl IpcBatch {
    pub(super) fn body_bytes(&self) -> usize {
        self.message.data_body.len()
    }

    pub(super) fn decode(self) -> Result<RecordBatch> {
        let header = parse_header(&self.message)?;
        let ipc_batch = header
            .header_as_record_batch()
            .ok_or_else(|| error!(Internal, "a deferred Flight message is not a record batch"))?;
        let body = Buffer::from(self.message.data_body.clone());
        let batch = read_with_fast_text_validation(self.schema, |schema| {
            let version = header.version();
            reader::read_record_batch(&body, ipc_batch, schema, &self.dictionaries, None, &version)
        })?;
        let column_sizes = batch
            .columns()
            .iter()
            .map(|array| estimate_expanded_size(array));
        if saturating_sum(column_sizes) > MAX_ROW_GROUP_BYTES {
            return Err(build_batch_too_large_error());
        }
        Ok(batch)
    }
}

fn parse_header(message: &FlightData) -> Result<Message<'_>> {
    // The flatbuffers error cannot be a source: without that crate's `std` feature, it does not
    // implement `std::error::Error`.
    arrow_ipc::root_as_message(&message.data_header)
        .map_err(|cause| error!(BadData, "a Flight message is not Arrow IPC: {cause}"))
}

/// Returns `dictionaries` with the dictionary in `message` added.
fn add_dictionary(
    mut dictionaries: Dictionaries,
    schema: &SchemaRef,
    message: &FlightData,
) -> Result<Dictionaries> {
    let header = parse_header(message)?;
    let no_values_error = || error!(BadData, "a dictionary has no values");
    let dictionary = header
        .header_as_dictionary_batch()
        .ok_or_else(no_values_error)?;
    validate_declared_size(
        dictionary.data().ok_or_else(no_values_error)?,
        &message.data_body,
    )?;
    let body = Buffer::from(&message.data_body[..]);
    reader::read_dictionary(
        &body,
        dictionary,
        schema,
        Arc::make_mut(&mut dictionaries),
        &header.version(),
    )?;
    let sizes = dictionaries
        .values()
        .map(|values| values.to_data().get_slice_memory_size());
    let total_bytes = sizes.sum::<Result<usize, _>>()?;
    if total_bytes > MAX_DECOMPRESSED_BATCH_BYTES {
        bail!(
            Limit,
            "the dictionaries hold {total_bytes} bytes, which is more than {} MiB; send plain values",
            MAX_DECOMPRESSED_BATCH_BYTES / MIB
        );
    }
    Ok(dictionaries)
}

/// Returns an upper bound on the bytes that `array` takes once no two rows share a value, as they
/// may in dictionary, view and run-end encoded arrays.
fn estimate_expanded_size(array: &dyn Array) -> usize {
    if let Some(dictionary) = array.as_any_dictionary_opt()
        && !dictionary.values().is_empty()
    {
        return estimate_expanded_dictionary_size(dictionary);
    }
    let data = array.to_data();
    let children = data.child_data().iter().cloned().map(make_array);
    match array.data_type() {
        DataType::Utf8View => array
            .as_string_view()
            .lengths()
            .map(|length| length as usize)
            .sum(),
        DataType::BinaryView => array
            .as_binary_view()
            .lengths()
            .map(|length| length as usize)
            .sum(),
        DataType::RunEndEncoded(..) => array
            .len()
            .saturating_mul(children.map(|child| estimate_max_value_size(&child)).sum()),
        DataType::ListView(_) | DataType::LargeListView(_) => array
            .len()
            .saturating_mul(children.map(|child| estimate_expanded_size(&child)).sum()),
        _ if data.child_data().is_empty() => data.get_slice_memory_size().unwrap_or(usize::MAX),
        _ => saturating_sum(children.map(|child| estimate_expanded_size(&child))),
    }
}

fn estimate_expanded_dictionary_size(dictionary: &dyn AnyDictionaryArray) -> usize {
    let values = dictionary.values();
    let get_value_size =
        |key: usize| match (get_offsets_and_bytes(values), values.as_string_opt::<i64>()) {
            (Some((offsets, _)), _) => (offsets[key + 1] - offsets[key]) as usize,
            (_, Some(strings)) => strings.value_length(key) as usize,
            _ => values
                .as_string_view_opt()
                .map_or(0, |strings| strings.value(key).len()),
        };
    match values.data_type() {
        DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View | DataType::Binary => dictionary
            .normalized_keys()
            .into_iter()
            .map(get_value_size)
            .sum(),
        _ => dictionary
            .len()
            .saturating_mul(estimate_max_value_size(values)),
    }
}

/// Returns an upper bound on the expanded size of any one element of `values`.
fn estimate_max_value_size(values: &dyn Array) -> usize {
    if let Some(width) = values.data_type().primitive_width() {
        return width;
    }
    match get_offsets_and_bytes(values) {
        Some((offsets, _)) => offsets
            .array_windows()
            .map(|[start, end]| end - start)
            .max()
            .unwrap_or(0) as usize,
        None => estimate_expanded_size(values),
    }
}

#[cfg(test)]
mod tests {
    use arrow_array::{DictionaryArray, Int32Array, StringArray};

    use super::*;

    #[test]
    fn dictionary_size_counts_each_value_once_per_row() {
        let values = StringArray::from(vec!["a".repeat(1000), "b".into()]);
        let array = DictionaryArray::new(Int32Array::from(vec![0, 0, 1, 0]), Arc::new(values));
        assert_eq!(estimate_expanded_size(&array), 3001);
    }

    #[test]
    fn message_that_is_not_ipc_is_bad_data() {
        let message = FlightData::new().with_data_header(&b"not ipc"[..]);
        assert_eq!(
            IpcDecoder::new(&message).err().unwrap().kind(),
            ErrorKind::BadData
        );
    }
}
