//! Hashes that identify an upload across runs and shards.
//!
//! They are stored in journals, blocks and shard records, so the hashed text is a stored format.

use std::fmt::Display;

use tunnel_formats::fingerprint::{encode_partition_values, encode_read_options, encode_string};
use tunnel_formats::input::Source;
use tunnel_types::{Target, UpsertOptions};
use xxhash_rust::xxh3::xxh3_128;

use super::options::UploadOptions;
use super::worker::WorkerAssignment;

#[derive(Clone)]
pub(super) struct Fingerprint {
    /// Equal for uploads of the same unmodified files to the same target, whatever their options.
    pub(super) input_hash: String,
    /// Changes with any option that affects parsing or block boundaries.
    options_hash: String,
    /// Changes if either of the others does.
    pub(super) combined_hash: String,
}

impl Fingerprint {
    pub(super) fn new(
        sources: &[Box<dyn Source>],
        target: &Target,
        options: &UploadOptions,
    ) -> Self {
        // Another release may split the input differently, so its blocks must not be reused.
        let options_hash = hash_options(env!("CARGO_PKG_VERSION"), sources, options);
        Self::from_hashes(hash_input(sources, target), options_hash)
    }

    fn from_hashes(input_hash: String, options_hash: String) -> Self {
        Self {
            combined_hash: hash_text(&format!("{input_hash}{options_hash}")),
            input_hash,
            options_hash,
        }
    }

    /// Returns `FinishShardRequest.input`, which is equal for shards that split the same input alike.
    pub(super) fn format_shard_input(
        &self,
        split_hash: u64,
        columnar_hash: Option<u64>,
        block_bytes: u64,
    ) -> String {
        let base = format!("{split_hash:016x} {block_bytes} {}", self.options_hash);
        match columnar_hash {
            Some(hash) => format!("{base}\n{hash:016x}"),
            None => base,
        }
    }
}

fn hash_input(sources: &[Box<dyn Source>], target: &Target) -> String {
    let versions = encode_list(sources.iter().map(|source| {
        format!(
            "({}, {})",
            encode_string(&source.encode_identity()),
            encode_string(&source.encode_version())
        )
    }));
    hash_text(&format!("{versions} {target}"))
}

fn hash_options(release: &str, sources: &[Box<dyn Source>], options: &UploadOptions) -> String {
    let shard_count = options.assignment().map(|assignment| match assignment {
        WorkerAssignment::Shard(shard) => shard.count(),
        WorkerAssignment::Block { .. } => 0,
    });
    let fields = [
        release.to_owned(),
        encode_list(
            sources
                .iter()
                .map(|source| encode_partition_values(source.partition_values())),
        ),
        encode_read_options(options.format, &options.text),
        options.strict_schema.to_string(),
        options.max_bad_records.is_some().to_string(),
        encode_option(options.block_bytes),
        encode_option(shard_count),
    ];
    let schema_parameter = options.session.schema_mode.get_parameter_name();
    let upsert_field = options
        .session
        .upsert
        .as_ref()
        .and_then(encode_upsert_options);
    let source_column_field = options
        .source_column
        .as_deref()
        .map(|name| format!("source_column={}", encode_string(name)));
    let fields = fields
        .iter()
        .map(String::as_str)
        .chain(schema_parameter)
        .chain(upsert_field.as_deref())
        .chain(source_column_field.as_deref());
    hash_text(&fields.collect::<Vec<_>>().join(" "))
}

/// Returns `None` if no option is set, as in every worker of a shared session.
fn encode_upsert_options(options: &UpsertOptions) -> Option<String> {
    options.find_set_parameter()?;
    let fields = [
        options.key.as_slice(),
        options.order_by.as_slice(),
        options.delete_where.as_slice(),
        options.update_columns.as_slice(),
    ];
    let encode_values =
        |values: &[String]| encode_list(values.iter().map(|value| encode_string(value)));
    Some(encode_list(fields.into_iter().map(encode_values)))
}

fn encode_list(items: impl Iterator<Item = String>) -> String {
    format!("[{}]", items.collect::<Vec<_>>().join(", "))
}

fn encode_option(value: Option<impl Display>) -> String {
    value.map_or_else(|| "None".to_owned(), |value| format!("Some({value})"))
}

fn hash_text(text: &str) -> String {
    format!("{:032x}", xxh3_128(text.as_bytes()))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tunnel_codec::mapping::Destination;
    use tunnel_formats::Format;
    use tunnel_formats::input::{EmitTask, InferenceScope, ReadContext, SchemaInference};
    use tunnel_types::{Result, SessionId, Shard};

    use super::super::worker::WorkerOptions;
    use super::*;

    /// The metadata of a file that the `tunnel` binary of release 0.1.0 uploaded. The expected
    /// hashes are those that it stored.
    struct RecordedSource {
        path: String,
        partition_values: Vec<(String, Option<String>)>,
    }

    impl Source for RecordedSource {
        fn name(&self) -> &str {
            &self.path
        }

        fn encode_identity(&self) -> String {
            format!("\"{}\"", self.path)
        }

        fn encode_version(&self) -> String {
            "4 1799364366.178133213 1799364366.178133213".into()
        }

        fn partition_values(&self) -> &[(String, Option<String>)] {
            &self.partition_values
        }

        fn split_into_tasks(
            &self,
            _: &Arc<Destination>,
            _: &Arc<ReadContext>,
            _: EmitTask,
        ) -> Result<()> {
            unreachable!("a fingerprint reads only metadata")
        }

        fn infer_schema(
            &self,
            _: &ReadContext,
            _: InferenceScope,
            _: &mut SchemaInference,
        ) -> Result<bool> {
            unreachable!("a fingerprint reads only metadata")
        }
    }

    fn compute_fingerprint(options: &UploadOptions) -> Fingerprint {
        let sources = ["1", "2"].map(|value| -> Box<dyn Source> {
            Box::new(RecordedSource {
                path: format!("/tmp/sdkpin/in/p={value}/a.csv"),
                partition_values: vec![("p".into(), Some(value.into()))],
            })
        });
        let input_hash = hash_input(&sources, &"default.t".parse().unwrap());
        Fingerprint::from_hashes(input_hash, hash_options("0.1.0", &sources, options))
    }

    #[test]
    fn journal_hashes_match_the_stored_format() {
        let fingerprint = compute_fingerprint(&UploadOptions::default());
        assert_eq!(fingerprint.input_hash, "ea334f9d9f66a03bed95eb297a77e3ba");
        assert_eq!(
            fingerprint.combined_hash,
            "f6a2e4a43109a6dfaef97c0456e92232"
        );
    }

    #[test]
    fn shard_input_and_block_source_match_the_stored_format() {
        let mut options = UploadOptions {
            format: Some(Format::Csv),
            strict_schema: false,
            max_bad_records: Some(1000),
            block_bytes: Some(1 << 20),
            worker: Some(WorkerOptions {
                session: SessionId(1),
                assignment: WorkerAssignment::Shard(Shard::new(0, 2).unwrap()),
            }),
            ..UploadOptions::default()
        };
        options.text.header = Some(true);
        let fingerprint = compute_fingerprint(&options);
        assert_eq!(
            fingerprint.format_shard_input(0x01dc_567b_e3e7_1c03, None, 1 << 20),
            "01dc567be3e71c03 1048576 5069a604e11af0ed9726c491a7139ba7"
        );
        assert_eq!(
            fingerprint.combined_hash,
            "ca8026db9409c280bb0477c3d08c8151"
        );
    }
}
