//! Copies of several tensors at once, to and from ordinary host memory, for ONNX Runtime. Their waits do not sleep.

use std::sync::PoisonError;

use ketch_device::Waiting;
use ketch_gpu::exec::Ferry;

use super::order::{Queue, Usage};
use super::{Buffer, Device, MemoryKind};
use crate::Result;
use crate::error::{Lift, bad_input};

impl Device {
    /// Starts copying bytes to the start of each buffer. Later work on a buffer follows that, and so does dropping it.
    #[doc(hidden)]
    pub fn write_all(&self, sources: &[(&Buffer, &[u8])]) -> Result<()> {
        let uses = sources.iter().map(|&(buffer, _)| (buffer, Usage::Write)).collect();
        let sources = sources.iter().map(|&(buffer, bytes)| Ok((self.start_of(buffer, bytes.len())?, bytes)));
        let sources = sources.collect::<Result<Vec<_>>>()?;
        self.with_ferry(|queue, ferry| {
            // SAFETY: the buffers have room. The queue orders them, and they keep the device and its ferries alive.
            queue.enqueue(uses, &mut |stream| unsafe { ferry.write(stream, &sources) }.lift())
        })
    }

    /// Copies bytes from the start of each buffer.
    #[doc(hidden)]
    pub fn read_all(&self, destinations: &mut [(&Buffer, &mut [u8])]) -> Result<()> {
        let uses = destinations.iter().map(|&(buffer, _)| (buffer, Usage::Read)).collect();
        self.with_ferry(|queue, ferry| {
            queue.run_unfenced(uses, &mut |stream| {
                let places = (destinations.iter_mut())
                    .map(|(buffer, bytes)| Ok((self.start_of(buffer, bytes.len())?, &mut **bytes)));
                let places = places.collect::<Result<_>>()?;
                // SAFETY: as in `write_all`.
                unsafe { ferry.read(stream, places) }.lift()
            })
        })
    }

    fn start_of(&self, buffer: &Buffer, bytes: usize) -> Result<usize> {
        if bytes > 0 && (buffer.device() != self || buffer.kind() != MemoryKind::Device || buffer.len() < bytes) {
            return Err(bad_input!("the buffer is not {bytes} bytes of the memory of {}", self.name()));
        }
        Ok(buffer.as_ptr() as usize)
    }

    fn with_ferry(&self, copy: impl FnOnce(&Queue, &mut Ferry) -> Result<()>) -> Result<()> {
        let (_busy, raw) = (ketch_process::delay_fork(), &self.0.raw);
        let idle = || self.0.ferries.lock().unwrap_or_else(PoisonError::into_inner);
        let kept = idle().pop();
        let (queue, mut ferry) = match kept {
            Some(kept) => kept,
            None => (Queue::new(raw, raw.stream().lift()?, Waiting::Spin), Ferry::new(raw)),
        };
        let outcome = copy(&queue, &mut ferry);
        idle().push((queue, ferry));
        outcome
    }
}
