//! Download sessions that have no stored record: those of SELECT, and those on a store that is full
//! or read-only. The id describes the session, so that another process can rebuild it. It has only a
//! hash of the session's filter, which the client therefore repeats.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tunnel_table::{Catalog, Location};
use tunnel_types::limits::{MAX_PARTITION_COLUMNS, MIB};
use tunnel_types::{
    ErrorKind, PartitionSelector, PartitionTerm, Result, Schema, SessionId, TableName, Target,
};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::plan::DownloadPlan;
use super::plan_cache::{PlanCache, open_location};
use super::request::{PlanOptions, RowFilter};
use crate::auth::{Caller, Permission};

const CONTENT_HASH_MASK: u64 = (1 << 40) - 1;
const MAX_RECENT_SESSIONS: usize = 4096;
/// Bounds the targets and the predicates of the recent sessions.
const MAX_RECENT_TEXT_BYTES: usize = 2 * MIB;

const _: () = assert!(MAX_PARTITION_COLUMNS <= u16::BITS as usize);

/// The fields of a session id, from its most significant bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct UnleasedId {
    table_hash: u16,
    version: u32,
    /// One bit for each partition column that the target fixes.
    fixed_columns: u16,
    target_hash: u16,
    /// 40 bits of a hash of the target and the plan's fingerprint. The other fields only narrow the
    /// search for a plan with this hash.
    content_hash: u64,
}

impl UnleasedId {
    /// Returns `None` for the id of a session that has a lease.
    pub(super) fn parse(id: SessionId) -> Option<Self> {
        let SessionId(bits) = id;
        id.is_unleased().then_some(Self {
            table_hash: (bits >> 104) as u16,
            version: (bits >> 72) as u32,
            fixed_columns: (bits >> 56) as u16,
            target_hash: (bits >> 40) as u16,
            content_hash: bits as u64 & CONTENT_HASH_MASK,
        })
    }

    fn from_plan(plan: &DownloadPlan) -> Self {
        let target = plan.target();
        let partition_columns = plan.scan_plan.schema().partition_columns.iter();
        let fixed_columns = partition_columns.rev().fold(0, |bits, column| {
            bits << 1 | u16::from(target.get_fixed_value(column).is_some())
        });
        let content_hash = xxh3_64_with_seed(target.to_string().as_bytes(), plan.fingerprint);
        Self {
            table_hash: hash_name(&target.table),
            version: plan.version as u32,
            fixed_columns,
            target_hash: hash_name(target),
            content_hash: content_hash & CONTENT_HASH_MASK,
        }
    }

    fn to_session_id(self) -> SessionId {
        SessionId(
            SessionId::UNLEASED_MARKER << 120
                | u128::from(self.table_hash) << 104
                | u128::from(self.version) << 72
                | u128::from(self.fixed_columns) << 56
                | u128::from(self.target_hash) << 40
                | u128::from(self.content_hash),
        )
    }

    /// Returns the target that fixes this id's columns to their values in one partition.
    fn build_target(
        self,
        table: &TableName,
        schema: &Schema,
        values: Vec<Option<String>>,
    ) -> Target {
        let terms = std::iter::zip(&schema.partition_columns, values)
            .zip(0..u16::BITS)
            .filter(|(_, index)| self.fixed_columns >> index & 1 == 1)
            .map(|((column, value), _)| PartitionTerm {
                column: column.clone(),
                selector: PartitionSelector::Equals(value),
            });
        Target {
            table: table.clone(),
            partition: terms.collect(),
        }
    }
}

fn hash_name(name: &impl ToString) -> u16 {
    xxh3_64(name.to_string().as_bytes()) as u16
}

#[derive(Clone)]
struct RecentSession {
    id: UnleasedId,
    location: Location,
    version: u64,
    target: Target,
    options: PlanOptions,
    fingerprint: u64,
    text_bytes: usize,
}

/// Maps between plans and the ids of their unleased sessions.
pub(super) struct UnleasedSessions {
    catalog: Arc<Catalog>,
    plans: Arc<PlanCache>,
    /// Saves the search, and holds the targets that it cannot find: lists, ranges and partitions that
    /// do not exist. Ordered from the least to the most recently used.
    recent_sessions: Mutex<VecDeque<RecentSession>>,
}

impl UnleasedSessions {
    pub(super) fn new(catalog: Arc<Catalog>, plans: Arc<PlanCache>) -> Self {
        Self {
            catalog,
            plans,
            recent_sessions: Mutex::default(),
        }
    }

