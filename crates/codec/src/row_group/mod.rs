//! Row groups: encoding rows, verifying what another process encoded, decoding, and
//! selecting rows.

mod decode;
mod dictionaries;
mod encode;
mod encoded;
mod partition;
mod parts;
mod select;
mod size_budget;
mod verify;

pub use decode::{
    decode_columns, decode_row_group, decode_row_group_with_dictionaries, validate_row_group_shape,
};
pub use dictionaries::remove_unreferenced_entries;
pub use encode::{encode_column, encode_row_group, encode_row_groups};
pub use encoded::RowGroup;
pub use parts::{PartAssembler, RowGroupPart};
pub use select::{refine_selection, select_rows, select_rows_with_arrays};
pub use verify::{
    compute_missing_statistics, encode_verified_row_groups, verify_and_pack_row_group,
    verify_row_group, verify_stored_row_group,
};
