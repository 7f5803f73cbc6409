//! Names this build by its source, so that ranks which run different code find out.

use std::hash::Hasher;

/// All that decides what ranks send each other, where they look for it, and how they sum it.
const FOLDERS: [&str; 4] = ["src", "../symm/src", "../kernels/cpu/src", "../kernels/ascend"];

fn main() -> anyhow::Result<()> {
    let mut hasher = fnv::FnvHasher::default();
    for folder in FOLDERS {
        println!("cargo::rerun-if-changed={folder}");
        for entry in walkdir::WalkDir::new(folder).sort_by_file_name() {
            let path = entry?.into_path();
            if path.extension().is_some_and(|kind| kind == "rs" || kind == "h" || kind == "cpp") {
                hasher.write(&std::fs::read(path)?);
            }
        }
    }
    println!("cargo::rustc-env=SOURCE_HASH={:016x}", hasher.finish());
    Ok(())
}
