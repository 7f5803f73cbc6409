use std::collections::HashMap;
use std::sync::Mutex;

use crate::Result;

/// A key-value store that all ranks can reach. Each attempt to connect needs an empty one.
pub trait Store {
    /// Sets `key`.
    fn set(&self, key: &str, value: &[u8]) -> Result<()>;

    /// The value of `key` if it has one. Does not wait.
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>>;
}

/// A store for ranks that are threads of one process.
#[derive(Default)]
pub struct MemoryStore(Mutex<HashMap<String, Vec<u8>>>);

impl Store for MemoryStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.0.lock().expect("no holder panics").insert(key.into(), value.into());
        Ok(())
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.0.lock().expect("no holder panics").get(key).cloned())
    }
}
