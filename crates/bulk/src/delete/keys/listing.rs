//! Lists a prefix as many concurrent key ranges, so that even a flat prefix is not one sequential
//! chain of pages.
//!
//! The key distribution is unknown in advance. A range that exceeds one page is split where
//! single-key probes find further keys. A resumed job lists from the start, since the objects that
//! it deleted no longer appear.

use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use tunnel_store::s3::{Bucket, ListOptions, PageToken, S3Object};
use tunnel_types::Result;

use crate::delete::batch::KeyBatcher;

const MAX_CONCURRENT_RANGES: usize = 32;
/// Ranges are split while there are fewer than this.
const TARGET_RANGE_COUNT: usize = 20;
/// A range that may split counts as this many more ranges, so that not all split at once.
const EXPECTED_RANGES_PER_SPLIT: usize = 4;
const MAX_PROBE_COUNT: usize = 24;
/// After a range could not be split, the number of pages until the next attempt.
const SPLIT_RETRY_PAGE_COUNT: u32 = 20;
/// The number of code points after a non-ASCII character that are considered as split points.
const NON_ASCII_SEARCH_LENGTH: usize = 4096;

/// The keys after `start_after`, up to and including `end`.
#[derive(Default)]
struct KeyRange {
    start_after: String,
    end: Option<String>,
    page_token: Option<PageToken>,
    /// A page of versions is withheld until the next page has arrived, because a store may be
    /// unable to continue a listing from a deleted version.
    withheld_objects: Vec<S3Object>,
    pages_until_split: u32,
}

impl KeyRange {
    fn is_within_end(&self, key: &str) -> bool {
        self.end.as_deref().is_none_or(|end| key <= end)
    }

    /// Shortens this range to end at the first of the sorted `bounds`, and returns the remainder.
    fn split_at_bounds(&mut self, bounds: Vec<String>) -> Vec<Self> {
        let split_off = |bound: String| Self {
            end: self.end.replace(bound.clone()),
            start_after: bound,
            ..Self::default()
        };
        bounds.into_iter().rev().map(split_off).collect()
    }
}

/// A bound, and the first key after it.
struct ProbeHit {
    bound: String,
    next_key: String,
}

struct PageOutcome {
    objects: Vec<S3Object>,
    remaining_ranges: Vec<KeyRange>,
}

/// Returns the length in bytes of the longest common prefix that ends at a character boundary.
fn get_common_prefix_length(left: &str, right: &str) -> usize {
    left.char_indices()
        .zip(right.chars())
        .find(|((_, left_char), right_char)| left_char != right_char)
        .map_or(left.len().min(right.len()), |((offset, _), _)| offset)
}

/// Returns the successor of each prefix of `last_key` that the whole page shares, from
/// `min_offset` on. A key after such a bound differs from `last_key` earlier than the page's own
/// keys do, so it is likely to be more than a page away.
fn build_coarse_bounds(first_key: &str, last_key: &str, min_offset: usize) -> Vec<String> {
    let offsets = min_offset..get_common_prefix_length(first_key, last_key);
    let increment_char = |(offset, character): (usize, char)| {
        let successor = char::from_u32(character as u32 + 1)?;
        Some(format!("{}{successor}", &last_key[..offset]))
    };
    last_key
        .char_indices()
        .filter(|(offset, _)| offsets.contains(offset))
        .filter_map(increment_char)
        .take(2 * MAX_PROBE_COUNT)
        .collect()
}

/// Returns bounds that vary the character at which `distant_key` first differs from `last_key`:
/// every later digit, and a sample of the later letters.
fn build_sibling_bounds(last_key: &str, distant_key: &str) -> Vec<String> {
    let (stem, suffix) = distant_key.split_at(get_common_prefix_length(last_key, distant_key));
    let differing_char = suffix.chars().next().unwrap_or(char::MAX);
    let search_length = if differing_char.is_ascii() {
        ('z' as usize).saturating_sub(differing_char as usize)
    } else {
        NON_ASCII_SEARCH_LENGTH
    };
    let (digits, letters): (Vec<_>, Vec<_>) = (differing_char..=char::MAX)
        .skip(1)
        .take(search_length)
        .filter(|character| character.is_alphanumeric())
        .partition(char::is_ascii_digit);
    let step = letters.len().div_ceil(MAX_PROBE_COUNT).max(1);
    digits
        .into_iter()
        .chain(letters.into_iter().step_by(step))
        .map(|character| format!("{stem}{character}"))
        .collect()
}

struct RangeLister {
    bucket: Bucket,
    prefix: String,
    include_versions: bool,
}

impl RangeLister {
    fn build_list_options<'a>(&'a self, start_after: &'a str) -> ListOptions<'a> {
        ListOptions {
            prefix: &self.prefix,
            start_after,
            include_versions: self.include_versions,
            max_keys: None,
        }
    }

    /// Returns, in order, the bounds after which `range` has a key, and one bound for each such
    /// key. A failed probe is ignored, since it only loses a split point.
    async fn probe_bounds(&self, range: &KeyRange, mut bounds: Vec<String>) -> Vec<ProbeHit> {
        bounds.retain(|bound| range.is_within_end(bound));
        bounds.sort();
        let probes = bounds.iter().map(|bound| {
            self.bucket
                .find_first_object(self.build_list_options(bound))
        });
        let results = join_all(probes).await;
        let mut hits = Vec::new();
        for (bound, result) in bounds.into_iter().zip(results) {
            if let Ok(Some(object)) = result
                && range.is_within_end(&object.key)
            {
                hits.push(ProbeHit {
                    bound,
                    next_key: object.key,
                });
            }
        }
        hits.dedup_by(|left, right| left.next_key == right.next_key);
        hits
    }

