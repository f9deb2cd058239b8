//! Nodes that die, hang, stop or fall behind, while records are written and read.

mod catch_up;
mod crashes;
mod cut_link;
mod groups;
mod hibernation;
mod stragglers;
