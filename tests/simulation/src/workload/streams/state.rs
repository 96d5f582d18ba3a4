//! The state that the clients of the table with streams share, and the rows that they write.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::ops::Deref;
use std::sync::Arc;

use tunnel_client::Client;
use tunnel_client::arrow_array::{ArrayRef, Int32Array, Int64Array, RecordBatch};
use tunnel_types::{Column, Result, Target, Type, error};

use crate::cluster::Cluster;
use crate::load_balancer::connect_balanced_client;
use crate::stream_history::{
    Acknowledgement, EventRow, FenceKind, FenceRequest, StreamHistory, WriteId, WriteOrigin,
    WriteRecord,
};
use crate::workload::state::Workload;

pub(super) const CHANNEL_NAMES: [&str; 2] = ["x", "y"];
/// The number of keys that several writes may have.
const SHARED_KEY_COUNT: u64 = 3;

pub(super) struct StreamWorkload<'a> {
    workload: Workload<'a>,
    /// Retries and reconnects through random replicas.
    pub(super) client: Client,
    pub(super) shared_cluster: &'a Arc<Cluster>,
    pub(super) table: Target,
    pub(super) history: RefCell<StreamHistory>,
    /// The write that every labeled upload sends.
    pub(super) labeled_write_id: Cell<Option<WriteId>>,
}

impl<'a> StreamWorkload<'a> {
    pub(super) fn new(cluster: &'a Arc<Cluster>) -> Result<Self> {
        let rng = &cluster.context.rng;
        let history = StreamHistory {
            has_primary_key: rng.sample_one_in(3),
            is_partitioned: rng.sample_one_in(3),
            ..StreamHistory::default()
        };
        Ok(Self {
            workload: Workload::new(cluster),
            client: connect_balanced_client(cluster, Arc::default()),
            shared_cluster: cluster,
            table: "e".parse()?,
            history: history.into(),
            labeled_write_id: Cell::default(),
        })
    }

    pub(super) fn now_millis(&self) -> i64 {
        self.cluster.context.clock.now_millis()
    }

    pub(super) fn log_step(&self, message: impl Display) {
        self.cluster.context.tracer.log_step(message);
    }

    /// Returns a marker row with a new write id, followed by rows with shared keys.
    pub(super) fn generate_rows(&self) -> Vec<EventRow> {
        let rng = self.rng();
        let write_id = self.allocate_number();
        let shared_keys = (0..rng.generate_below(3)).map(|_| rng.generate_below(SHARED_KEY_COUNT));
        let generate_row = |key| EventRow {
            key,
            write_id,
            partition: rng.generate_below(2) as i64,
        };
        std::iter::once(write_id)
            .chain(shared_keys.map(|key| key as i64))
            .map(generate_row)
            .collect()
    }

    pub(super) fn record_write(&self, rows: Vec<EventRow>, origin: WriteOrigin) -> WriteId {
        let write_id = rows[0].write_id;
        let mut history = self.history.borrow_mut();
        history
            .writes
            .insert(write_id, WriteRecord { rows, origin });
        write_id
    }

    pub(super) fn get_rows(&self, write_id: WriteId) -> Vec<EventRow> {
        self.history.borrow().writes[&write_id].rows.clone()
    }

    /// Returns the rows of a write, with NULL in each of `columns` that was added to the table.
    pub(super) fn build_batch(&self, write_id: WriteId, columns: &[Column]) -> Result<RecordBatch> {
        let rows = self.get_rows(write_id);
        let arrays = columns.iter().map(|column| {
            let values = rows.iter().map(|row| row.get_value(&column.name));
            // Added columns are INT, and no row has a value for them.
            let array: ArrayRef = match column.data_type {
                Type::Int => Arc::new(Int32Array::new_null(rows.len())),
                _ => Arc::new(Int64Array::from_iter(values)),
            };
            (&column.name, array)
        });
        RecordBatch::try_from_iter(arrays)
            .map_err(|cause| error!(Internal, "cannot build write {write_id}: {cause}"))
    }

    pub(super) fn record_acknowledgement(
        &self,
        write_id: WriteId,
        version: u64,
        requested_at_millis: i64,
    ) {
        self.log_step(format_args!("write {write_id} is in version {version}"));
        let mut history = self.history.borrow_mut();
        history.acknowledgements.push(Acknowledgement {
            write_id,
            version,
            period: requested_at_millis..=self.now_millis(),
        });
    }

    pub(super) fn record_fence_request(
        &self,
        kind: FenceKind,
        requested_at_millis: i64,
        is_acknowledged: bool,
    ) {
        let end_millis = if is_acknowledged {
            self.now_millis()
        } else {
            i64::MAX
        };
        self.history.borrow_mut().fence_requests.push(FenceRequest {
            kind,
            period: requested_at_millis..=end_millis,
        });
    }
}

impl<'a> Deref for StreamWorkload<'a> {
    type Target = Workload<'a>;

    fn deref(&self) -> &Workload<'a> {
        &self.workload
    }
}
