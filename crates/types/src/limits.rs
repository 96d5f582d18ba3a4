//! The limits of the data model, and the row group size that writers aim for.

/// One mebibyte.
pub const MIB: usize = 1 << 20;

/// The maximum size of one row.
pub const MAX_RECORD_BYTES: usize = 128 * MIB;
/// The maximum number of fields in a record of delimited text, or of keys in a JSON record.
pub const MAX_RECORD_FIELDS: usize = 100_000;
/// The maximum number of items in one nested value that is parsed from text. Each element, key and
/// member counts, at any depth, and so does each leaf of an omitted, NULL or empty value.
pub const MAX_NESTED_ITEMS: usize = 8 << 20;
/// The maximum size of a row group, both compressed and decompressed.
pub const MAX_ROW_GROUP_BYTES: usize = 256 * MIB;
/// The maximum number of values in a row group, including NULLs.
pub const MAX_ROW_GROUP_VALUES: usize = 32 << 20;
/// The maximum number of rows in a batch or a row group.
pub const MAX_BATCH_ROWS: usize = 1 << 20;
/// The maximum number of columns in a table. Each leaf of a nested column counts as one.
pub const MAX_COLUMNS: usize = 10_000;
/// The maximum nesting depth of a type.
pub const MAX_NESTING_DEPTH: usize = 20;
/// The maximum number of partition columns in a table.
pub const MAX_PARTITION_COLUMNS: usize = 16;
/// The maximum length of a partition value's text.
pub const MAX_PARTITION_VALUE_BYTES: usize = 250;
/// The maximum number of blocks in an upload session. Block ids are less than this.
pub const MAX_BLOCKS: u32 = 1_000_000;

/// The row count at which a writer closes a row group.
pub const TARGET_ROW_GROUP_ROWS: usize = 122_880;
/// The in-memory size at which a writer closes a row group.
pub const TARGET_ROW_GROUP_BYTES: usize = 32 * MIB;
