//! File formats and compression methods, and the file name extensions that identify them.

use std::str::FromStr;

use tunnel_types::{Error, Result, error, quote_text};

/// The suffix of an output file that is still being written. Input discovery skips such files.
pub const PARTIAL_FILE_SUFFIX: &str = ".tunnel-partial";

/// The format of an input or output file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Comma-separated values. On upload, other common delimiters are detected too.
    Csv,
    /// Tab-separated values.
    Tsv,
    /// Delimited text that is not declared to be CSV. For a table of one column, each line is one
    /// verbatim value.
    Text,
    /// One JSON object per line. On upload, one JSON array of objects is accepted too.
    JsonLines,
    /// Apache Parquet.
    Parquet,
    /// Arrow IPC. It is read in the file or the stream layout, and written in the file layout.
    Arrow,
    /// Arrow IPC, written in the stream layout.
    ArrowStream,
    /// An Avro container file. It is only read.
    Avro,
    /// An Excel workbook. It is written as `.xlsx`, and read as `.xlsm` and `.xls` too.
    Xlsx,
}

/// The compression method of a whole file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    /// One or more gzip members.
    Gzip,
    /// One or more Zstandard frames.
    Zstd,
    /// One or more bzip2 streams. It is only read.
    Bzip2,
    /// One or more xz streams. It is only read.
    Xz,
    /// A zip archive of one file. It is only read.
    Zip,
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::from_extension(name).ok_or_else(|| {
            error!(
                Invalid,
                "there is no format {}; use csv, tsv, text, jsonl, parquet, arrow, arrows, avro or xlsx",
                quote_text(name)
            )
        })
    }
}

impl Format {
    /// Returns the format that the extension of `name` indicates. A compression extension is
    /// ignored, so `a.csv.gz` is CSV.
    pub fn from_file_name(name: &str) -> Option<Self> {
        let mut base_name = get_base_name(name);
        if Compression::from_file_name(name).is_some() {
            base_name = base_name.rsplit_once('.')?.0;
        }
        Self::from_extension(base_name.rsplit_once('.')?.1)
    }

    fn from_extension(extension: &str) -> Option<Self> {
        match extension.to_ascii_lowercase().as_str() {
            "csv" => Some(Self::Csv),
            "tsv" | "tab" => Some(Self::Tsv),
            "txt" | "text" => Some(Self::Text),
            "jsonl" | "ndjson" | "json" => Some(Self::JsonLines),
            "parquet" | "pq" | "parq" => Some(Self::Parquet),
            "arrow" | "feather" | "ipc" => Some(Self::Arrow),
            "arrows" => Some(Self::ArrowStream),
            "avro" => Some(Self::Avro),
            "xlsx" | "xlsm" | "xlsb" | "xls" => Some(Self::Xlsx),
            _ => None,
        }
    }

    /// Returns whether the format is delimited text or JSON Lines.
    pub fn is_text(self) -> bool {
        match self {
            Self::Csv | Self::Tsv | Self::Text | Self::JsonLines => true,
            Self::Parquet | Self::Arrow | Self::ArrowStream | Self::Avro | Self::Xlsx => false,
        }
    }

    /// Returns the extension, without a dot, of files that are written in this format.
    pub fn extension(self) -> &'static str {
        match self {
            Self::Csv => "csv",
            Self::Tsv => "tsv",
            Self::Text => "txt",
            Self::JsonLines => "jsonl",
            Self::Parquet => "parquet",
            Self::Arrow => "arrow",
            Self::ArrowStream => "arrows",
            Self::Avro => "avro",
            Self::Xlsx => "xlsx",
        }
    }
}

impl Compression {
    /// Returns the compression method that the last extension of `name` indicates.
    pub fn from_file_name(name: &str) -> Option<Self> {
        let (_, extension) = get_base_name(name).rsplit_once('.')?;
        match extension.to_ascii_lowercase().as_str() {
            "gz" | "gzip" => Some(Self::Gzip),
            "zst" | "zstd" => Some(Self::Zstd),
            "bz2" | "bzip2" => Some(Self::Bzip2),
            "xz" => Some(Self::Xz),
            "zip" => Some(Self::Zip),
            _ => None,
        }
    }
}

/// Returns the last component of a path or URL.
fn get_base_name(name: &str) -> &str {
    let name = name.trim_end_matches('/');
    name.rsplit_once('/')
        .map_or(name, |(_, base_name)| base_name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn file_name_determines_format_and_compression() {
        for (name, format, compression) in [
            ("a.csv", Some(Format::Csv), None),
            (
                "s3://b/A.TSV.GZ",
                Some(Format::Tsv),
                Some(Compression::Gzip),
            ),
            (
                "out.ndjson.zst/",
                Some(Format::JsonLines),
                Some(Compression::Zstd),
            ),
            (
                "a.jsonl.bz2",
                Some(Format::JsonLines),
                Some(Compression::Bzip2),
            ),
            ("a.zip", None, Some(Compression::Zip)),
            ("a.gz", None, Some(Compression::Gzip)),
            ("a.csv/part-0", None, None),
            ("csv", None, None),
        ] {
            assert_eq!(Format::from_file_name(name), format, "{name}");
            assert_eq!(Compression::from_file_name(name), compression, "{name}");
        }
    }
}
