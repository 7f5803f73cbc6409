//! The sending end of a stream, which keeps each message until it is acknowledged (rule 11).

use std::collections::VecDeque;

use super::message::{Body, Message, Payload, Stream};

#[derive(Default)]
pub struct Queue {
    /// The messages numbered from `acked + 1`, and whether each asks for an acknowledgement.
    unacked: VecDeque<(Message, Payload, bool)>,
    pub acked: u64,
    /// The last number that the present connection has taken, or `acked` if that is higher.
    sent: u64,
    /// The last that any connection has taken.
    ever_sent: u64,
}

impl Queue {
    /// Returns the message's number.
    pub fn push(&mut self, message: Message, payload: Payload, wants_ack: bool) -> u64 {
        self.unacked.push_back((message, payload, wants_ack));
        self.last()
    }

    pub fn last(&self) -> u64 {
        self.acked + self.unacked.len() as u64
    }

    /// The next message to send.
    pub fn next(&mut self, stream: Stream) -> Option<(Body, Payload)> {
        let (message, payload, wants_ack) =
            self.unacked.get((self.sent - self.acked) as usize)?.clone();
        self.sent += 1;
        self.ever_sent = self.ever_sent.max(self.sent);
        Some((Body::Numbered { stream, number: self.sent, wants_ack, message }, payload))
    }

    /// The message with that number, if the peer cannot have seen it.
    pub fn never_sent(&mut self, number: u64) -> Option<&mut Message> {
        let index = number.checked_sub(self.acked + 1).filter(|_| number > self.ever_sent)?;
        self.unacked.get_mut(index as usize).map(|entry| &mut entry.0)
    }

    /// Starts again from the first message that is not acknowledged.
    pub fn rewind(&mut self) {
        self.sent = self.acked;
    }

    /// Forgets the messages up to `number`, and says whether there were any.
    pub fn acknowledge(&mut self, number: u64) -> Result<bool, String> {
        if number > self.last() {
            return Err(format!("an acknowledgement of message {number} of {}", self.last()));
        }
        let count = number.saturating_sub(self.acked);
        self.unacked.drain(..count as usize);
        self.acked += count;
        self.sent = self.sent.max(self.acked);
        Ok(count > 0)
    }
}
