//! Which children of a nested type have a definition level of their own.

use tunnel_types::Type;

/// Returns whether a child of `parent_type` is OPTIONAL. Only a map's key is REQUIRED.
pub(super) fn is_nullable_child(parent_type: &Type, child_index: usize) -> bool {
    !(child_index == 0 && matches!(parent_type, Type::Map(..)))
}
