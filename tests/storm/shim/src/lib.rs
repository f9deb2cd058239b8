//! Loaded into an unchanged node with `LD_PRELOAD`, this asks the fault harness before each write, sync, connection and
//! look at the wall clock or the disk's space. It decides nothing itself: see `machine` in the harness.

#![cfg(target_os = "linux")]
#![allow(
    unsafe_code,
    reason = "each function stands in for the C library's, and passes on its caller's pointers under the same contract"
)]

mod question;

use std::cell::OnceCell;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::LazyLock;

use libc::{c_char, c_int, c_void, clockid_t, sockaddr, sockaddr_in, socklen_t, timespec};

/// The C library's own function of this name and type.
macro_rules! real {
    ($name:literal as $type:ty) => {{
        static REAL: LazyLock<$type> = LazyLock::new(|| unsafe {
            std::mem::transmute::<*mut c_void, $type>(libc::dlsym(libc::RTLD_NEXT, $name.as_ptr()))
        });
        *REAL
    }};
}

// It comes after the macro, which it uses.
mod names;

/// `None` if there is no harness to ask.
fn ask(kind: i64, arguments: [i64; 3]) -> Option<i64> {
    thread_local!(static HARNESS: OnceCell<Option<UnixStream>> = const { OnceCell::new() });
    let exchange = |harness: &OnceCell<Option<UnixStream>>| {
        let connect = || UnixStream::connect(std::env::var_os(question::SOCKET)?).ok();
        let (mut harness, mut answer) = (harness.get_or_init(connect).as_ref()?, [0; 8]);
        let [first, second, third] = arguments;
        let numbers = [kind, std::process::id().into(), first, second, third];
        harness
            .write_all(numbers.map(i64::to_ne_bytes).as_flattened())
            .ok()?;
        harness.read_exact(&mut answer).ok()?;
        Some(i64::from_ne_bytes(answer))
    };
    HARNESS.try_with(exchange).ok()?
}

/// 0, or -1 with the error number set.
fn verdict(kind: i64, arguments: [i64; 3]) -> c_int {
    match ask(kind, arguments).unwrap_or(libc::EIO.into()) {
        0 => 0,
        error => {
            unsafe { *libc::__errno_location() = error as c_int };
            -1
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pwrite64(
    file: c_int,
    bytes: *const c_void,
    length: usize,
    offset: i64,
) -> isize {
    let real =
        real!(c"pwrite64" as unsafe extern "C" fn(c_int, *const c_void, usize, i64) -> isize);
    match verdict(question::WRITE, [file.into(), offset, length as i64]) {
        0 => unsafe { real(file, bytes, length, offset) },
        _ => -1,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pread64(file: c_int, bytes: *mut c_void, length: usize, offset: i64) -> isize {
    let real = real!(c"pread64" as unsafe extern "C" fn(c_int, *mut c_void, usize, i64) -> isize);
    ask(question::READ, [file.into(), 0, 0]);
    unsafe { real(file, bytes, length, offset) }
}

/// The harness alone decides what a power cut leaves, so the real disk need not be waited for.
#[unsafe(no_mangle)]
extern "C" fn fsync(file: c_int) -> c_int {
    verdict(question::SYNC, [file.into(), 0, 0])
}

#[unsafe(no_mangle)]
extern "C" fn fdatasync(file: c_int) -> c_int {
    fsync(file)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn statvfs64(path: *const c_char, found: *mut libc::statvfs64) -> c_int {
    let real =
        real!(c"statvfs64" as unsafe extern "C" fn(*const c_char, *mut libc::statvfs64) -> c_int);
    let result = unsafe { real(path, found) };
    if result == 0
        && let Some(free @ 0..) = ask(question::SPACE, [0; 3])
    {
        unsafe { (*found).f_bavail = free as u64 / (*found).f_frsize };
    }
    result
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: clockid_t, time: *mut timespec) -> c_int {
    let real = real!(c"clock_gettime" as unsafe extern "C" fn(clockid_t, *mut timespec) -> c_int);
    static HANGS: LazyLock<bool> = LazyLock::new(|| std::env::var_os(question::HANGS).is_some());
    if clock == libc::CLOCK_MONOTONIC && *HANGS {
        ask(question::RUN, [unsafe { libc::gettid() }.into(), 0, 0]);
    }
    let result = unsafe { real(clock, time) };
    if result == 0 && clock == libc::CLOCK_REALTIME {
        unsafe { (*time).tv_sec += ask(question::CLOCK, [0; 3]).unwrap_or(0) };
    }
    static SUSPENDS: LazyLock<bool> =
        LazyLock::new(|| std::env::var_os(question::SUSPENDS).is_some());
    if result == 0 && clock == libc::CLOCK_BOOTTIME && *SUSPENDS {
        unsafe { (*time).tv_sec += ask(question::SUSPENDED, [0; 3]).unwrap_or(0) };
    }
    result
}

#[unsafe(no_mangle)]
unsafe extern "C" fn connect(socket: c_int, to: *const sockaddr, length: socklen_t) -> c_int {
    let real =
        real!(c"connect" as unsafe extern "C" fn(c_int, *const sockaddr, socklen_t) -> c_int);
    if unsafe { (*to).sa_family } != libc::AF_INET as libc::sa_family_t {
        return unsafe { real(socket, to, length) };
    }
    let mut to = unsafe { to.cast::<sockaddr_in>().read_unaligned() };
    let port = ask(question::ROUTE, [u16::from_be(to.sin_port).into(), 0, 0]);
    to.sin_port = port.map_or(to.sin_port, |port| (port as u16).to_be());
    unsafe { real(socket, (&raw const to).cast(), length) }
}
