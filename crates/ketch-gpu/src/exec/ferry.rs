//! Copies between ordinary host memory and any of a device's memory, as quickly as a run's own inputs and outputs go.

use ketch_device::{Allocation, Device, MemoryKind, Stream, Waiting};

use super::bounce::reserve_on_host;
use super::pieces::{Downloader, Route, upload};
use crate::Result;

/// The most pinned memory that it keeps. More bytes take several trips.
const CAPACITY: usize = 32 << 20;

/// Its copies wait for nothing but the bus, which is too short a time to sleep.
pub struct Ferry {
    device: Device,
    pinned: Option<Allocation>,
    /// Whether the device may still be using that.
    is_crossing: bool,
    downloader: Downloader,
}

/// Bytes on the host, and their address on the device.
type Cargo<Bytes> = (usize, Bytes);

impl Ferry {
    /// Pins memory only as copies need it.
    pub fn new(device: &Device) -> Self {
        let downloader = Downloader::new(device, Waiting::Spin);
        Self { device: device.clone(), pinned: None, is_crossing: false, downloader }
    }

    /// Starts copying to the device. The sources have been read when it returns.
    ///
    /// # Safety
    /// Each address has room for its bytes, and no other stream's work uses it. Every call has the same stream, which is
    /// waited for before a drop.
    pub unsafe fn write(&mut self, stream: &Stream, sources: &[Cargo<&[u8]>]) -> Result<()> {
        let parts = sources.iter().flat_map(|&(start, bytes)| (start..).step_by(CAPACITY).zip(bytes.chunks(CAPACITY)));
        // SAFETY: the caller's promise, and each trip is waited for before the next.
        self.in_trips(stream, parts, |_, trip| unsafe { upload(stream, &trip) })
    }

    /// Copies from the device, and waits.
    ///
    /// # Safety
    /// As [`Self::write`].
    pub unsafe fn read(&mut self, stream: &Stream, destinations: Vec<Cargo<&mut [u8]>>) -> Result<()> {
        let parts = (destinations.into_iter())
            .flat_map(|(start, bytes)| (start..).step_by(CAPACITY).zip(bytes.chunks_mut(CAPACITY)));
        self.in_trips(stream, parts, |ferry, trip| {
            // SAFETY: as in `write`.
            unsafe { ferry.downloader.download(stream, trip) }.map(|()| ferry.is_crossing = false)
        })
    }

    fn in_trips<Bytes: AsRef<[u8]>>(
        &mut self,
        stream: &Stream,
        parts: impl Iterator<Item = Cargo<Bytes>>,
        carry: impl Fn(&mut Self, Vec<(Route, Bytes)>) -> Result<()>,
    ) -> Result<()> {
        let mut parts = parts.peekable();
        while parts.peek().is_some() {
            let (mut trip, mut filled) = (Vec::new(), 0);
            while let Some((address, bytes)) = parts.next_if(|(_, bytes)| filled + bytes.as_ref().len() <= CAPACITY) {
                let offset = filled;
                filled += bytes.as_ref().len();
                trip.push((Route { pinned: offset, on_device: Some(address) }, bytes));
            }
            if std::mem::replace(&mut self.is_crossing, true) {
                stream.synchronize(Waiting::Spin)?;
            }
            let start =
                reserve_on_host(&self.device, MemoryKind::Pinned, &mut self.pinned, filled.next_power_of_two())?;
            trip.iter_mut().for_each(|(route, _)| route.pinned += start);
            carry(self, trip)?;
        }
        Ok(())
    }
}
