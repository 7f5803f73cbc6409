use std::collections::HashMap;
use std::sync::Mutex;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Result;

/// A key-value store that all ranks can reach. Each attempt to connect needs an empty one, but
/// for the keys that start with `/`, which last as long as the group.
pub trait Store {
    /// Sets `key`.
    fn set(&self, key: &str, value: &[u8]) -> Result<()>;

    /// The value of `key` if it has one. Does not wait.
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>>;
}

/// Publishes `rank`'s entry on a topic.
pub(crate) fn write(
    store: &dyn Store,
    topic: &str,
    rank: usize,
    value: &impl Serialize,
) -> Result<()> {
    let bytes = serde_json::to_vec(value).expect("entries are plain data");
    store.set(&format!("{topic}/{rank}"), &bytes)
}

/// `rank`'s entry on a topic, if it has one.
pub(crate) fn read<T: DeserializeOwned>(
    store: &dyn Store,
    topic: &str,
    rank: usize,
) -> Result<Option<serde_json::Result<T>>> {
    Ok(store.get(&format!("{topic}/{rank}"))?.map(|bytes| serde_json::from_slice(&bytes)))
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
