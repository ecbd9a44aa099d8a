//! What must hold for any input. Each function takes bytes and panics if it finds a fault.
//!
//! The targets in `fuzz/` call these functions, and so do the unit tests, which keeps them working.
//! None of them reaches the network, or reads data outside its temporary folder.

mod binary;
mod files;
mod input;
mod records;
mod settings;
mod state;
mod text;

pub use binary::binary;
pub use records::records;
pub use settings::settings;
pub use state::state;
pub use text::text;

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn no_target_finds_a_fault_in_noise(input in prop::collection::vec(any::<u8>(), 0..24)) {
            for target in [super::binary, super::records, super::settings, super::state, super::text] {
                target(&input);
            }
        }
    }
}
