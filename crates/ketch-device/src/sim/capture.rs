//! Capturing streams into a graph, under the rules that a real driver holds a capture to.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::queues::{Operation, Recording};
use crate::Result;
use crate::backend::Handle;
use crate::error::ensure;

/// For each stream, the position of its last work that is known to be done.
type Clock = BTreeMap<Handle, usize>;

pub struct Capture {
    origin: Handle,
    operations: Vec<(Handle, Operation)>,
    streams: HashMap<Handle, Clock>,
    events: HashMap<Handle, Clock>,
}

impl Capture {
    pub fn new(origin: Handle) -> Self {
        Self { origin, operations: Vec::new(), streams: [(origin, Clock::new())].into(), events: HashMap::new() }
    }

    pub fn origin(&self) -> Handle {
        self.origin
    }

    pub fn has_stream(&self, stream: Handle) -> bool {
        self.streams.contains_key(&stream)
    }

    /// Whether an operation belongs here: its stream is captured, or joins by it.
    pub fn takes(&self, stream: Handle, operation: &Operation) -> bool {
        self.has_stream(stream) || matches!(operation, Operation::Wait(event) if self.events.contains_key(event))
    }

    pub fn push(&mut self, stream: Handle, operation: Operation) -> Result<()> {
        let clock = self.streams.entry(stream).or_default();
        match &operation {
            Operation::Record(event) => _ = self.events.insert(*event, clock.clone()),
            Operation::Wait(event) => {
                ensure!(
                    self.events.contains_key(event),
                    "a captured stream waits for an event that it has not captured"
                );
                for (&other, &position) in &self.events[event] {
                    clock.entry(other).and_modify(|known| *known = position.max(*known)).or_insert(position);
                }
            }
            _ => _ = clock.insert(stream, self.operations.len()),
        }
        self.operations.push((stream, operation));
        Ok(())
    }

    /// The position of a stream's last work.
    pub fn last(&self, stream: Handle) -> Option<usize> {
        self.streams.get(&stream)?.get(&stream).copied()
    }

    pub fn finish(self) -> Result<Recording> {
        let joined =
            self.streams.keys().all(|stream| self.streams[&self.origin].get(stream).copied() == self.last(*stream));
        ensure!(joined, "a capture ends without waiting for all the work on the streams that joined it");
        Ok(Arc::new(self.operations))
    }
}
