//! How much memory the ranks may take. The kernel answers a request that it cannot meet by
//! killing a process, so they ask first, before any of them allocates.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::Hosts;

/// Memory that several ranks may draw on: the host's, or a cgroup's allowance.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemoryPool {
    /// The cgroup's inode, which is the same from inside any container, or `None` for the host.
    cgroup: Option<u64>,
    available_bytes: u64,
}

/// Where a version of cgroups keeps its figures.
struct Hierarchy {
    controller: &'static str,
    limit_file: &'static str,
    usage_file: &'static str,
    /// The page cache, which counts as used but is given back on demand.
    cache_fields: [&'static str; 2],
}

const HIERARCHIES: [Hierarchy; 2] = [
    Hierarchy {
        controller: "",
        limit_file: "memory.max",
        usage_file: "memory.current",
        cache_fields: ["active_file", "inactive_file"],
    },
    Hierarchy {
        controller: "memory",
        limit_file: "memory.limit_in_bytes",
        usage_file: "memory.usage_in_bytes",
        cache_fields: ["total_active_file", "total_inactive_file"],
    },
];

/// The pools that this process draws on, as far as `/proc` and `/sys` under `root` tell.
pub fn pools(root: &Path) -> Vec<MemoryPool> {
    let read = |path: &str| fs::read_to_string(root.join(path)).unwrap_or_default();
    let host = field(&read("proc/meminfo"), "MemAvailable:")
        .map(|kib| MemoryPool { cgroup: None, available_bytes: kib.saturating_mul(1024) });
    let memberships = read("proc/self/cgroup");
    let cgroups = memberships.lines().filter_map(|line| {
        let (controller, path) = line.split_once(':')?.1.split_once(":/")?;
        let hierarchy = HIERARCHIES.iter().find(|known| known.controller == controller)?;
        let mount = root.join("sys/fs/cgroup").join(controller);
        Some(Path::new(path).ancestors().filter_map(move |path| hierarchy.pool(&mount.join(path))))
    });
    host.into_iter().chain(cgroups.flatten()).collect()
}

/// Checks that every rank can take `each_bytes`, given each one's pools. The error has the first
/// rank that draws on a pool that is too small.
pub fn check<'a>(
    ranks: impl Iterator<Item = &'a [MemoryPool]>,
    hosts: &Hosts,
    each_bytes: usize,
    what: &str,
) -> Result<(), (usize, String)> {
    let mut users = BTreeMap::<_, Vec<_>>::new();
    for (rank, pools) in ranks.enumerate() {
        for pool in pools {
            let users = users.entry((hosts.first(rank), pool.cgroup)).or_default();
            users.push((rank, pool.available_bytes));
        }
    }
    users.into_iter().try_for_each(|((_, cgroup), users)| {
        let needed_bytes = (each_bytes as u64).saturating_mul(users.len() as u64);
        let Some(&(rank, available_bytes)) = users.iter().find(|user| user.1 < needed_bytes) else {
            return Ok(());
        };
        let place = if cgroup.is_some() { "in its cgroup" } else { "on its host" };
        let (needed_mib, available_mib) = (needed_bytes.div_ceil(1 << 20), available_bytes >> 20);
        let reason = format!(
            "the {what} {place} need {needed_mib} MiB of memory, but only {available_mib} MiB \
             is available"
        );
        Err((rank, reason))
    })
}

impl Hierarchy {
    /// `None` if the cgroup has no limit, or is not visible from here.
    fn pool(&self, folder: &Path) -> Option<MemoryPool> {
        let read = |name: &str| fs::read_to_string(folder.join(name)).ok();
        let number = |name| read(name)?.trim().parse::<u64>().ok();
        let (limit_bytes, usage_bytes) = (number(self.limit_file)?, number(self.usage_file)?);
        let stat = read("memory.stat").unwrap_or_default();
        let cache_bytes = self.cache_fields.iter().filter_map(|name| field(&stat, name)).sum();
        Some(MemoryPool {
            cgroup: Some(folder.metadata().ok()?.ino()),
            available_bytes: limit_bytes.saturating_sub(usage_bytes.saturating_sub(cache_bytes)),
        })
    }
}

fn field(table: &str, name: &str) -> Option<u64> {
    table.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn available_mib(files: &[(&str, &str)]) -> Vec<u64> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        pools(root.path()).iter().map(|pool| pool.available_bytes / MIB).collect()
    }

    #[test]
    fn a_limit_on_any_ancestor_counts_and_the_page_cache_does_not() {
        let files = [
            ("proc/meminfo", "MemTotal: 9999999 kB\nMemAvailable:    4194304 kB\n"),
            ("proc/self/cgroup", "0::/pod/rank\n"),
            ("sys/fs/cgroup/pod/rank/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/rank/memory.current", "1048576\n"),
            ("sys/fs/cgroup/pod/memory.max", "104857600\n"),
            ("sys/fs/cgroup/pod/memory.current", "94371840\n"),
            ("sys/fs/cgroup/pod/memory.stat", "active_file 1048576\ninactive_file 2097152\n"),
        ];
        assert_eq!(available_mib(&files), [4096, 13]);
    }

    #[test]
    fn an_old_container_sees_its_own_cgroup_as_the_root() {
        let files = [
            ("proc/self/cgroup", "5:cpu:/docker/1\n4:memory:/docker/1\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "67108864\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "4194304\n"),
        ];
        assert_eq!(available_mib(&files), [60]);
    }

    #[test]
    fn a_pool_must_hold_the_heaps_of_the_ranks_that_share_it() {
        let verdict = |cgroups: [u64; 3]| {
            let pools =
                cgroups.map(|id| [MemoryPool { cgroup: Some(id), available_bytes: 100 * MIB }]);
            check(pools.iter().map(|pools| &pools[..]), &Hosts::default(), 64 << 20, "heaps")
        };
        assert_eq!(verdict([7, 8, 9]), Ok(()));
        let (rank, reason) = verdict([7, 8, 8]).unwrap_err();
        assert_eq!(rank, 1);
        assert!(reason.contains("in its cgroup need 128 MiB of memory, but only 100"), "{reason}");
    }
}
