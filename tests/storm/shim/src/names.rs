//! A name server for one process, which knows one name.

use std::ffi::CStr;
use std::sync::LazyLock;
use std::time::Duration;

use libc::{addrinfo, c_char, c_int, c_void};

use crate::question::{FIRST_ADDRESS, LOOKUP_MS, NAME};

type Resolve = unsafe extern "C" fn(
    *const c_char,
    *const c_char,
    *const addrinfo,
    *mut *mut addrinfo,
) -> c_int;

#[unsafe(no_mangle)]
unsafe extern "C" fn getaddrinfo(
    host: *const c_char,
    service: *const c_char,
    hints: *const addrinfo,
    found: *mut *mut addrinfo,
) -> c_int {
    let real = real!(c"getaddrinfo" as Resolve);
    if host.is_null() || unsafe { CStr::from_ptr(host) }.to_bytes() != NAME.as_bytes() {
        return unsafe { real(host, service, hints, found) };
    }
    if let Some(ms) = std::env::var(LOOKUP_MS).ok().and_then(|it| it.parse().ok()) {
        std::thread::sleep(Duration::from_millis(ms));
    }
    let mut end = found;
    let first = std::env::var(FIRST_ADDRESS).ok();
    for address in first.as_deref().into_iter().chain(["127.0.0.1"]) {
        let address = format!("{address}\0");
        let failure = unsafe { real(address.as_ptr().cast(), service, hints, end) };
        if failure != 0 {
            return failure;
        }
        // The C library frees a list entry by entry, so two lists can be joined.
        while !unsafe { *end }.is_null() {
            end = unsafe { &raw mut (**end).ai_next };
        }
    }
    0
}
