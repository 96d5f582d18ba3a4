//! One worker's part of an upload that several processes share.

use tunnel_types::{BlockId, Result, SessionId, Shard, bail};

/// Makes an upload write to an existing session, which another process commits.
#[derive(Clone, Copy, Debug)]
pub struct WorkerOptions {
    /// The session to write to.
    pub session: SessionId,
    /// The blocks that this worker writes.
    pub assignment: WorkerAssignment,
}

/// The blocks that one worker writes.
#[derive(Clone, Copy, Debug)]
pub enum WorkerAssignment {
    /// The whole input, as one block.
    Block {
        /// The block's id. The parameter `block_id`.
        id: BlockId,
        /// Replaces earlier attempts at the block, even if their rows differ.
        replace: bool,
    },
    /// One shard's blocks of an input that every worker reads.
    Shard(Shard),
}

impl WorkerOptions {
    /// Builds the options from an interface's separate parameters, or returns `None` if none is set.
    ///
    /// # Errors
    ///
    /// `Invalid` unless `session` comes with exactly one of `block_id` and `shard`, and `replace` with `block_id`.
    pub fn from_parameters(
        session: Option<SessionId>,
        block_id: Option<BlockId>,
        replace: bool,
        shard: Option<Shard>,
    ) -> Result<Option<Self>> {
        let assignment = match (block_id, shard) {
            (Some(_), Some(_)) => bail!(
                Invalid,
                "`block_id` cannot be combined with `shard`; pass one"
            ),
            (Some(id), None) => Some(WorkerAssignment::Block { id, replace }),
            (None, _) if replace => bail!(Invalid, "`replace` requires `block_id`"),
            (None, shard) => shard.map(WorkerAssignment::Shard),
        };
        match (session, assignment) {
            (Some(session), Some(assignment)) => Ok(Some(Self {
                session,
                assignment,
            })),
            (Some(_), None) => bail!(Invalid, "`session` requires `block_id` or `shard`"),
            (None, Some(_)) => bail!(Invalid, "`block_id` and `shard` require `session`"),
            (None, None) => Ok(None),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_complete_parameter_sets_are_accepted() {
        let mut accepted_cases = Vec::new();
        for case in 0..16 {
            let result = WorkerOptions::from_parameters(
                (case & 0b1000 != 0).then_some(SessionId(1)),
                (case & 0b0100 != 0).then_some(BlockId(0)),
                case & 0b0010 != 0,
                (case & 0b0001 != 0).then(|| Shard::new(0, 2).unwrap()),
            );
            if let Ok(worker) = result {
                assert_eq!(worker.is_some(), case != 0);
                accepted_cases.push(case);
            }
        }
        assert_eq!(accepted_cases, [0b0000, 0b1001, 0b1100, 0b1110]);
    }
}
