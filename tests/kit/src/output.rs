//! What a process printed, and checks of it.

use serde_json::Value;

/// What a process printed.
pub struct Output {
    /// Standard output.
    pub stdout: Vec<u8>,
    /// Standard error.
    pub stderr: String,
}

impl Output {
    /// Standard output, which must be UTF-8.
    pub fn text(&self) -> &str {
        str::from_utf8(&self.stdout).unwrap()
    }

    /// Standard output, which must be one JSON value.
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.stdout).unwrap()
    }

    /// Standard output, which must have a JSON value on each line.
    pub fn json_lines(&self) -> Vec<Value> {
        self.text()
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// Checks that standard error has all of `words`.
    #[track_caller]
    pub fn complains_of(&self, words: &[&str]) {
        assert_mentions(&self.stderr, words);
    }
}

/// Checks that a message has all of `words`.
#[track_caller]
pub fn assert_mentions(message: &str, words: &[&str]) {
    for word in words {
        assert!(message.contains(word), "{word:?} is not in {message:?}");
    }
}
