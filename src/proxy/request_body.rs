//! A request body whose start can be inspected before the whole is forwarded.

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

/// Trailers are dropped, because they would be headers that nothing has checked.
pub(super) struct RequestBody {
    buffered: Vec<u8>,
    /// `None` after the last data frame.
    remainder: Option<Incoming>,
}

impl RequestBody {
    pub(super) fn new(source: Incoming) -> Self {
        Self { buffered: Vec::new(), remainder: (!source.is_end_stream()).then_some(source) }
    }

    pub(super) fn buffered(&self) -> &[u8] {
        &self.buffered
    }

    /// Buffers until at least `byte_count` bytes or the whole body have been read. Returns whether the body has ended.
    pub(super) async fn fill_buffer(&mut self, byte_count: usize) -> hyper::Result<bool> {
        while self.buffered.len() < byte_count
            && let Some(source) = &mut self.remainder
        {
            match source.frame().await.transpose()?.map(Frame::into_data) {
                Some(Ok(chunk)) => self.buffered.extend_from_slice(&chunk),
                _ => self.remainder = None,
            }
        }
        Ok(self.remainder.is_none())
    }

    /// Returns the whole body, or `None` if it is longer than `max_bytes`.
    pub(super) async fn read_bounded(&mut self, max_bytes: usize) -> hyper::Result<Option<&[u8]>> {
        Ok(self.fill_buffer(max_bytes + 1).await?.then_some(&self.buffered))
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        if !self.buffered.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.buffered).into()))));
        }
        let Some(source) = &mut self.remainder else { return Poll::Ready(None) };
        let frame =
            ready!(Pin::new(source).poll_frame(context)).filter(|frame| !frame.as_ref().is_ok_and(Frame::is_trailers));
        if frame.is_none() {
            self.remainder = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.buffered.is_empty() && self.remainder.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let remaining_length = self.remainder.as_ref().map_or(Some(0), |source| source.size_hint().exact());
        remaining_length.map(|length| SizeHint::with_exact(length + self.buffered.len() as u64)).unwrap_or_default()
    }
}
