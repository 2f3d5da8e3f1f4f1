//! Appends whole lines to a log file.

use crate::output::BlockingWriter;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{self, Seek, Write};

pub struct LineWriter {
    file: File,
    state: LineWriterState,
}

/// The part of a [`LineWriter`] that can be serialized.
#[derive(Serialize, Deserialize)]
pub(super) struct LineWriterState {
    /// Names the file in an error message.
    description: String,
    first_error: Option<String>,
}

impl LineWriter {
    /// `file` must be open with O_APPEND.
    pub fn new(file: File, description: String) -> Self {
        Self::from_parts(file, LineWriterState { description, first_error: None })
    }

    pub(super) fn from_parts(file: File, state: LineWriterState) -> Self {
        Self { file, state }
    }

    pub(super) fn into_parts(self) -> (File, LineWriterState) {
        (self.file, self.state)
    }

    /// Appends `line` completely or not at all, so that the next line, even of another run, stays parseable.
    /// Returns whether it was written.
    pub(super) fn append_line(&mut self, line: &str) -> bool {
        let mut written_count = 0;
        while written_count < line.len() {
            let error = match BlockingWriter(&self.file).write(&line.as_bytes()[written_count..]) {
                Ok(0) => io::ErrorKind::WriteZero.into(),
                Ok(count) => {
                    written_count += count;
                    continue;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => error,
            };
            self.remove_last_bytes(written_count);
            self.state.first_error.get_or_insert_with(|| error.to_string());
            return false;
        }
        true
    }

    /// Truncates the last `byte_count` bytes written. Fails on a pipe, and if another run has appended since.
    pub(super) fn remove_last_bytes(&mut self, byte_count: usize) -> bool {
        let (Ok(offset), Ok(metadata)) = (self.file.stream_position(), self.file.metadata()) else { return false };
        let new_length = offset.checked_sub(byte_count as u64).filter(|_| byte_count > 0 && offset == metadata.len());
        new_length.is_some_and(|length| self.file.set_len(length).is_ok())
    }

    /// Returns the error message for the first failed write.
    pub(super) fn describe_error(&self) -> Option<String> {
        self.state.first_error.as_ref().map(|error| format!("cannot write {}: {error}", self.state.description))
    }
}
