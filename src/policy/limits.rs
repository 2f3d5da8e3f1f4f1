//! Resource limits of a run.

use crate::policy::error::ParseError;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// The field names are keys of the policy file and of the run log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    /// Wall-clock time.
    #[serde(with = "seconds")]
    pub timeout: Option<Duration>,
    #[serde(with = "seconds")]
    pub cpu: Option<Duration>,
    /// In bytes.
    pub memory: Option<u64>,
    pub processes: Option<u64>,
    /// In bytes.
    pub file_size: Option<u64>,
    /// The maximum number of denials.
    pub refusals: Option<u64>,
    pub tool_calls: Option<u64>,
}

/// Serializes a duration as a number of seconds.
mod seconds {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};
    use std::time::Duration;

    pub fn serialize<S: Serializer>(duration: &Option<Duration>, serializer: S) -> Result<S::Ok, S::Error> {
        duration.map(|duration| duration.as_secs_f64()).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
        Option::deserialize(deserializer)?
            .map(Duration::try_from_secs_f64)
            .transpose()
            .map_err(serde::de::Error::custom)
    }
}

impl Limits {
    /// The lower value of each limit.
    pub fn intersect(self, other: Self) -> Self {
        fn select_minimum<T: Ord>(left: Option<T>, right: Option<T>) -> Option<T> {
            left.into_iter().chain(right).min()
        }
        Self {
            timeout: select_minimum(self.timeout, other.timeout),
            cpu: select_minimum(self.cpu, other.cpu),
            memory: select_minimum(self.memory, other.memory),
            processes: select_minimum(self.processes, other.processes),
            file_size: select_minimum(self.file_size, other.file_size),
            refusals: select_minimum(self.refusals, other.refusals),
            tool_calls: select_minimum(self.tool_calls, other.tool_calls),
        }
    }
}

pub fn parse_duration(text: &str) -> Result<Duration, ParseError> {
    const MAX_DURATION: Duration = Duration::from_secs(10 * 365 * 86_400);
    match humantime::parse_duration(text.trim()) {
        Ok(duration) if !duration.is_zero() && duration <= MAX_DURATION => Ok(duration),
        _ => Err(ParseError::InvalidDuration(text.into())),
    }
}

pub fn parse_size(text: &str) -> Result<u64, ParseError> {
    match text.trim().parse::<bytesize::ByteSize>() {
        // A bare number has an ambiguous unit.
        Ok(size) if size.0 > 0 && text.contains(char::is_alphabetic) => Ok(size.0),
        _ => Err(ParseError::InvalidSize(text.into())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn intersection_takes_the_lower_or_only_value() {
        let inner = Limits { memory: Some(2), processes: Some(5), ..Limits::default() };
        let outer = Limits { memory: Some(1), ..Limits::default() };
        assert_eq!(inner.intersect(outer), Limits { memory: Some(1), processes: Some(5), ..Limits::default() });
    }

    #[test]
    fn values_need_a_unit_and_must_be_positive() {
        assert_eq!(parse_duration(" 500ms"), Ok(Duration::from_millis(500)));
        assert_eq!(parse_size("2KiB"), Ok(2048));
        for text in ["30", "0s", "11y"] {
            assert_eq!(parse_duration(text), Err(ParseError::InvalidDuration(text.into())));
        }
        for text in ["512", "0MB"] {
            assert_eq!(parse_size(text), Err(ParseError::InvalidSize(text.into())));
        }
    }
}
