//! Resolves the names of an [`Expression`], and converts its literals for the columns' types.

use std::cell::Cell;

use tunnel_types::{Column, Error, Result, Schema, Type, bail, error, is_same_name, quote_text};

use crate::condition::{Condition, Field, KeySet, ValueSet, ValueTest};
use crate::dialect::Dialect;
use crate::key::KeyPosition;
use crate::limits::{LITERAL_BYTES_PER_OPERATOR, MAX_OPERATORS};
use crate::pattern::LikePattern;
use crate::syntax::{Expression, Literal, Name, Operand, Operator};

pub(crate) struct Binder<'a> {
    columns: &'a [Column],
    dialect: Dialect,
    /// The operators to which all `IN` lists have been expanded so far.
    list_operator_count: Cell<usize>,
}

impl<'a> Binder<'a> {
    pub(crate) fn new(columns: &'a [Column], dialect: Dialect) -> Self {
        Self {
            columns,
            dialect,
            list_operator_count: Cell::new(0),
        }
    }

    pub(crate) fn bind_expression(&self, expression: &Expression) -> Result<Condition> {
        let bind_terms = |terms: &[Expression]| -> Result<Vec<_>> {
            let conditions = terms.iter().map(|term| self.bind_expression(term));
            conditions.collect()
        };
        Ok(match expression {
            Expression::And(terms) => Condition::And(bind_terms(terms)?),
            Expression::Or(terms) => Condition::Or(bind_terms(terms)?),
            Expression::Not(inner) => Condition::Not(self.bind_expression(inner)?.into()),
            Expression::Is(inner, expected) => {
                Condition::Is(self.bind_expression(inner)?.into(), *expected)
            }
            Expression::Boolean(operand) => self.bind_boolean(operand)?,
            Expression::IsNull(Operand::Name(name)) => Condition::IsNull(self.resolve_name(name)?),
            Expression::IsNull(Operand::Literal(literal)) => {
                Condition::Constant(Some(matches!(literal, Literal::Null)))
            }
            Expression::Compare(left, operator, right) => {
                self.bind_comparison(left, *operator, right)?
            }
            Expression::In(operand, items) => self.bind_list(operand, items)?,
            Expression::Like(operand, pattern) => self.bind_like(operand, pattern)?,
        })
    }

    fn resolve_name(&self, name: &Name) -> Result<Field> {
        let column_name = &name.path[0];
        let mut columns = self.columns.iter();
        let Some(column) = columns.find(|column| column.has_name(column_name)) else {
            return Err(self.build_missing_column_error(name));
        };
        let mut path = vec![column.name.clone()];
        let mut data_type = &column.data_type;
        for field_name in &name.path[1..] {
            let fields = match data_type {
                Type::Struct(fields) => &fields[..],
                _ => &[],
            };
            let mut fields = fields.iter();
            let Some((actual_name, field_type)) =
                fields.find(|(candidate, _)| is_same_name(candidate, field_name))
            else {
                bail!(
                    Invalid,
                    "column {} has no field {}; its type is {}",
                    quote_text(&path.join(".")),
                    quote_text(field_name),
                    quote_text(&data_type.to_string())
                );
            };
            path.push(actual_name.clone());
            data_type = field_type;
        }
        Ok(Field {
            path,
            data_type: data_type.clone(),
        })
    }

    fn build_missing_column_error(&self, name: &Name) -> Error {
        let schema = Schema {
            columns: self.columns.to_vec(),
            ..Schema::default()
        };
        let cause = schema.find_column(&name.path[0]).err();
        let cause = cause.map(|cause| cause.to_string()).unwrap_or_default();
        let advice = if name.is_double_quoted {
            "Double quotes enclose a name; write a string in single quotes"
        } else {
            "If it is a string, write it in single quotes"
        };
        error!(Invalid, "invalid predicate: {cause}. {advice}")
    }

