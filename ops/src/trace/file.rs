//! The file that all of a machine's ranks append their events to.
//!
//! It is a JSON array with an event on each line, and no closing bracket, which the format allows.
//! Each write is whole lines, so the file can be opened at any time, and after any crash.

use std::fs::{self, File, TryLockError};
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

/// It keeps a long run from filling the disk.
pub const LIMIT_BYTES: u64 = 512 << 20;

/// Makes sure that `folder` exists and takes new files.
pub fn prepare(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let thread = std::thread::current().id();
    let probe = folder.join(format!(".{}-{}-{thread:?}", machine(), std::process::id()));
    File::create(&probe).and_then(|_| fs::remove_file(probe))
}

/// Opens the latest file if a live process has it, as that is of this run, or else starts the next.
pub fn join(folder: &Path) -> io::Result<(File, PathBuf)> {
    // The ranks choose one at a time. None waits long, in case the chooser has been stopped.
    let turn = File::open(folder)?;
    for _ in (0..1000).take_while(|_| is_locked(&turn)) {
        std::thread::sleep(Duration::from_millis(1));
    }
    let prefix = format!("trace-{}-", machine());
    let run_of = |entry: io::Result<fs::DirEntry>| -> Option<u32> {
        entry.ok()?.file_name().to_str()?.strip_prefix(&prefix)?.strip_suffix(".json")?.parse().ok()
    };
    let latest = u64::from(fs::read_dir(folder)?.filter_map(run_of).max().unwrap_or(0));
    let path = |run| folder.join(format!("{prefix}{run}.json"));
    let is_live = File::options().append(true).open(path(latest)).is_ok_and(|f| is_locked(&f));
    let path = path(latest + u64::from(!is_live));
    let mut file = File::options().read(true).append(true).create(true).open(&path)?;
    if file.metadata()?.len() == 0 {
        file.write_all(b"[\n")?;
    }
    // Where the file system has no locks, each rank gets a file of its own.
    let _ = file.try_lock_shared();
    // The run goes on after its groups are destroyed, so the lock lasts as long as the process.
    static HELD: OnceLock<io::Result<File>> = OnceLock::new();
    HELD.get_or_init(|| file.try_clone());
    Ok((file, path))
}

/// Appends whole lines, and fails once the file is full.
pub fn append(mut file: &File, lines: &str, limit_bytes: u64) -> io::Result<()> {
    file.write_all(lines.as_bytes())?;
    match file.stream_position()? < limit_bytes {
        true => Ok(()),
        false => Err(io::Error::other(format!("it has reached {} MiB", limit_bytes >> 20))),
    }
}

/// This machine's name, as far as it suits a file name.
pub fn machine() -> String {
    let name = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    name.chars().filter(|&c| c.is_ascii_alphanumeric() || "-_.".contains(c)).collect()
}

/// Whether somebody else has a lock on it. If not, `file` now has.
fn is_locked(file: &File) -> bool {
    matches!(file.try_lock(), Err(TryLockError::WouldBlock))
}

#[test]
fn a_full_file_takes_its_last_lines_whole_and_then_says_so() {
    let folder = tempfile::tempdir().unwrap();
    let (file, path) = join(folder.path()).unwrap();
    assert!(append(&file, "{},\n", 8).is_ok());
    assert!(append(&file, "{},\n", 8).is_err());
    assert_eq!(fs::read_to_string(path).unwrap(), "[\n{},\n{},\n");
}
