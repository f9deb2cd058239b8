//! What the shim asks the harness: five numbers, which one number answers. The first two are a kind and a process id.

/// The variable that names the harness's socket.
pub const SOCKET: &str = "STORM_SOCKET";
/// The variable that has the shim also ask about the boot clock, which is read too often to ask always.
pub const SUSPENDS: &str = "STORM_SUSPENDS";
/// The variable that has the shim also ask before each look at the monotonic clock, which no runtime goes long without.
pub const HANGS: &str = "STORM_HANGS";

/// A descriptor, an offset and a length. The answer is an error number, or 0 to go ahead.
pub const WRITE: i64 = 0;
/// A descriptor. The answer is an error number, or 0 once it counts as synced.
pub const SYNC: i64 = 1;
/// The answer is the disk's free bytes, or -1 to leave them as they are.
pub const SPACE: i64 = 2;
/// The answer is how many seconds the wall clock is ahead.
pub const CLOCK: i64 = 3;
/// A loopback port. The answer is the port to connect to in its place.
pub const ROUTE: i64 = 4;
/// A descriptor. It is answered once the read may go ahead.
pub const READ: i64 = 20;
/// The answer is for how many seconds the machine has been suspended.
pub const SUSPENDED: i64 = 10;
/// A thread id. It is answered once the thread may run on.
pub const RUN: i64 = 11;

/// The host name that the shim resolves by itself, to 127.0.0.1.
pub const NAME: &str = "peer.test";
/// The variable that says how many milliseconds each look-up of that name takes.
pub const LOOKUP_MS: &str = "STORM_LOOKUP_MS";
/// The variable that gives that name another address, before 127.0.0.1.
pub const FIRST_ADDRESS: &str = "STORM_FIRST_ADDRESS";