    fn bind_boolean(&self, operand: &Operand) -> Result<Condition> {
        let description = match operand {
            Operand::Literal(Literal::Null) => return Ok(Condition::Constant(None)),
            Operand::Literal(Literal::Boolean(boolean)) => {
                return Ok(Condition::Constant(Some(*boolean)));
            }
            Operand::Literal(literal) => literal.to_string(),
            Operand::Name(name) => {
                let field = self.resolve_name(name)?;
                if field.data_type == Type::Boolean {
                    return Ok(Condition::Test(field, ValueTest::KeyRange(1..=1)));
                }
                describe_field(&field)
            }
        };
        bail!(
            Invalid,
            "{description} is not a condition; compare it with a value"
        )
    }

    fn bind_comparison(
        &self,
        left: &Operand,
        operator: Operator,
        right: &Operand,
    ) -> Result<Condition> {
        match (left, right) {
            (Operand::Literal(left), Operand::Literal(right)) => {
                compare_literals(left, operator, right).map(Condition::Constant)
            }
            (Operand::Literal(_), Operand::Name(_)) => {
                self.bind_comparison(right, operator.swap_operands(), left)
            }
            (Operand::Name(left), Operand::Name(right)) => self.bind_fields(left, operator, right),
            (Operand::Name(name), Operand::Literal(literal)) => {
                let field = self.resolve_name(name)?;
                let test = match literal {
                    Literal::Null => return Ok(Condition::Constant(None)),
                    _ if has_byte_values(&field) => {
                        ValueTest::CompareBytes(operator, convert_to_bytes(literal, &field)?)
                    }
                    _ => {
                        let position = self.locate_literal(literal, &field)?;
                        ValueTest::KeyRange(position.select_keys(operator))
                    }
                };
                Ok(Condition::Test(field, test))
            }
        }
    }

    fn bind_fields(&self, left: &Name, operator: Operator, right: &Name) -> Result<Condition> {
        let left_field = self.resolve_name(left)?;
        let right_field = self.resolve_name(right)?;
        match (&left_field.data_type, &right_field.data_type) {
            // Spark, Hive and MySQL would read the right side as a string.
            (Type::Text(_), Type::Text(_)) if right.is_double_quoted && !left.is_double_quoted => {
                bail!(
                    Invalid,
                    "{} in double quotes may be a column or a string; write a string in single quotes, and a \
                     column in backticks",
                    quote_text(&right.path[0])
                )
            }
            (Type::Text(_), Type::Text(_))
            | (Type::Binary, Type::Binary)
            | (Type::Boolean, Type::Boolean)
            | (Type::Date | Type::Timestamp(_), Type::Date | Type::Timestamp(_)) => {}
            (left_type, right_type) if left_type.is_numeric() && right_type.is_numeric() => {}
            _ => bail!(
                Invalid,
                "cannot compare {} with {}",
                describe_field(&left_field),
                describe_field(&right_field)
            ),
        }
        Ok(Condition::CompareFields(left_field, operator, right_field))
    }

    /// Binds `IN` as one set lookup, plus an equality for each item that is a column.
    fn bind_list(&self, operand: &Operand, items: &[Operand]) -> Result<Condition> {
        let mut literals = Vec::new();
        let mut terms = Vec::new();
        let mut has_null = false;
        for item in items {
            match (operand, item) {
                (_, Operand::Literal(Literal::Null)) => has_null = true,
                (Operand::Name(_), Operand::Literal(literal)) => literals.push(literal),
                _ => {
                    self.count_list_comparison(operand)?;
                    terms.push(self.bind_comparison(operand, Operator::Equal, item)?);
                }
            }
        }
        if let Operand::Name(name) = operand {
            let field = self.resolve_name(name)?;
            if !literals.is_empty() {
                let test = self.build_set_test(&literals, &field)?;
                terms.push(Condition::Test(field, test));
            }
        }
        if has_null {
            terms.push(Condition::Constant(None));
        }
        Ok(Condition::Or(terms))
    }

