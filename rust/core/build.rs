//! Lists the files in `src/cache/policies/`, so that a new KV policy is one file and nothing else.

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let folder = |variable| PathBuf::from(env::var_os(variable).expect("cargo sets it"));
    println!("cargo::rerun-if-changed=src/cache/policies");
    let mut policies = Vec::new();
    for entry in fs::read_dir(folder("CARGO_MANIFEST_DIR").join("src/cache/policies"))? {
        let file = entry?.file_name();
        let name = file.to_str().and_then(|file| file.strip_suffix(".rs")).filter(|name| !name.starts_with('.'));
        // The paths are relative, since checkouts that share a target folder also share this list.
        policies.extend(name.map(|name| format!("{name} \"policies/{name}.rs\"")));
    }
    policies.sort();
    let list = format!("macro_rules! each_file {{ ($then:ident) => {{ $then! {{ {} }} }}; }}", policies.join(" "));
    fs::write(folder("OUT_DIR").join("policies.rs"), list)
}
