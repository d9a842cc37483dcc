//! Lists the files in `src/cache/policies/`, so that a new KV policy is one file and nothing else.

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let folder = |variable| PathBuf::from(env::var_os(variable).expect("cargo sets it"));
    println!("cargo::rerun-if-changed=src/cache/policies");
    let mut policies = Vec::new();
    for entry in fs::read_dir(folder("CARGO_MANIFEST_DIR").join("src/cache/policies"))? {
        let path = entry?.path();
        let name = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".rs"));
        policies.extend(name.filter(|name| !name.starts_with('.')).map(|name| format!("{name} {path:?}")));
    }
    policies.sort();
    fs::write(folder("OUT_DIR").join("policies.rs"), format!("policies! {{ {} }}", policies.join(" ")))
}
