//! The transport and process options of uploads and downloads.

use clap::{Args, ValueEnum};
use tunnel_client::BatchEncoding;

use super::parsers::parse_bool;
use crate::output::console::Console;

#[derive(Clone, Copy, ValueEnum)]
enum Compression {
    #[value(alias = "true")]
    Auto,
    Zstd,
    #[value(alias = "false")]
    None,
}

#[derive(Args)]
#[command(next_help_heading = "Transfer")]
pub(crate) struct TransferArgs {
    /// [-cp] The wire encoding of rows: Parquet column chunks (auto), zstd-compressed protobuf, or plain protobuf
    #[arg(long, value_enum, default_value = "auto", ignore_case = true)]
    compress: Compression,
    /// [-t, -threads] The number of worker threads. Defaults to one for each core
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Starts from the beginning instead of resuming an unfinished run of the same command
    #[arg(long)]
    pub(crate) restart: bool,
    /// [-time] Also prints the elapsed time and throughput
    #[arg(long, value_name = "BOOL", value_parser = parse_bool, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    time: Option<bool>,
    #[arg(long, hide = true)]
    quota_name: Option<String>,
}

impl TransferArgs {
    pub(crate) fn get_encoding(&self) -> BatchEncoding {
        match self.compress {
            Compression::Auto => BatchEncoding::Parquet,
            Compression::Zstd => BatchEncoding::Zstd,
            Compression::None => BatchEncoding::Plain,
        }
    }

    /// Applies the options that affect the whole process. Must precede any use of the CPU pool.
    pub(crate) fn configure_process(&self, console: &Console) {
        if let Some(thread_count) = self.threads {
            tunnel_runtime::cpu::set_thread_count(thread_count.into());
        }
        if self.quota_name.is_some() {
            console.print_notice("-qn has no effect, since Tunnel has no quotas");
        }
    }

    /// Prints the elapsed time and throughput, if they were requested.
    pub(crate) fn print_timing(&self, console: &Console, row_count: u64) {
        if self.time == Some(true) {
            let seconds = console.elapsed_seconds();
            let rows_per_second = row_count as f64 / seconds;
            console.print_notice(&format!(
                "took {seconds:.3} s, at {rows_per_second:.0} rows a second"
            ));
        }
    }
}
