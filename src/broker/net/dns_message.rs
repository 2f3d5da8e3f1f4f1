//! The subset of the DNS wire format (RFC 1035) that the stub server needs: one question, and at most one A record.

use std::net::Ipv4Addr;

const HEADER_LENGTH: usize = 12;
const MAX_LABEL_LENGTH: usize = 63;
const TYPE_A_CLASS_IN: [u8; 4] = [0, 1, 0, 1];
const ANSWER_TTL_SECONDS: u32 = 3600;

/// The RCODE of a failed query.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DnsError {
    FormatError = 1,
    ServerFailure = 2,
    NoSuchName = 3,
}

struct DnsQuestion {
    name: String,
    is_ipv4_query: bool,
    /// The offset just past the question section.
    end_offset: usize,
}

/// Returns `None` unless `query` is a standard query with exactly one question.
fn parse_question(query: &[u8]) -> Option<DnsQuestion> {
    const RESPONSE_AND_OPCODE_MASK: u8 = 0xf8;
    let [_, _, flags, _, 0, 1, ..] = *query.first_chunk::<HEADER_LENGTH>()? else { return None };
    if flags & RESPONSE_AND_OPCODE_MASK != 0 {
        return None;
    }
    let mut offset = HEADER_LENGTH;
    let mut labels = Vec::new();
    while let length @ 1.. = usize::from(*query.get(offset)?) {
        let label = str::from_utf8(query.get(offset + 1..=offset + length)?).ok()?;
        if length > MAX_LABEL_LENGTH || label.contains('.') {
            return None;
        }
        labels.push(label);
        offset += 1 + length;
    }
    let end_offset = offset + 1 + TYPE_A_CLASS_IN.len();
    let is_ipv4_query = query.get(offset + 1..end_offset)? == TYPE_A_CLASS_IN;
    Some(DnsQuestion { name: labels.join("."), is_ipv4_query, end_offset })
}

/// Builds the response to `query`. Returns `None` if `query` is shorter than a header.
pub fn build_response(query: &[u8], resolve_name: impl FnOnce(&str) -> Result<Ipv4Addr, DnsError>) -> Option<Vec<u8>> {
    const AUTHORITATIVE_RESPONSE: u8 = 0x84;
    const RECURSION_DESIRED: u8 = 0x01;
    const RECURSION_AVAILABLE: u8 = 0x80;
    /// A compression pointer to the name in the question section.
    const QUESTION_NAME_POINTER: [u8; 2] = [0xc0, HEADER_LENGTH as u8];

    let question = parse_question(query);
    let result = question.as_ref().ok_or(DnsError::FormatError).and_then(|question| resolve_name(&question.name));
    let answer = result.ok().filter(|_| question.as_ref().is_some_and(|question| question.is_ipv4_query));
    let mut response = query.get(..question.as_ref().map_or(HEADER_LENGTH, |question| question.end_offset))?.to_vec();
    response[2] = AUTHORITATIVE_RESPONSE | query[2] & RECURSION_DESIRED;
    response[3] = RECURSION_AVAILABLE | result.err().map_or(0, |error| error as u8);
    let section_counts = [u16::from(question.is_some()), u16::from(answer.is_some()), 0, 0];
    response[4..HEADER_LENGTH].copy_from_slice(section_counts.map(u16::to_be_bytes).as_flattened());
    if let Some(address) = answer {
        response.extend(QUESTION_NAME_POINTER);
        response.extend(TYPE_A_CLASS_IN);
        response.extend(ANSWER_TTL_SECONDS.to_be_bytes());
        response.extend((size_of::<Ipv4Addr>() as u16).to_be_bytes());
        response.extend(address.octets());
    }
    Some(response)
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUERY: &[u8] = b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x01a\x07example\0\0\x01\0\x01";

    #[test]
    fn response_repeats_the_question_and_adds_one_address() {
        let response = build_response(QUERY, |name| Ok(Ipv4Addr::new(198, 18, 0, name.len() as u8))).unwrap();
        assert_eq!(response[..8], *b"\x12\x34\x85\x80\0\x01\0\x01");
        assert_eq!(response[HEADER_LENGTH..QUERY.len()], QUERY[HEADER_LENGTH..]);
        assert_eq!(response[QUERY.len()..], [0xc0, 12, 0, 1, 0, 1, 0, 0, 0x0e, 0x10, 0, 4, 198, 18, 0, 9]);
    }

    #[test]
    fn failed_lookup_sets_the_response_code_and_has_no_answer() {
        let response = build_response(QUERY, |_| Err(DnsError::NoSuchName)).unwrap();
        assert_eq!((response[3], response.len()), (0x83, QUERY.len()));
    }

    #[test]
    fn malformed_query_gets_a_bounded_response_or_none() {
        let mut random = fastrand::Rng::with_seed(53);
        for _ in 0..20_000 {
            let mut query = QUERY[..random.usize(1..=QUERY.len())].to_vec();
            let index = random.usize(..query.len());
            query[index] = random.u8(..);
            let response = build_response(&query, |_| Ok(Ipv4Addr::LOCALHOST));
            assert_eq!(response.is_some(), query.len() >= HEADER_LENGTH);
            assert!(response.is_none_or(|response| response.len() <= query.len() + 16));
        }
    }
}
