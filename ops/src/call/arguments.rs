//! A call's arguments, by their names in its schema.

use super::checks::{Refusal, require};
use crate::tensor::{DType, Device, Dims, Tensor, View};

/// An argument.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "each is named after what it holds")]
pub enum Value {
    None,
    Tensor(Tensor),
    Indices(Indices),
    Str(String),
    Int(i64),
    Ints(Vec<i64>),
    Float(f64),
    Bool(bool),
    DType(DType),
}

macro_rules! conversions {
    ($($type:ty => $variant:ident),*) => {$(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}
conversions!(
    Tensor => Tensor, Indices => Indices, &str => Str, i64 => Int, &[i64] => Ints, bool => Bool,
    DType => DType, f64 => Float
);

impl<T: Into<Self>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::None, T::into)
    }
}

/// Arguments with their names. One called `out` is the caller's own tensor for the first result.
///
/// The getters panic if the schema has no such parameter of that type.
#[derive(Clone, Debug, Default)]
pub struct Arguments(pub Vec<(&'static str, Value)>);

impl Arguments {
    /// The same, with one argument added or replaced.
    pub fn with(mut self, name: &'static str, value: impl Into<Value>) -> Self {
        self.0.retain(|entry| entry.0 != name);
        self.0.push((name, value.into()));
        self
    }

    /// The tensors among them.
    pub fn tensors(&self) -> impl Iterator<Item = (&'static str, &Tensor)> {
        self.0.iter().filter_map(|(name, value)| match value {
            Value::Tensor(tensor) => Some((*name, tensor)),
            _ => None,
        })
    }

    pub(crate) fn tensor(&self, name: &str) -> &Tensor {
        self.optional_tensor(name).expect("the schema requires it")
    }

    pub(crate) fn optional_tensor(&self, name: &str) -> Option<&Tensor> {
        self.tensors().find(|entry| entry.0 == name).map(|entry| entry.1)
    }

    pub(crate) fn optional_dtype(&self, name: &str) -> Option<DType> {
        let &Value::DType(dtype) = self.get(name) else { return None };
        Some(dtype)
    }

    pub(crate) fn indices(&self, name: &str) -> &Indices {
        let Value::Indices(indices) = self.get(name) else { panic!("{name} has not been read") };
        indices
    }

    /// The string called `name`.
    pub fn str(&self, name: &str) -> &str {
        let Value::Str(text) = self.get(name) else { panic!("{name} is no str") };
        text
    }

    pub(crate) fn int(&self, name: &str) -> i64 {
        let &Value::Int(value) = self.get(name) else { panic!("{name} is no int") };
        value
    }

    pub(crate) fn ints(&self, name: &str) -> &[i64] {
        let Value::Ints(values) = self.get(name) else { panic!("{name} is no list") };
        values
    }

    pub(crate) fn float(&self, name: &str) -> f64 {
        let &Value::Float(value) = self.get(name) else { panic!("{name} is no float") };
        value
    }

    pub(crate) fn bool(&self, name: &str) -> bool {
        let &Value::Bool(value) = self.get(name) else { panic!("{name} is no bool") };
        value
    }

    /// The argument called `name`, which is `None` if it was left out.
    pub fn get(&self, name: &str) -> &Value {
        self.0.iter().find(|entry| entry.0 == name).map_or(&Value::None, |entry| &entry.1)
    }
}

/// Far beyond any cache, and little enough to copy and to number in 32 bits.
const MAX_INDICES: usize = 1 << 26;

/// A copy of a tensor of integers that say what moves where.
#[derive(Clone, Debug)]
pub struct Indices {
    pub(crate) shape: Dims,
    pub(crate) values: Vec<i64>,
}

impl Indices {
    /// Its values, row by row.
    pub fn into_values(self) -> Vec<i64> {
        self.values
    }

    /// Row-major `values` of that shape.
    ///
    /// # Panics
    /// If there are too many or too few.
    pub fn new(shape: &[usize], values: Vec<i64>) -> Self {
        assert_eq!(shape.iter().product::<usize>(), values.len());
        Self { shape: shape.into(), values }
    }

    /// Copies the argument called `name`.
    ///
    /// # Safety
    /// The tensor must be alive and as described.
    pub unsafe fn read(name: &str, tensor: &Tensor) -> Result<Self, Refusal> {
        let Tensor { dtype, device, .. } = *tensor;
        require!(
            matches!(dtype.name, "int64" | "int32"),
            "{name} has dtype {dtype}, but must be int64 or int32"
        );
        require!(device == Device::CPU, "{name} is on device {device}, but must be on cpu");
        let axis = View::new(tensor, 0, None).cols;
        require!(
            axis.count() <= MAX_INDICES,
            "{name} is {tensor}, but must have at most {MAX_INDICES} entries"
        );
        // SAFETY: the offset is that of an element, of the type that is read.
        let read = |offset_elems| unsafe {
            match dtype.name {
                "int64" => tensor.data.cast::<i64>().add(offset_elems).read_unaligned(),
                _ => tensor.data.cast::<i32>().add(offset_elems).read_unaligned().into(),
            }
        };
        let mut values = Vec::new();
        require!(
            values.try_reserve_exact(axis.count()).is_ok(),
            "there is not enough memory to copy {name}, which is {tensor}"
        );
        values.extend((0..axis.count()).map(|index| read(axis.offset_elems(index))));
        Ok(Self { shape: tensor.shape.clone(), values })
    }
}
