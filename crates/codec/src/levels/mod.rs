//! Converts between Arrow columns and Parquet leaves, by Dremel's shredding and assembly.

mod assemble;
mod leaf_array;
mod nested_levels;
mod nullability;
mod shred;

pub(crate) use assemble::{DictionaryPolicy, ExpansionLimit, assemble_column};
pub(crate) use shred::{shred_column, shred_column_in_parts};
