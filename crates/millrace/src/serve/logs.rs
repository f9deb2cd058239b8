//! A node's log on standard error, as lines of text or of JSON.

use std::io::{self, IsTerminal};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

static IS_JSON: AtomicBool = AtomicBool::new(false);

/// Whether everything on standard error is to be JSON, the last error too.
pub fn is_json() -> bool {
    IS_JSON.load(Relaxed)
}

pub fn begin(level: LevelFilter, as_json: bool) {
    // openraft reports every unreachable peer of every Raft group as an error, so libraries speak only when tracing.
    let libraries = if level > LevelFilter::DEBUG {
        LevelFilter::INFO
    } else {
        LevelFilter::OFF
    };
    let targets = Targets::new()
        .with_target("millrace", level)
        .with_default(libraries);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .log_internal_errors(false);
    let lines = match as_json {
        true => lines
            .json()
            .flatten_event(true)
            .with_current_span(false)
            .with_span_list(false)
            .boxed(),
        false => lines
            .with_ansi(io::stderr().is_terminal())
            .with_target(false)
            .boxed(),
    };
    tracing_subscriber::registry()
        .with(targets)
        .with(lines)
        .init();
    if as_json {
        std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
    }
    IS_JSON.store(as_json, Relaxed);
}
