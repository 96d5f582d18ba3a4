//! Fuzzes binary input: batches as a server receives them, and files in every binary format.
//!
//! The first byte of an input selects its kind.

mod containers;
mod files;
mod wire;

use tunnel_formats::Format;

use crate::harness::run_on_cpu_pool;

/// Decodes the input, and checks that the rows can be encoded and stored.
pub fn check_input(input: &[u8]) {
    let Some((selector, rest)) = input.split_first() else {
        return;
    };
    run_on_cpu_pool(|| match selector & 7 {
        containers::AVRO_KIND => files::check_file(rest, Format::Avro),
        containers::ARCHIVE_KIND => files::check_file(rest, Format::Csv),
        files::PARQUET_KIND => files::check_file(rest, Format::Parquet),
        files::ARROW_KIND => files::check_file(rest, Format::Arrow),
        kind => wire::check_stream(kind, rest),
    });
}

/// Returns the seed corpus.
pub fn generate_seeds() -> Vec<Vec<u8>> {
    [
        wire::generate_seeds(),
        files::generate_seeds(),
        containers::generate_seeds(),
    ]
    .concat()
}
