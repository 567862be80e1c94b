//! Measures fills and strided copies beside a plain copy on the device.
//!
//!     cargo run --release --example bandwidth [TARGET [MIB]]

use std::time::{Duration, Instant};

use ketch::memory::{Buffer, Device, MemoryKind, Stream, View};
use ketch::{DType, Options, Result, Target};

const SPAN: Duration = Duration::from_millis(100);
const BATCH: u32 = 8;
/// Elements in a row.
const ROW: usize = 1024;

/// Bytes read and written in a second, by the quickest batch.
fn rate(stream: &Stream, bytes: usize, work: &dyn Fn() -> Result<()>) -> Result<f64> {
    work().and_then(|()| stream.synchronize())?;
    let (start, mut best) = (Instant::now(), Duration::MAX);
    while start.elapsed() < SPAN {
        let batch = Instant::now();
        (0..BATCH).try_for_each(|_| work())?;
        stream.synchronize()?;
        best = best.min(batch.elapsed() / BATCH);
    }
    Ok(bytes as f64 / best.as_secs_f64())
}

/// Ways to read about `count` elements, each with its name. They are copied to a row-major tensor.
fn sources(buffer: &Buffer, dtype: DType, count: usize) -> Result<Vec<(&'static str, View<'_>)>> {
    let (rows, row, plane) = (count / ROW, ROW as isize, (ROW * 64) as isize);
    Ok(vec![
        ("part of each row", buffer.strided(dtype, &[rows, ROW - 128], &[row, 1], 0)?),
        ("the same, misaligned", buffer.strided(dtype, &[rows, ROW - 128], &[row, 1], 1)?),
        ("rows reversed", buffer.strided(dtype, &[rows, ROW], &[row, -1], ROW - 1)?),
        ("heads split", buffer.strided(dtype, &[rows / 64, 16, 64, 64], &[plane, 64, row, 1], 0)?),
        ("transposed", buffer.strided(dtype, &[rows / 256, ROW, 256], &[4 * plane, 1, row], 0)?),
        ("transposed, odd", buffer.strided(dtype, &[rows / 256, ROW - 1, 255], &[4 * plane, 1, row - 1], 0)?),
        ("pixels to planes", buffer.strided(dtype, &[3, count / 4], &[1, 3], 0)?),
    ])
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let target = arguments.next().map_or(Ok(Target::Cuda), |name| name.parse())?;
    let bytes = arguments.next().map_or(Ok(1024usize), |size| size.parse())?.max(1) << 20;
    let device = Device::open(&Options::default().target(target).spin(true))?;
    let (to, from) = (device.allocate(MemoryKind::Device, bytes)?, device.allocate(MemoryKind::Device, bytes)?);
    let stream = device.stream()?;

    let (all, source) = (to.view(DType::U8, &[bytes])?, from.view(DType::U8, &[bytes])?);
    let plain = rate(&stream, 2 * bytes, &|| stream.copy([(&all, &source)]))?;
    println!("{}, buffers of {} MiB, counting bytes read and bytes written", device.name(), bytes >> 20);
    let report = |name: &str, rate: f64| println!("{name:36} {:8.1} GB/s {:5.0}%", rate / 1e9, 100.0 * rate / plain);
    report("plain copy", plain);

    let floats = to.view(DType::F32, &[bytes / 4])?;
    report("fill f32", rate(&stream, bytes, &|| stream.fill([&floats], 1.5f32))?);
    let ragged = to.strided(DType::U8, &[bytes - 8], &[1], 3)?;
    report("fill u8, misaligned", rate(&stream, bytes, &|| stream.fill([&ragged], 7u8))?);
    let rows = to.strided(DType::I64, &[bytes / 8 / ROW, ROW / 2], &[ROW as isize, 1], 0)?;
    report("fill i64, half of each row", rate(&stream, bytes / 2, &|| stream.fill([&rows], -7i64))?);

    for (dtype, size) in [(DType::F32, 4), (DType::F16, 2), (DType::U8, 1)] {
        for (name, source) in sources(&from, dtype, bytes / size)? {
            let (dense, moved) = (to.view(dtype, source.shape())?, source.shape().iter().product::<usize>() * size);
            report(&format!("copy {dtype}, {name}"), rate(&stream, 2 * moved, &|| stream.copy([(&dense, &source)]))?);
        }
    }
    Ok(())
}