    /// Returns the id of the session that reads `plan`.
    pub(super) fn register_plan(&self, plan: &DownloadPlan) -> SessionId {
        let id = UnleasedId::from_plan(plan);
        let session = RecentSession {
            id,
            location: plan.log.location().clone(),
            version: plan.version,
            target: plan.target().clone(),
            fingerprint: plan.fingerprint,
            options: plan.options.clone(),
            text_bytes: plan.target().to_string().len() + plan.options.size_bytes(),
        };
        let mut sessions = self.recent_sessions.lock();
        sessions.retain(|recent| recent.id != id);
        let mut total_bytes: usize = sessions.iter().map(|recent| recent.text_bytes).sum();
        while (sessions.len() >= MAX_RECENT_SESSIONS || total_bytes > MAX_RECENT_TEXT_BYTES)
            && let Some(evicted) = sessions.pop_front()
        {
            total_bytes -= evicted.text_bytes;
        }
        sessions.push_back(session);
        id.to_session_id()
    }

    /// Returns the plan that `id` describes, or `None` if no table that the caller may read has it.
    pub(super) async fn find_plan(
        &self,
        caller: &Caller,
        id: UnleasedId,
        filter: &RowFilter,
    ) -> Result<Option<Arc<DownloadPlan>>> {
        let recent_session = {
            let sessions = self.recent_sessions.lock();
            sessions.iter().rfind(|recent| recent.id == id).cloned()
        };
        let plan = match recent_session {
            Some(session) => {
                caller.require_permission(Permission::Read, &session.target.table)?;
                self.reload_plan(&session).await?
            }
            None => {
                self.search_tables(caller, id, &PlanOptions::new(filter, None))
                    .await?
            }
        };
        Ok(plan.inspect(|plan| {
            self.register_plan(plan);
        }))
    }

    async fn reload_plan(&self, session: &RecentSession) -> Result<Option<Arc<DownloadPlan>>> {
        let RecentSession {
            location,
            version,
            target,
            options,
            fingerprint,
            ..
        } = session;
        let fingerprint = Some(*fingerprint);
        self.plans
            .restore_plan(
                &self.catalog,
                location,
                *version,
                target,
                options,
                fingerprint,
            )
            .await
    }

    async fn search_tables(
        &self,
        caller: &Caller,
        id: UnleasedId,
        options: &PlanOptions,
    ) -> Result<Option<Arc<DownloadPlan>>> {
        for name in self.catalog.list_all_names().await? {
            if hash_name(&name) != id.table_hash || !caller.has_permission(Permission::Read, &name)
            {
                continue;
            }
            // The table may have been moved or dropped since the session was created.
            for location in self.catalog.list_locations(&name).await?.iter().rev() {
                match self.search_location(&name, location, id, options).await {
                    Ok(None) => {}
                    // The location lacks the version or a column of the predicate, or that version
                    // is its fence.
                    Err(error)
                        if matches!(
                            error.kind(),
                            ErrorKind::NotFound | ErrorKind::Invalid | ErrorKind::Unsupported
                        ) => {}
                    result => return result,
                }
            }
        }
        Ok(None)
    }

    async fn search_location(
        &self,
        name: &TableName,
        location: &Location,
        id: UnleasedId,
        options: &PlanOptions,
    ) -> Result<Option<Arc<DownloadPlan>>> {
        let Some(table) = open_location(&self.catalog, location).await? else {
            return Ok(None);
        };
        let version = id.version.into();
        let mut targets = Vec::new();
        if id.fixed_columns == 0 {
            targets.push(Target::from(name.clone()));
        } else {
            let (schema, partitions) = self.plans.list_partitions(&table, version).await?;
            for values in partitions {
                let target = id.build_target(name, &schema, values);
                if hash_name(&target) == id.target_hash && !targets.contains(&target) {
                    targets.push(target);
                }
            }
        }
        for target in targets {
            let plan = self
                .plans
                .load_plan(&table, version, &target, options)
                .await?;
            if UnleasedId::from_plan(&plan) == id {
                return Ok(Some(plan));
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use tunnel_table::{Environment, SystemEnvironment};

    use super::*;

    #[test]
    fn id_has_a_stable_form_that_no_leased_session_has() {
        let id = UnleasedId {
            table_hash: 0x1111,
            version: 7,
            fixed_columns: 0b10,
            target_hash: 0x2222,
            content_hash: 0x33_3333_3333,
        };
        let session_id = id.to_session_id();
        assert_eq!(session_id.to_string(), "ff111100000007000222223333333333");
        assert_eq!(UnleasedId::parse(session_id), Some(id));
        assert_eq!(
            UnleasedId::parse(SystemEnvironment.generate_session_id()),
            None
        );
    }
}
