//! The GPUs of one vendor, each opened when it is first used.

use std::slice::{from_raw_parts, from_raw_parts_mut};
use std::sync::{Arc, OnceLock};

use ketch::memory::{Buffer, Device};
use ketch::{DType, Options, Target, Tensor};

use super::arrivals::Arrivals;
use crate::api::*;
use crate::values::Span;

/// The numbers by which PCI and ONNX Runtime know the vendors.
const NVIDIA: u32 = 0x10de;
const AMD: u32 = 0x1002;

/// There may be none.
pub struct Gpus {
    target: Target,
    all: Vec<Gpu>,
    pub arrivals: Arrivals,
}

struct Gpu {
    memory: Owned<OrtMemoryInfo>,
    device: OnceLock<Device>,
}

impl Gpus {
    pub fn new(target: Target, count: usize) -> Result<Self> {
        let mut gpus = Self { target, all: Vec::new(), arrivals: Arrivals::default() };
        let (create, kind, vendor) = (api().CreateMemoryInfo_V2(), OrtMemoryInfoDeviceType_GPU, gpus.vendor());
        for number in (0..).take(count) {
            // SAFETY: it copies the name. An alignment of zero is ONNX Runtime's default.
            let memory = unsafe {
                let describe = |out| {
                    create(
                        c"Ketch".as_ptr(),
                        kind,
                        vendor,
                        number,
                        OrtDeviceMemoryType_DEFAULT,
                        0,
                        OrtDeviceAllocator,
                        out,
                    )
                };
                Owned::new(describe, api().ReleaseMemoryInfo())
            }?;
            gpus.all.push(Gpu { memory, device: OnceLock::new() });
        }
        Ok(gpus)
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    pub fn target(&self) -> Target {
        self.target
    }

    /// The simulator passes for NVIDIA's, which is what ONNX Runtime's Python means by "cuda".
    pub fn vendor(&self) -> u32 {
        if self.target == Target::Hip { AMD } else { NVIDIA }
    }

    pub fn memory(&self, number: usize) -> &OrtMemoryInfo {
        &self.all[number].memory
    }

    pub fn device(&self, number: usize) -> Result<&Device> {
        let opened = &self.all[number].device;
        match opened.get() {
            Some(device) => Ok(device),
            None => Ok(Device::open(&Options::default().target(self.target).device(number))
                .map(|device| opened.get_or_init(|| device))?),
        }
    }

    /// The number of the GPU that has some memory, or `None` for the host. Any other device is an error.
    pub fn locate(&self, memory: &OrtMemoryDevice) -> Result<Option<usize>> {
        let ep = runtime().ep;
        // SAFETY: these only read.
        let (kind, vendor, number) = unsafe {
            (
                ep.MemoryDevice_GetDeviceType()(memory),
                ep.MemoryDevice_GetVendorId()(memory),
                ep.MemoryDevice_GetDeviceId()(memory) as usize,
            )
        };
        if kind == OrtMemoryInfoDeviceType_CPU {
            Ok(None)
        } else if kind == OrtMemoryInfoDeviceType_GPU && vendor == self.vendor() && number < self.count() {
            Ok(Some(number))
        } else {
            Err(Error::bad_argument("a tensor is on a device that is not Ketch's"))
        }
    }

    /// The GPU that a tensor is on, or `None` for the host.
    pub fn holder(&self, value: &OrtValue) -> Result<Option<&Device>> {
        // SAFETY: the description belongs to the value, and is null if that is no tensor.
        let memory = unsafe { runtime().ep.Value_GetMemoryDevice()(value).as_ref() };
        let number = self.locate(memory.ok_or_else(|| Error::bad_argument("a value is no tensor"))?)?;
        number.map(|number| self.device(number)).transpose()
    }

    /// As [`borrow`], for reading a tensor that may still be arriving.
    ///
    /// # Safety
    /// As [`borrow`].
    pub unsafe fn source(&self, device: &Device, value: &OrtValue) -> Result<Arc<Buffer>> {
        // SAFETY: the caller's promise.
        self.arrivals.at(value.span()?.start).map_or_else(|| unsafe { borrow(device, value) }.map(Arc::new), Ok)
    }

    /// A tensor on the host, which is the value's own memory if that is there.
    ///
    /// # Safety
    /// The value outlives the result, and is not written meanwhile.
    pub unsafe fn load(&self, value: &OrtValue) -> Result<Tensor> {
        let (dtype, shape) = value.dtype_and_shape()?;
        // SAFETY: the caller's promise.
        unsafe {
            Ok(match self.holder(value)? {
                Some(device) => self.source(device, value)?.view(dtype, &shape)?.to_tensor()?,
                None => Tensor::from_owner(dtype, &shape, value.span()?.lend())?,
            })
        }
    }

    /// Fills a tensor that ONNX Runtime has given the provider to write.
    pub fn store(&self, value: &OrtValue, bytes: &[u8]) -> Result<()> {
        let span = value.span()?;
        if span.bytes != bytes.len() {
            return Err(Error::failure(format_args!("{} bytes do not fill a tensor of {}", bytes.len(), span.bytes)));
        }
        // SAFETY: the tensor has that many bytes, which nothing else uses now. A caller may have bound them as an input too.
        unsafe {
            match self.holder(value)? {
                _ if bytes.is_empty() => {}
                Some(device) => {
                    let buffer = borrow(device, value)?;
                    device.write_all(&[(&buffer, bytes)]).and_then(|()| buffer.synchronize())?;
                }
                None => span.start.copy_from(bytes.as_ptr(), bytes.len()),
            }
        }
        Ok(())
    }

    /// Copies between any two of the host and the GPUs, from the first of each pair to the second.
    pub fn copy(&self, pairs: &[(&OrtValue, &OrtValue)]) -> Result<()> {
        let (mut uploads, mut downloads) = (Vec::new(), Vec::new());
        for &(from, to) in pairs {
            let (source, Span { start, bytes }) = (from.span()?, to.span()?);
            if source.bytes != bytes {
                let sizes = format_args!("cannot copy {} bytes to a tensor of {bytes}", source.bytes);
                return Err(Error::bad_argument(sizes));
            }
            // SAFETY: ONNX Runtime keeps both alive, and nothing else uses the destination.
            unsafe {
                match (self.holder(from)?, self.holder(to)?) {
                    _ if bytes == 0 || source.start == start => {}
                    (None, None) => start.copy_from(source.start, bytes),
                    (None, Some(gpu)) => uploads.push((borrow(gpu, to)?, from_raw_parts(source.start, bytes))),
                    (Some(gpu), None) => downloads.push((self.source(gpu, from)?, from_raw_parts_mut(start, bytes))),
                    (Some(gpu), Some(other)) if gpu == other => {
                        let (from, to, stream) = (self.source(gpu, from)?, borrow(gpu, to)?, gpu.stream()?);
                        stream.copy([(&to.view(DType::U8, &[bytes])?, &from.view(DType::U8, &[bytes])?)])?;
                        stream.synchronize()?;
                    }
                    (Some(gpu), Some(_)) => {
                        self.store(to, self.source(gpu, from)?.view(DType::U8, &[bytes])?.to_tensor()?.bytes())?;
                    }
                }
            }
        }
        // All that goes to or comes from one GPU takes a single wait.
        for same in uploads.chunk_by(|a, b| a.0.device() == b.0.device()) {
            let sources: Vec<_> = same.iter().map(|(buffer, bytes)| (buffer, *bytes)).collect();
            same[0].0.device().write_all(&sources)?;
        }
        uploads.into_iter().try_for_each(|(buffer, _)| self.arrivals.expect(buffer))?;
        for same in downloads.chunk_by_mut(|a, b| a.0.device() == b.0.device()) {
            let mut destinations: Vec<_> = same.iter_mut().map(|(buffer, bytes)| (&**buffer, &mut **bytes)).collect();
            destinations[0].0.device().read_all(&mut destinations)?;
        }
        Ok(())
    }
}

/// A buffer over a tensor that is said to be on a GPU.
///
/// # Safety
/// The value outlives the buffer, and nothing else uses it meanwhile.
pub unsafe fn borrow(device: &Device, value: &OrtValue) -> Result<Buffer> {
    let Span { start, bytes } = value.span()?;
    // A caller may bind any address, and one that is not the GPU's would be pinned as the host's.
    if bytes > 0 && !device.is_on_device(start)? {
        return Err(Error::bad_argument(format_args!(
            "the tensor at {start:?} is not in the memory of {}",
            device.name()
        )));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { device.borrow_memory(start, bytes) }?)
}
