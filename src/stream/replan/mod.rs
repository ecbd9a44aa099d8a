//! Going on from a state under another plan; docs/internals/stream.md specifies it.
//!
//! `pairing` finds the state's sources among the job's, and `repeats` refuses a new source that is an
//! old one in disguise. `former` opens the state's own stream again, and `settle` finds there what
//! each source still owes. `starts` puts these together.

mod earlier_epochs;
mod former;
pub(super) mod pairing;
mod repeats;
mod settle;
mod starts;
