//! Keeps a CPU call's temporaries for the next call.
//!
//! `malloc` gives large blocks back to the kernel, and clearing their pages anew takes an eighth of
//! a layer of experts.

use std::mem::take;
use std::sync::Mutex;

/// The most that a process keeps. Pages that no call has used take no memory.
const KEPT_BYTES: usize = 256 << 20;
const ALIGN_BYTES: usize = 64;

/// Nobody waits for this lock, as a fork may have copied it while it was held.
static KEPT: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

/// One call's. Like calls ask for like sizes in the same order, so each takes the next block.
#[derive(Default)]
pub struct Temporaries {
    blocks: Vec<Vec<u8>>,
    used: usize,
}

impl Temporaries {
    /// The address of that many bytes, which hold anything, unless there is not enough memory.
    /// `prepare` sees each block that is new.
    pub fn next(&mut self, len_bytes: usize, prepare: fn(*mut u8, usize)) -> Option<*mut u8> {
        if self.used == 0 {
            self.blocks = KEPT.try_lock().map(|mut kept| take(&mut *kept)).unwrap_or_default();
        }
        self.used += 1;
        self.blocks.resize_with(self.blocks.len().max(self.used), Vec::new);
        let (block, room_bytes) = (&mut self.blocks[self.used - 1], len_bytes + ALIGN_BYTES);
        if block.capacity() < room_bytes {
            *block = Vec::new();
            block.try_reserve_exact(room_bytes).ok()?;
            prepare(block.as_mut_ptr(), room_bytes);
        }
        Some(block.as_mut_ptr().map_addr(|address| address.next_multiple_of(ALIGN_BYTES)))
    }
}

impl Drop for Temporaries {
    fn drop(&mut self) {
        if self.used == 0 {
            return;
        }
        let mut room_bytes = KEPT_BYTES;
        for block in &mut self.blocks {
            match room_bytes.checked_sub(block.capacity()) {
                Some(rest_bytes) => room_bytes = rest_bytes,
                None => *block = Vec::new(),
            }
        }
        if let Ok(mut kept) = KEPT.try_lock() {
            std::mem::swap(&mut *kept, &mut self.blocks);
        }
    }
}
