//! Reads the parameters out of a schema in torch's notation.

use super::arguments::Value;

/// One of an operator's parameters.
#[derive(Clone, Copy, Debug)]
pub struct Parameter {
    /// Its name.
    pub name: &'static str,
    /// Its type.
    pub kind: Kind,
    /// The text of its default, which is empty if it has none.
    default: &'static str,
}

/// The types that schemas use.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "they are torch's")]
pub enum Kind {
    Tensor,
    MutableTensor,
    OptionalTensor,
    Str,
    Int,
    Ints,
    Float,
    Bool,
    OptionalDType,
}

impl Parameter {
    /// The parameters of a schema such as `(Tensor x, *, int dim=0) -> Tensor`.
    pub fn list(schema: &'static str) -> impl Iterator<Item = Self> {
        let (list, _results) = schema[1..].split_once(") ->").expect("a schema has results");
        list.split(", ").filter_map(|text| text.split_once(' ')).map(|(kind, rest)| {
            let (name, default) = rest.split_once('=').unwrap_or((rest, ""));
            let kind = match kind {
                "Tensor" => Kind::Tensor,
                "Tensor(a!)" | "Tensor(b!)" => Kind::MutableTensor,
                "Tensor?" => Kind::OptionalTensor,
                "str" => Kind::Str,
                "int" => Kind::Int,
                "SymInt[]" => Kind::Ints,
                "float" => Kind::Float,
                "bool" => Kind::Bool,
                "ScalarType?" => Kind::OptionalDType,
                _ => unreachable!("no schema has a {kind}"),
            };
            Self { name, kind, default }
        })
    }

    /// Its value if the caller gives none.
    pub(super) fn default(&self) -> Value {
        match self.kind {
            Kind::Str => self.default.trim_matches('"').into(),
            Kind::Int => self.default.parse().map_or(Value::None, Value::Int),
            Kind::Float => self.default.parse().map_or(Value::None, Value::Float),
            Kind::Bool => Value::Bool(self.default == "True"),
            _ => Value::None,
        }
    }
}