    /// Finds split points for the rest of `range`, given the first and last key of its latest page.
    async fn find_split_bounds(
        &self,
        range: &KeyRange,
        first_key: &str,
        last_key: &str,
    ) -> Vec<String> {
        let end = range.end.as_deref().unwrap_or_default();
        let min_offset = get_common_prefix_length(last_key, end).max(self.prefix.len());
        let coarse_bounds = build_coarse_bounds(first_key, last_key, min_offset);
        // The last hit is at the smallest offset at which the remaining keys differ.
        let Some(last_hit) = self.probe_bounds(range, coarse_bounds).await.pop() else {
            return Vec::new();
        };
        let mut bounds = build_sibling_bounds(last_key, &last_hit.next_key);
        bounds.push(last_hit.bound);
        let hits = self.probe_bounds(range, bounds).await;
        hits.into_iter().map(|hit| hit.bound).collect()
    }

    async fn list_next_page(&self, mut range: KeyRange, may_split: bool) -> Result<PageOutcome> {
        let options = self.build_list_options(&range.start_after);
        let page = self
            .bucket
            .list_page(options, range.page_token.as_ref())
            .await?;
        let mut page_objects = page.objects;
        let in_range_count =
            page_objects.partition_point(|object| range.is_within_end(&object.key));
        range.page_token = page
            .next_token
            .filter(|_| in_range_count == page_objects.len());
        let has_more_pages = range.page_token.is_some();
        page_objects.truncate(in_range_count);
        page_objects.retain(|object| object.key.starts_with(&self.prefix));

        let mut remaining_ranges = Vec::new();
        range.pages_until_split = range.pages_until_split.saturating_sub(1);
        if may_split
            && has_more_pages
            && range.pages_until_split == 0
            && let [first, .., last] = page_objects.as_slice()
        {
            let bounds = self.find_split_bounds(&range, &first.key, &last.key).await;
            if bounds.is_empty() {
                range.pages_until_split = SPLIT_RETRY_PAGE_COUNT;
            }
            remaining_ranges = range.split_at_bounds(bounds);
        }

        let mut objects = std::mem::take(&mut range.withheld_objects);
        if self.include_versions && has_more_pages {
            range.withheld_objects = page_objects;
        } else {
            objects.extend(page_objects);
        }
        if has_more_pages {
            remaining_ranges.push(range);
        }
        Ok(PageOutcome {
            objects,
            remaining_ranges,
        })
    }
}

pub(super) async fn read_keys(
    mut batcher: KeyBatcher,
    bucket: Bucket,
    include_versions: bool,
) -> Result<()> {
    let lister = RangeLister {
        bucket,
        prefix: batcher.scope().prefix.clone(),
        include_versions,
    };
    let mut pending_ranges = vec![KeyRange::default()];
    let mut requests = FuturesUnordered::new();
    let mut splitting_count = 0;
    loop {
        while requests.len() < MAX_CONCURRENT_RANGES
            && let Some(range) = pending_ranges.pop()
        {
            let expected_range_count =
                requests.len() + pending_ranges.len() + EXPECTED_RANGES_PER_SPLIT * splitting_count;
            let may_split = expected_range_count < TARGET_RANGE_COUNT;
            splitting_count += usize::from(may_split);
            let request = lister.list_next_page(range, may_split);
            requests.push(async move { (may_split, request.await) });
        }
        let Some((was_splitting, result)) = requests.next().await else {
            return batcher.flush().await;
        };
        let outcome = result?;
        splitting_count -= usize::from(was_splitting);
        pending_ranges.extend(outcome.remaining_ranges);
        for object in outcome.objects {
            batcher.push_listed_object(object);
            if batcher.is_full() {
                batcher.flush().await?;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn common_prefix_ends_at_a_character_boundary() {
        assert_eq!(get_common_prefix_length("aéx", "aèx"), 1);
        assert_eq!(get_common_prefix_length("aé", "aéx"), 3);
        assert_eq!(get_common_prefix_length("a", ""), 0);
    }

    #[test]
    fn coarse_bounds_follow_each_shared_prefix() {
        let bounds = build_coarse_bounds("d/012000", "d/012999", 2);
        assert_eq!(bounds, ["d/1", "d/02", "d/013"]);
    }

    #[test]
    fn sibling_bounds_are_later_digits_and_sampled_letters() {
        let bounds = build_sibling_bounds("d/0999", "d/7000");
        assert_eq!(bounds[..4], ["d/8", "d/9", "d/A", "d/D"]);
        assert!(bounds.len() <= 2 + MAX_PROBE_COUNT);
        assert!(build_sibling_bounds("d/a", "d/z").is_empty());
    }

    #[test]
    fn split_ranges_contain_each_key_exactly_once() {
        let mut range = KeyRange {
            end: Some("x".into()),
            ..KeyRange::default()
        };
        let mut ranges = range.split_at_bounds(vec!["f".into(), "m".into()]);
        ranges.push(range);
        let count_ranges = |key: &str| {
            let contains_key =
                |range: &&KeyRange| key > range.start_after.as_str() && range.is_within_end(key);
            ranges.iter().filter(contains_key).count()
        };
        assert_eq!(["a", "f", "f0", "m", "m0", "x"].map(count_ranges), [1; 6]);
        assert_eq!(count_ranges("x0"), 0);
    }
}
