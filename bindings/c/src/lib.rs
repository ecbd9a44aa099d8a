//! The C client. It translates types and errors; every decision is in the core's `client`.

// Items have their C names, so that one search finds a name on both sides.
#![allow(non_camel_case_types)]
// The header's comments state each function's contract; a "Safety" heading would end up there.
#![allow(clippy::missing_safety_doc)]

mod batch;
/// cbindgen:ignore
mod dlpack;
/// cbindgen:ignore
mod python;
mod reader;
mod status;

/// This header's release, as major * 10000 + minor * 100 + patch. Release 0.1.0 has no such macro.
pub const BATCHRING_VERSION: u32 = 300;

#[cfg(test)]
mod tests {
    use std::path::Path;

    #[test]
    fn the_version_macro_is_the_crates_version() {
        let parts = env!("CARGO_PKG_VERSION").split('.').map(|part| part.parse::<u32>().unwrap());
        assert_eq!(super::BATCHRING_VERSION, parts.fold(0, |number, part| number * 100 + part));
    }

    #[test]
    fn the_header_is_current() {
        let root = Path::new(env!("CARGO_MANIFEST_DIR"));
        let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
        let builder =
            cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs"));
        let mut generated = Vec::new();
        builder.generate().unwrap().write(&mut generated);
        let header = root.join("include/batchring.h");
        if std::env::var_os("UPDATE_HEADER").is_some() {
            std::fs::write(&header, &generated).unwrap();
        }
        assert!(std::fs::read(header).unwrap() == generated, "run again with UPDATE_HEADER=1");
    }
}
