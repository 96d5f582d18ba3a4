//! Maps a batch's columns to Parquet leaf columns and partition values.

use std::ops::Range;
use std::sync::Arc;

use arrow_schema::{Field, Schema, SchemaRef};
use parquet::arrow::ArrowSchemaConverter;
use parquet::schema::types::SchemaDescPtr;
use tunnel_types::{Column, Result, Target, UpsertSpec, to_arrow_schema};

use crate::chunk::LeafType;

/// A column that is stored in chunks, because it is not a partition column.
#[derive(Clone, Debug)]
pub struct StoredColumn {
    /// The index in [`Layout::columns`].
    pub column_index: usize,
    /// The indexes in [`Layout::leaves`], which are also those of its chunks in a row group.
    pub leaf_range: Range<usize>,
}

/// The columns of a batch, and their representation in a row group.
#[derive(Clone, Debug)]
pub struct Layout {
    columns: Vec<Column>,
    arrow_schema: SchemaRef,
    partition_indexes: Vec<usize>,
    stored_columns: Vec<StoredColumn>,
    leaves: Vec<LeafType>,
    parquet_schema: SchemaDescPtr,
    has_size_budget: bool,
}

impl Layout {
    /// Creates the layout of batches with `columns`. Those named in `partition_columns` become
    /// partition values, and all others become chunks.
    ///
    /// # Errors
    ///
    /// `BadData` if a column's type has no Parquet representation.
    pub fn new(columns: Vec<Column>, partition_columns: &[String]) -> Result<Arc<Self>> {
        let arrow_schema = to_arrow_schema(&columns);
        Self::with_arrow_schema(columns, arrow_schema, partition_columns)
    }

    /// Creates the layout of the batches that a client sends to the resolved `target`, a table with
    /// `table_schema`. They omit the columns that `target` fixes.
    ///
    /// # Errors
    ///
    /// Those of [`Self::new`].
    pub fn for_upload(
        target: &Target,
        table_schema: &tunnel_types::Schema,
        upsert: Option<&UpsertSpec>,
    ) -> Result<Arc<Self>> {
        let Some(spec) = upsert else {
            let columns = target.get_batch_columns(table_schema);
            return Self::new(columns, &table_schema.partition_columns);
        };
        let mut schema = spec.build_input_schema(table_schema);
        if spec.is_split_by_server(table_schema, target) {
            schema.partition_columns.clear();
        }
        Self::new(target.get_batch_columns(&schema), &schema.partition_columns)
    }

    /// Creates the layout of a file that stores each of `columns` as the corresponding one of
    /// `fields`. Those have the columns' types, but may have other names, and Parquet field ids.
    ///
    /// # Errors
    ///
    /// `BadData` if a column's type has no Parquet representation.
    pub fn from_file_fields(columns: Vec<Column>, fields: Vec<Field>) -> Result<Arc<Self>> {
        Self::with_arrow_schema(columns, Arc::new(Schema::new(fields)), &[])
    }

    fn with_arrow_schema(
        columns: Vec<Column>,
        arrow_schema: SchemaRef,
        partition_columns: &[String],
    ) -> Result<Arc<Self>> {
        let (partition_indexes, stored_indexes): (Vec<_>, Vec<_>) =
            (0..columns.len()).partition(|&index| partition_columns.contains(&columns[index].name));
        let stored_schema = arrow_schema.project(&stored_indexes)?;
        let parquet_schema = Arc::new(ArrowSchemaConverter::new().convert(&stored_schema)?);
        let mut stored_columns = Vec::new();
        let mut leaves = Vec::new();
        for column_index in stored_indexes {
            let first_leaf_index = leaves.len();
            for data_type in columns[column_index].data_type.leaves() {
                leaves.push(LeafType {
                    data_type: data_type.clone(),
                    descriptor: parquet_schema.column(leaves.len()),
                    allows_compression: true,
                });
            }
            stored_columns.push(StoredColumn {
                column_index,
                leaf_range: first_leaf_index..leaves.len(),
            });
        }
        Ok(Arc::new(Self {
            columns,
            arrow_schema,
            partition_indexes,
            stored_columns,
            leaves,
            parquet_schema,
            has_size_budget: false,
        }))
    }

    /// Returns a copy whose chunks are encoded without compression, for rows that are about to be
    /// decoded again.
    pub fn without_compression(&self) -> Arc<Self> {
        let mut layout = self.clone();
        for leaf in &mut layout.leaves {
            leaf.allows_compression = false;
        }
        Arc::new(layout)
    }

    /// Returns a copy whose row groups use slower compression for as many chunks as it takes to be
    /// close to their smallest size.
    pub fn with_size_budget(&self) -> Arc<Self> {
        Arc::new(Self {
            has_size_budget: true,
            ..self.clone()
        })
    }

    /// Returns whether the layout is from [`Self::with_size_budget`].
    pub fn has_size_budget(&self) -> bool {
        self.has_size_budget
    }

    /// Returns all columns, including partition columns.
    #[inline]
    pub fn columns(&self) -> &[Column] {
        &self.columns
    }

    /// Returns the Arrow schema of all columns.
    #[inline]
    pub fn arrow_schema(&self) -> &SchemaRef {
        &self.arrow_schema
    }

    /// Returns the indexes of the partition columns, in ascending order.
    #[inline]
    pub fn partition_indexes(&self) -> &[usize] {
        &self.partition_indexes
    }

    /// Returns the columns that are not partition columns, in order.
    #[inline]
    pub fn stored_columns(&self) -> &[StoredColumn] {
        &self.stored_columns
    }

    /// Returns the leaves of the stored columns, depth first.
    #[inline]
    pub fn leaves(&self) -> &[LeafType] {
        &self.leaves
    }

    pub(crate) fn parquet_schema(&self) -> &SchemaDescPtr {
        &self.parquet_schema
    }
}
