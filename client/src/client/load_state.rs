//! The calls on a table's records of what has been loaded: channels and load records.

use tunnel_proto::v1;
use tunnel_types::{Result, Target};

use super::Client;
use crate::channels;
use crate::load_records::{self, LoadRecord};

impl Client {
    /// Returns the channels of `table`, in the order of their names.
    ///
    /// # Errors
    ///
    /// `NotFound` if the table does not exist, and `Invalid` if `table` names a partition.
    pub async fn list_channels(&self, table: &Target) -> Result<Vec<v1::Channel>> {
        channels::list_channels(&self.transport, table).await
    }

    /// Forgets the offset of the channel `name`, and fences its writer. Its rows stay. Returns the
    /// new version of `table`.
    ///
    /// # Errors
    ///
    /// `NotFound` if the table or the channel does not exist, and `OutcomeUnknown` if the reply is lost.
    pub async fn drop_channel(&self, table: &Target, name: &str) -> Result<u64> {
        channels::drop_channel(&self.transport, table, name).await
    }

    /// Returns the load record `name` of `table`, with its files. It is empty if the record or the
    /// table does not exist.
    ///
    /// # Errors
    ///
    /// `Invalid` if `name` is malformed, and `Conflict` if the record keeps changing during the read.
    pub async fn read_load_record(&self, table: &Target, name: &str) -> Result<LoadRecord> {
        load_records::read_load_record(&self.transport, table, name).await
    }

    /// Returns the load records of `table` without their files, in the order of their names.
    ///
    /// # Errors
    ///
    /// `NotFound` if the table does not exist.
    pub async fn list_load_records(&self, table: &Target) -> Result<Vec<LoadRecord>> {
        load_records::list_load_records(&self.transport, table).await
    }

    /// Returns the sorted names of the files in the load record `name` of `table`.
    ///
    /// # Errors
    ///
    /// `NotFound` if the table or the record does not exist.
    pub async fn list_loaded_files(&self, table: &Target, name: &str) -> Result<Vec<String>> {
        load_records::list_loaded_files(&self.transport, table, name).await
    }

    /// Removes the load record `name`, so that its source is loaded from the start. Its rows stay.
    /// Returns the new version of `table`.
    ///
    /// # Errors
    ///
    /// `NotFound` if the table or the record does not exist, and `OutcomeUnknown` if the reply is lost.
    pub async fn forget_load_record(&self, table: &Target, name: &str) -> Result<u64> {
        load_records::forget_load_record(&self.transport, table, name).await
    }

    /// Removes `file_names` from the load record `name`, so that they count as new. Their rows stay.
    /// A name that the record lacks is resolved as a local path. Returns the new version of `table`.
    ///
    /// # Errors
    ///
    /// `Invalid` if `file_names` is empty, `NotFound` if the record lacks one of them, and `Conflict`
    /// if a load commits meanwhile.
    pub async fn forget_loaded_files(
        &self,
        table: &Target,
        name: &str,
        file_names: &[String],
    ) -> Result<u64> {
        load_records::forget_loaded_files(&self.transport, table, name, file_names).await
    }
}