    /// Accounts for the comparison of `operand` with one item of its `IN` list.
    fn count_list_comparison(&self, operand: &Operand) -> Result<()> {
        let copied_bytes = match operand {
            Operand::Literal(literal) => literal.size_bytes(),
            Operand::Name(_) => 0,
        };
        let added_count = 1 + copied_bytes / LITERAL_BYTES_PER_OPERATOR;
        self.list_operator_count.update(|count| count + added_count);
        if self.list_operator_count.get() > MAX_OPERATORS {
            bail!(
                Limit,
                "the IN lists that do not compare a column with literals may have {MAX_OPERATORS} items in all, and fewer after a long literal; shorten them"
            );
        }
        Ok(())
    }

    fn build_set_test(&self, literals: &[&Literal], field: &Field) -> Result<ValueTest> {
        if has_byte_values(field) {
            let values = literals
                .iter()
                .map(|literal| convert_to_bytes(literal, field))
                .collect::<Result<_>>()?;
            return Ok(ValueTest::ByteSet(ValueSet::new(values)));
        }
        let mut keys = Vec::with_capacity(literals.len());
        for literal in literals {
            let position = self.locate_literal(literal, field)?;
            keys.extend(position.is_exact.then_some(position.floor));
        }
        Ok(ValueTest::KeySet(KeySet::new(keys)))
    }

    fn bind_like(&self, operand: &Operand, pattern: &LikePattern) -> Result<Condition> {
        let description = match operand {
            Operand::Literal(Literal::Null) => return Ok(Condition::Constant(None)),
            Operand::Literal(Literal::Text(text)) => {
                return Ok(Condition::Constant(Some(pattern.match_text(text)?)));
            }
            Operand::Literal(literal) => literal.to_string(),
            Operand::Name(name) => {
                let field = self.resolve_name(name)?;
                if let Type::Text(_) = field.data_type {
                    return Ok(Condition::Test(field, ValueTest::Like(pattern.clone())));
                }
                describe_field(&field)
            }
        };
        bail!(
            Invalid,
            "LIKE requires text, found {description}; use a comparison or BETWEEN"
        )
    }

    fn locate_literal(&self, literal: &Literal, field: &Field) -> Result<KeyPosition> {
        KeyPosition::locate_literal(literal, &field.data_type, self.dialect)
            .map_err(|advice| build_mismatch_error(field, literal, advice))
    }
}

fn has_byte_values(field: &Field) -> bool {
    matches!(field.data_type, Type::Text(_) | Type::Binary)
}

fn convert_to_bytes(literal: &Literal, field: &Field) -> Result<Vec<u8>> {
    let advice = match (literal, &field.data_type) {
        (Literal::Text(text), _) => return Ok(text.clone().into_bytes()),
        (Literal::Binary(bytes), Type::Binary) => return Ok(bytes.clone()),
        (_, Type::Binary) => "write bytes in hexadecimal, such as X'00FF'",
        _ => "write a string in single quotes",
    };
    Err(build_mismatch_error(field, literal, advice))
}

fn compare_literals(left: &Literal, operator: Operator, right: &Literal) -> Result<Option<bool>> {
    let ordering = match (left, right) {
        (Literal::Null, _) | (_, Literal::Null) => return Ok(None),
        (Literal::Boolean(left), Literal::Boolean(right)) => left.cmp(right),
        (Literal::Number(left), Literal::Number(right)) => left.compare_with(right),
        (Literal::Text(left), Literal::Text(right)) => left.cmp(right),
        (Literal::Binary(left), Literal::Binary(right)) => left.cmp(right),
        _ => bail!(
            Invalid,
            "cannot compare {left} with {right}; one side must be a column, whose name is not in single quotes"
        ),
    };
    Ok(Some(operator.is_satisfied_by(ordering)))
}

fn describe_field(field: &Field) -> String {
    let kind = match &field.data_type {
        Type::Array(_) => "ARRAY".into(),
        Type::Map(..) => "MAP".into(),
        Type::Struct(_) => "STRUCT".into(),
        scalar_type => scalar_type.to_string(),
    };
    format!("the {kind} column {}", quote_text(&field.path.join(".")))
}

fn build_mismatch_error(field: &Field, literal: &Literal, advice: &str) -> Error {
    let field = describe_field(field);
    error!(Invalid, "cannot compare {field} with {literal}; {advice}")
}
