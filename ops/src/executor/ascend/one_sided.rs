//! Users' symmetric memory on NPUs. Each allocation is a SHMEM instance of its own.
//!
//! SHMEM frees memory only collectively. So an allocation is freed by the group's next one, if all
//! ranks have dropped it by then.

use std::sync::Arc;

use shmem_ascend::{Segment, sys};
use shmem_symm::{Error, Result};

use super::connect::{free_instance, instances};
use super::{AscendExecutor, DeviceFramework, digest};

/// What a rank says of each instance when the group allocates.
const FREE: u8 = 0;
const TAKEN: u8 = 1;
const DROPPED: u8 = 2;

/// This rank's part of a symmetric allocation.
pub struct Allocation {
    instance: u8,
    /// Where it starts on the device.
    pub address: u64,
    /// Where the host can reach it, which is never so on an NPU, or else 0.
    pub host_address: u64,
    len_bytes: u64,
}

/// A segment, and its allocation, which is in use while anybody else holds it.
pub(super) type Allocated = (Segment, Arc<Allocation>);

impl AscendExecutor {
    /// Allocates zeroed memory on every rank. It waits for the device.
    pub fn allocate(
        &mut self,
        fingerprint: &str,
        len_bytes: u64,
        framework: &mut dyn DeviceFramework,
    ) -> Result<Arc<Allocation>> {
        self.check_usable()?;
        let id = (self.rank == 0).then(|| self.context.library().unique_id()).transpose();
        let id = id.map_err(|reason| self.back_out(reason, framework))?.unwrap_or_default();
        let mut states = [FREE; 256];
        instances().iter().for_each(|&instance| states[usize::from(instance)] = TAKEN);
        for (_, dropped) in self.segments.iter().filter(|own| Arc::strong_count(&own.1) == 1) {
            states[usize::from(dropped.instance)] = DROPPED;
        }
        let all = self.gather(fingerprint, &[&states[..], &id.bytes].concat(), framework)?;
        let all: Vec<_> = all.chunks(states.len() + id.bytes.len()).collect();
        let all_say =
            |instance: u8, state| all.iter().all(|own| own[usize::from(instance)] == state);

        for (segment, dropped) in
            self.segments.extract_if(.., |own| all_say(own.1.instance, DROPPED))
        {
            // SAFETY: no rank can name it any more, and each has finished its launches on it.
            unsafe { self.context.free(segment) }.map_err(Error::Local)?;
            instances().remove(&dropped.instance);
        }
        if self.profile.hosts.are_several() {
            return Err(Error::Local(
                "the group spans servers, but its NPUs must be in one".into(),
            ));
        }
        let instance =
            free_instance(|instance| all_say(instance, FREE) || all_say(instance, DROPPED))
                .map_err(Error::Local)?;
        instances().insert(instance);
        let id =
            sys::AscendUniqueId { bytes: all[0][states.len()..].try_into().expect("it is one") };
        let made = self.context.allocate(id, instance.into(), len_bytes);
        let outcomes = self.gather(fingerprint, &[made.is_ok().into()], framework)?;
        let segment = made.map_err(Error::Local)?;
        if let Some(rank) = outcomes.iter().position(|&is_ok| is_ok == 0) {
            return Err(Error::Local(format!("rank {rank} could not allocate its part")));
        }
        let (address, host_address) = segment.addresses();
        let allocation = Arc::new(Allocation { instance, address, host_address, len_bytes });
        self.segments.push((segment, Arc::clone(&allocation)));
        Ok(allocation)
    }

    /// Queues an operation whose `address` counts from the start of the allocation.
    ///
    /// # Safety
    /// A copy's local end must be on this device, and stay valid until the stream has run it.
    pub unsafe fn one_sided(
        &mut self,
        allocation: &Arc<Allocation>,
        op: sys::AscendOneSided,
        framework: &mut dyn DeviceFramework,
    ) -> Result<()> {
        self.check_usable()?;
        if !self.segments.iter().any(|own| Arc::ptr_eq(&own.1, allocation)) {
            return Err(Error::Local("the tensor's group has been destroyed".into()));
        }
        let last_row =
            u128::from(op.address) + u128::from(op.rows - 1) * u128::from(op.stride_bytes);
        assert!(last_row + u128::from(op.row_bytes) <= allocation.len_bytes.into());
        assert!((op.pe as usize) < self.profile.ranks && op.rows.max(op.row_bytes) <= 1 << 30);
        let op = sys::AscendOneSided {
            instance: allocation.instance.into(),
            address: allocation.address + op.address,
            timeout_us: self.timeout_us(),
            ..op
        };
        // SAFETY: the rows are within one of this context's segments, and the caller vouches for
        // the other end.
        let launch = |stream| unsafe { self.context.one_sided(&op, stream) };
        framework.stream().and_then(launch).map_err(|reason| self.fail(Error::Local(reason)))?;
        self.status(false, "")
    }

    /// Queues a call that ends only once every rank's stream has reached it.
    pub fn barrier(&mut self, framework: &mut dyn DeviceFramework) -> Result<()> {
        const FINGERPRINT: &str = "symm.barrier()";
        self.launch_header(digest(FINGERPRINT), framework)?;
        self.status(false, FINGERPRINT)
    }
}
