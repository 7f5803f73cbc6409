//! A store for programs that have no other.

use std::path::PathBuf;
use std::{fs, io};

use shmem_symm::{Error, Result, Store};

/// A store in a folder that exists, and that only the ranks can write. Each group needs a new one.
pub struct FolderStore(pub PathBuf);

impl FolderStore {
    fn path(&self, key: &str) -> PathBuf {
        self.0.join(key.replace('/', "-"))
    }

    fn error(&self, error: io::Error) -> Error {
        Error::Store(format!("{}: {error}", self.0.display()))
    }
}

impl Store for FolderStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        // A reader must never see half a value.
        let draft = self.path(&format!("{key}.draft"));
        let written = fs::write(&draft, value).and_then(|()| fs::rename(draft, self.path(key)));
        written.map_err(|error| self.error(error))
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        match fs::read(self.path(key)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            value => value.map(Some).map_err(|error| self.error(error)),
        }
    }
}
