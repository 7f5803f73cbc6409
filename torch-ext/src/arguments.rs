//! A call's arguments, taken off the dispatcher's stack as its schema directs.

use std::pin::Pin;

use cxx::UniquePtr;
use shmem_ops::semantics::{Indices, Refusal};
use shmem_ops::tensor::{DType, Tensor};
use smallvec::SmallVec;

use crate::bridge::ffi;
use crate::tensors;

type Taker = fn(Pin<&mut ffi::Stack>, usize) -> Result<Value, cxx::Exception>;

pub struct Parameter {
    pub name: String,
    take: Taker,
}

pub enum Value {
    None,
    Tensor(UniquePtr<ffi::Tensor>),
    Str(String),
    Int(i64),
    Ints(Vec<i64>),
    Bool(bool),
    DType(i32),
}

impl Parameter {
    /// The parameters of a schema such as `(Tensor x, *, int dim=0) -> Tensor`.
    pub fn list(schema: &str) -> Vec<Self> {
        let (list, _results) = schema[1..].split_once(") ->").expect("a schema has results");
        let parameter = |(kind, rest): (&str, &str)| {
            let name = rest.split_once('=').map_or(rest, |(name, _default)| name);
            Self { name: name.into(), take: taker(kind) }
        };
        list.split(", ").filter_map(|text| text.split_once(' ')).map(parameter).collect()
    }
}

fn taker(kind: &str) -> Taker {
    match kind {
        "Tensor" | "Tensor(a!)" | "Tensor(b!)" => {
            |stack, index| stack.take_tensor(index).map(Value::Tensor)
        }
        "Tensor?" => |stack, index| {
            let tensor = stack.take_optional_tensor(index)?;
            Ok(if tensor.is_null() { Value::None } else { Value::Tensor(tensor) })
        },
        "str" => |stack, index| stack.take_string(index).map(Value::Str),
        "int" => |stack, index| stack.take_int(index).map(Value::Int),
        "SymInt[]" => |stack, index| stack.take_ints(index).map(Value::Ints),
        "bool" => |stack, index| stack.take_bool(index).map(Value::Bool),
        "ScalarType?" => |stack, index| {
            let code = stack.take_optional_dtype(index)?;
            Ok(if code < 0 { Value::None } else { Value::DType(code) })
        },
        _ => unreachable!("no schema has a {kind}"),
    }
}

/// The getters panic if the schema has no such parameter of that type.
pub struct Arguments<'a>(pub SmallVec<[(&'a str, Value); 12]>);

impl<'a> Arguments<'a> {
    pub fn take(
        parameters: &'a [Parameter],
        mut stack: Pin<&mut ffi::Stack>,
    ) -> Result<Self, cxx::Exception> {
        let take = |(index, Parameter { name, take }): (_, &'a _)| {
            Ok((name.as_str(), take(stack.as_mut(), index)?))
        };
        parameters.iter().enumerate().map(take).collect::<Result<_, _>>().map(Self)
    }

    /// The first argument, on whose device the results go.
    pub fn first_tensor(&self) -> &ffi::Tensor {
        let (_, Value::Tensor(tensor)) = &self.0[0] else { panic!("a tensor comes first") };
        tensor
    }

    pub fn tensor(&self, name: &str) -> Result<Tensor, Refusal> {
        Ok(self.optional_tensor(name)?.expect("the schema requires it"))
    }

    pub fn optional_tensor(&self, name: &str) -> Result<Option<Tensor>, Refusal> {
        let Value::Tensor(tensor) = self.get(name) else { return Ok(None) };
        tensors::describe(name, tensor).map(Some)
    }

    pub fn indices(&self, name: &str) -> Result<Indices, Refusal> {
        // SAFETY: we hold the tensor, and it was described a moment ago.
        unsafe { Indices::read(name, &self.tensor(name)?) }
    }

    pub fn optional_dtype(&self, name: &str) -> Result<Option<DType>, Refusal> {
        let &Value::DType(code) = self.get(name) else { return Ok(None) };
        tensors::dtype(name, code).map(Some)
    }

    pub fn str(&self, name: &str) -> &str {
        let Value::Str(text) = self.get(name) else { panic!("{name} is no str") };
        text
    }

    pub fn int(&self, name: &str) -> i64 {
        let &Value::Int(value) = self.get(name) else { panic!("{name} is no int") };
        value
    }

    pub fn ints(&self, name: &str) -> &[i64] {
        let Value::Ints(values) = self.get(name) else { panic!("{name} is no list") };
        values
    }

    pub fn bool(&self, name: &str) -> bool {
        let &Value::Bool(value) = self.get(name) else { panic!("{name} is no bool") };
        value
    }

    fn get(&self, name: &str) -> &Value {
        &self.0.iter().find(|entry| entry.0 == name).expect("the schema has it").1
    }
}
