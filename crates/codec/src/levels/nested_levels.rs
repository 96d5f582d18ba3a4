//! Computes the levels of a nested column, one step at a time on the path from the column to a leaf.

use std::ops::Range;

use arrow_buffer::NullBuffer;

/// The ascending indexes of some entries of an array.
#[derive(Clone)]
pub(super) enum Entries {
    Range(Range<u32>),
    Indexes(Vec<u32>),
}

impl Entries {
    fn len(&self) -> usize {
        match self {
            Self::Range(range) => range.len(),
            Self::Indexes(indexes) => indexes.len(),
        }
    }

    /// Returns the indexes, followed by a padding index of 0.
    fn to_padded_indexes(&self) -> Vec<u32> {
        match self {
            Self::Range(range) => range.clone().chain([0]).collect(),
            Self::Indexes(indexes) => [indexes, &[0][..]].concat(),
        }
    }
}

/// The levels down to one array of a nested column.
///
/// Nullness and list lengths are unpredictable, so the loops here do not branch on them.
#[derive(Clone)]
pub(super) struct NestedLevels {
    pub(super) definition: Vec<u8>,
    pub(super) repetition: Vec<u8>,
    /// The array's entry for each definition level that is `entry_level`.
    pub(super) entries: Entries,
    /// Any lower definition level stands for a NULL or an empty list above the array.
    entry_level: u8,
    /// The number of lists that enclose the array.
    list_depth: u8,
}

impl NestedLevels {
    /// Returns the levels of a top-level array.
    pub(super) fn for_rows(row_count: usize) -> Self {
        Self {
            definition: vec![0; row_count],
            repetition: vec![0; row_count],
            entries: Entries::Range(0..row_count as u32),
            entry_level: 0,
            list_depth: 0,
        }
    }

    /// Keeps the entries that are valid in `nulls`, and gives them the next definition level.
    pub(super) fn enter_nullable(&mut self, nulls: Option<&NullBuffer>) {
        let entry_level = self.entry_level;
        self.entry_level += 1;
        let Some(nulls) = nulls.filter(|nulls| nulls.null_count() > 0) else {
            for level in &mut self.definition {
                *level += u8::from(*level == entry_level);
            }
            return;
        };
        let mut indexes = self.entries.to_padded_indexes();
        let mut entry_count = 0;
        let mut valid_count = 0;
        for level in &mut self.definition {
            let index = indexes[entry_count];
            let is_entry = *level == entry_level;
            let is_valid = is_entry & nulls.is_valid(index as usize);
            *level += u8::from(is_valid);
            indexes[valid_count] = index;
            entry_count += usize::from(is_entry);
            valid_count += usize::from(is_valid);
        }
        indexes.truncate(valid_count);
        self.entries = Entries::Indexes(indexes);
    }

    /// Returns the levels of the elements of the entries, which are lists with `offsets`. A NULL or
    /// empty list keeps one level.
    pub(super) fn enter_lists(mut self, offsets: &[i32]) -> Self {
        let element_level = self.entry_level + 1;
        let list_depth = self.list_depth + 1;
        if self.entries.len() == 0 {
            self.entries = Entries::Range(0..0);
            self.entry_level = element_level;
            self.list_depth = list_depth;
            return self;
        }
        let get_elements =
            |index: u32| offsets[index as usize] as u32..offsets[index as usize + 1] as u32;
        let padded_indexes = self.entries.to_padded_indexes();
        let indexes = &padded_indexes[..self.entries.len()];
        let element_count: usize = indexes.iter().map(|&index| get_elements(index).len()).sum();

        // Only the first level of each list differs from these.
        let mut definition = vec![element_level; self.definition.len() + element_count];
        let mut repetition = vec![list_depth; definition.len()];
        let mut level_count = 0;
        let mut entry_count = 0;
        for (&definition_level, &repetition_level) in self.definition.iter().zip(&self.repetition) {
            let is_entry = usize::from(definition_level == self.entry_level);
            let length = is_entry * get_elements(padded_indexes[entry_count]).len();
            definition[level_count] = definition_level + u8::from(length > 0);
            repetition[level_count] = repetition_level;
            level_count += length.max(1);
            entry_count += is_entry;
        }
        definition.truncate(level_count);
        repetition.truncate(level_count);

        // The elements are consecutive, unless a list that is not an entry has some.
        let span = get_elements(indexes[0]).start..get_elements(indexes[indexes.len() - 1]).end;
        let entries = if span.len() == element_count {
            Entries::Range(span)
        } else {
            let elements = indexes.iter().flat_map(|&index| get_elements(index));
            Entries::Indexes(elements.collect())
        };
        Self {
            definition,
            repetition,
            entries,
            entry_level: element_level,
            list_depth,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get_indexes(levels: &NestedLevels) -> Vec<u32> {
        levels.entries.to_padded_indexes()[..levels.entries.len()].into()
    }

    #[test]
    fn elements_of_a_null_list_are_skipped() {
        // [[0, NULL], NULL, [], [4]], where the NULL list spans elements 2 and 3.
        let mut levels = NestedLevels::for_rows(4);
        levels.enter_nullable(Some(&vec![true, false, true, true].into()));
        let mut levels = levels.enter_lists(&[0, 2, 4, 4, 5]);
        assert_eq!(get_indexes(&levels), [0, 1, 4]);
        levels.enter_nullable(Some(&vec![true, false, true, true, true].into()));
        assert_eq!(levels.definition, [3, 2, 0, 1, 3]);
        assert_eq!(levels.repetition, [0, 1, 0, 0, 0]);
        assert_eq!(get_indexes(&levels), [0, 4]);
    }

    #[test]
    fn inner_lists_may_have_no_entry() {
        let levels = NestedLevels::for_rows(2).enter_lists(&[0, 0, 0]);
        let mut levels = levels.enter_lists(&[0]);
        levels.enter_nullable(None);
        assert_eq!(levels.definition, [0, 0]);
        assert_eq!(levels.repetition, [0, 0]);
        assert!(get_indexes(&levels).is_empty());
    }
}
