//! What is registered with torch: each operator, and for some a form that takes `out`.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;

use shmem_ops::call::{Operator, Parameter};
use shmem_ops::operators::REGISTRY;

pub struct Registration {
    pub operator: &'static Operator,
    pub name: String,
    /// The schema after the name.
    pub schema: &'static str,
    pub parameters: Vec<Parameter>,
    /// How many tensors it returns.
    pub results: usize,
    /// Whether other ranks take part.
    pub has_group: bool,
    pub fused_calls: AtomicU64,
    pub serial_calls: AtomicU64,
}

pub static KERNELS: LazyLock<Vec<Registration>> = LazyLock::new(|| {
    let plain = REGISTRY.iter().map(|&own| Registration::new(own, own.name.into(), own.schema));
    plain.chain(REGISTRY.iter().filter(|own| own.takes_out).map(|own| with_out(own))).collect()
});

/// An operator of its own, since an overload would change how torch parses the plain one's calls.
fn with_out(operator: &'static Operator) -> Registration {
    let (parameters, results) = operator.schema[1..].split_once(" -> ").expect("it has results");
    let rest = if results == "Tensor" { "()" } else { "Tensor" };
    let schema = format!("(Tensor(a!) out, {parameters} -> {rest}");
    Registration::new(operator, format!("_{}_out", operator.name), schema.leak())
}

impl Registration {
    fn new(operator: &'static Operator, name: String, schema: &'static str) -> Self {
        let parameters: Vec<_> = Parameter::list(schema).collect();
        let has_group = parameters.iter().any(|parameter| parameter.name == "group");
        let results = schema.rsplit("->").next().map_or(0, |text| text.matches("Tensor").count());
        let (fused_calls, serial_calls) = Default::default();
        Self { operator, name, schema, parameters, results, has_group, fused_calls, serial_calls }
    }
}
