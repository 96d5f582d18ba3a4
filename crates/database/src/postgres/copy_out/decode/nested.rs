//! Decoders of arrays and of composite values.

use arrow_array::ArrayRef;
use arrow_buffer::NullBufferBuilder;
use tunnel_types::{Result, Type, arrays};

use super::wire::{
    Failure, Rejections, STRING_HINT, ValueDecoder, WireValue, take_i32, take_value,
};
use crate::postgres::copy_out::source_type::{MAX_DIMENSION_COUNT, nest_in_arrays};

#[derive(Clone, Copy, Default)]
struct Dimension {
    length: i32,
    lower_bound: i32,
}

/// Decodes arrays with one number of dimensions to as many levels of lists.
pub(super) struct ArrayDecoder {
    element_decoder: Box<dyn ValueDecoder>,
    /// The offsets of each level, the outermost first.
    levels: Vec<Vec<i32>>,
    nulls: NullBufferBuilder,
}

impl ArrayDecoder {
    /// `dimension_count` must be at least 1.
    pub(super) fn new(element_decoder: Box<dyn ValueDecoder>, dimension_count: usize) -> Self {
        Self {
            element_decoder,
            levels: vec![vec![0]; dimension_count],
            nulls: NullBufferBuilder::new(0),
        }
    }

    /// Appends the lists of one array, and its elements to `elements`. It appends nothing if the
    /// array is rejected.
    fn append_array<'a>(
        &mut self,
        mut input: &'a [u8],
        elements: &mut Vec<WireValue<'a>>,
    ) -> Result<(), Failure> {
        let dimension_count = take_i32(&mut input)? as usize;
        let _has_nulls = take_i32(&mut input)?;
        let _element_oid = take_i32(&mut input)?;
        let mut dimensions = [Dimension::default(); MAX_DIMENSION_COUNT];
        let dimensions = dimensions.get_mut(..dimension_count);
        let dimensions = dimensions.ok_or(Failure::Malformed)?;
        if dimensions.is_empty() {
            append_lists(&mut self.levels[0], 1, 0);
            return Ok(());
        }
        let mut element_count: i32 = 1;
        for dimension in dimensions.iter_mut() {
            dimension.length = take_i32(&mut input)?;
            dimension.lower_bound = take_i32(&mut input)?;
            let product = element_count.checked_mul(dimension.length);
            element_count = product
                .filter(|&count| count > 0)
                .ok_or(Failure::Malformed)?;
        }
        self.validate_dimensions(dimensions)?;
        for _ in 0..element_count {
            elements.push(take_value(&mut input)?);
        }
        let mut list_count = 1;
        for (offsets, dimension) in self.levels.iter_mut().zip(dimensions) {
            append_lists(offsets, list_count, dimension.length);
            list_count *= dimension.length;
        }
        Ok(())
    }

    fn validate_dimensions(&self, dimensions: &[Dimension]) -> Result<(), Failure> {
        let problem = if dimensions.len() != self.levels.len() {
            format!(
                "has {} dimensions, not {}",
                dimensions.len(),
                self.levels.len()
            )
        } else if dimensions
            .iter()
            .any(|dimension| dimension.lower_bound != 1)
        {
            "does not start at index 1".into()
        } else {
            return Ok(());
        };
        let format_bounds = |dimension: &Dimension| {
            let upper_bound = i64::from(dimension.lower_bound) + i64::from(dimension.length) - 1;
            format!("[{}:{upper_bound}]", dimension.lower_bound)
        };
        Err(Failure::reject(
            dimensions.iter().map(format_bounds).collect(),
            format!("are the bounds of an array that {problem}; {STRING_HINT}"),
        ))
    }
}

fn append_lists(offsets: &mut Vec<i32>, list_count: i32, length: i32) {
    let start = offsets.last().copied().unwrap_or(0);
    offsets.extend((1..=list_count).map(|count| start + count * length));
}

impl ValueDecoder for ArrayDecoder {
    fn append_values(&mut self, values: &[WireValue], rejections: &mut Rejections) -> Result<()> {
        let mut elements = Vec::new();
        let mut element_ends = Vec::with_capacity(values.len());
        for (index, value) in values.iter().enumerate() {
            let is_valid = match value.map(|bytes| self.append_array(bytes, &mut elements)) {
                Some(Ok(())) => true,
                Some(Err(failure)) => failure
                    .record_rejection(index, rejections)
                    .map(|()| false)?,
                None => false,
            };
            if !is_valid {
                append_lists(&mut self.levels[0], 1, 0);
            }
            self.nulls.append(is_valid);
            element_ends.push(elements.len());
        }
        let first_rejection = rejections.len();
        self.element_decoder.append_values(&elements, rejections)?;
        for (index, _) in &mut rejections[first_rejection..] {
            *index = element_ends.partition_point(|&end| end <= *index);
        }
        Ok(())
    }

    fn get_type(&self) -> Type {
        nest_in_arrays(self.element_decoder.get_type(), self.levels.len())
    }

    fn finish(mut self: Box<Self>) -> Result<ArrayRef> {
        let mut data_type = self.element_decoder.get_type();
        let mut array = self.element_decoder.finish()?;
        for (depth, offsets) in self.levels.into_iter().enumerate().rev() {
            let nulls = if depth == 0 {
                self.nulls.finish()
            } else {
                None
            };
            data_type = Type::Array(data_type.into());
            array = arrays::from_children(&data_type, offsets, vec![array], nulls)?;
        }
        Ok(array)
    }
}

/// Decodes the values of a composite type to a struct.
pub(super) struct CompositeDecoder {
    fields: Vec<(String, Box<dyn ValueDecoder>)>,
    nulls: NullBufferBuilder,
}

impl CompositeDecoder {
    pub(super) fn new(fields: Vec<(String, Box<dyn ValueDecoder>)>) -> Self {
        Self {
            fields,
            nulls: NullBufferBuilder::new(0),
        }
    }
}

impl ValueDecoder for CompositeDecoder {
    fn append_values(&mut self, values: &[WireValue], rejections: &mut Rejections) -> Result<()> {
        // What remains of each value after the fields that are decoded so far.
        let mut remainders = values.to_vec();
        for remainder in &mut remainders {
            self.nulls.append(remainder.is_some());
            if let Some(input) = remainder
                && take_i32(input)? as usize != self.fields.len()
            {
                return Err(Failure::Malformed.into());
            }
        }
        let mut field_values = Vec::with_capacity(values.len());
        for (_, decoder) in &mut self.fields {
            field_values.clear();
            for remainder in &mut remainders {
                field_values.push(match remainder {
                    Some(input) => take_i32(input).and_then(|_oid| take_value(input))?,
                    None => None,
                });
            }
            decoder.append_values(&field_values, rejections)?;
        }
        Ok(())
    }

    fn get_type(&self) -> Type {
        let fields = self.fields.iter();
        let fields = fields.map(|(name, decoder)| (name.clone(), decoder.get_type()));
        Type::Struct(fields.collect())
    }

    fn finish(mut self: Box<Self>) -> Result<ArrayRef> {
        let data_type = self.get_type();
        let children = self.fields.into_iter().map(|(_, decoder)| decoder.finish());
        let children = children.collect::<Result<_>>()?;
        arrays::from_children(&data_type, Vec::new(), children, self.nulls.finish())
    }
}
