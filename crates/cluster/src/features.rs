//! What may be used only once every node supports it.
//!
//! Every release supports level 3, so only what came later has a gate.

/// Something that a cluster level brings.
#[derive(Clone, Copy, Debug)]
pub enum Feature {
    /// The commands and fields that came with level 4.
    Level4,
}

impl Feature {
    pub(crate) fn level(self) -> u32 {
        match self {
            Self::Level4 => 4,
        }
    }
}
