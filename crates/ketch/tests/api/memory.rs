//! Buffers, and copies and fills on streams.

use std::sync::Arc;

use half::f16;
use ketch::memory::{Buffer, Device, MemoryKind};
use ketch::{DType, ErrorKind, Options, Target, Tensor};

use crate::{on, on_each_gpu, refusal, tensor};

const KINDS: [MemoryKind; 3] = [MemoryKind::Device, MemoryKind::Pinned, MemoryKind::Mapped];

on_each_gpu!(
    a_buffer_is_written_read_and_resized,
    fills_take_any_type,
    mistakes_are_refused,
    the_device_knows_its_memory,
    a_registration_is_released_with_its_last_user,
    strided_copies_and_fills_match_a_plain_loop,
    transposes_match_a_plain_loop,
    a_list_is_copied_in_one_call,
    streams_and_drops_wait_for_work_in_flight,
);

fn content(buffer: &Buffer) -> Vec<u8> {
    let mut bytes = vec![0; buffer.len()];
    buffer.read(0, &mut bytes).unwrap();
    bytes
}

fn a_buffer_is_written_read_and_resized(options: Options) {
    let device = Device::open(&options).unwrap();
    for kind in KINDS {
        let mut buffer = device.allocate(kind, 0).unwrap();
        assert!(buffer.is_empty() && buffer.kind() == kind && content(&buffer).is_empty());
        buffer.resize(5).unwrap();
        buffer.write(1, &[7, 8, 9]).unwrap();
        buffer.resize(3).and_then(|()| buffer.resize(4)).unwrap();
        assert_eq!(content(&buffer), [0, 7, 8, 0]);
        let mut part = [0; 2];
        buffer.read(1, &mut part).unwrap();
        assert_eq!(part, [7, 8]);
        buffer.zero().unwrap();
        assert_eq!((content(&buffer), content(&device.allocate(kind, 3).unwrap())), (vec![0; 4], vec![0; 3]));

        let mut buffer = device.upload(kind, &tensor("i32[2,2] 1 2 3 4")).unwrap();
        assert_eq!(buffer.view(DType::I32, &[4]).unwrap().to_tensor().unwrap(), tensor("i32[4] 1 2 3 4"));
        let column = buffer.strided(DType::I32, &[2], &[-2], 3).unwrap();
        assert_eq!(column.to_tensor().unwrap(), tensor("i32[2] 4 2"));
        if kind != MemoryKind::Device {
            buffer.elements_mut::<i32>().unwrap()[0] = 9;
            assert_eq!(buffer.view(DType::I32, &[2]).unwrap().to_tensor().unwrap(), tensor("i32[2] 9 2"));
        }
    }
}

fn fills_take_any_type(options: Options) {
    let buffer = Device::open(&options).unwrap().allocate(MemoryKind::Device, 1000).unwrap();
    let check = |filled: ketch::Result<()>, element: &[u8]| {
        filled.unwrap();
        assert_eq!(content(&buffer), element.repeat(1000 / element.len()));
    };
    check(buffer.fill(true), &[1]);
    check(buffer.fill(f16::from_f32(-1.5)), &[0, 0xbe]);
    check(buffer.fill(0.1f32), &0.1f32.to_le_bytes());
    check(buffer.fill(0x0102_0304_0506_0708i64), &[8, 7, 6, 5, 4, 3, 2, 1]);
}

fn mistakes_are_refused(options: Options) {
    let device = Device::open(&options).unwrap();
    let (mut buffer, stream) = (device.allocate(MemoryKind::Device, 10).unwrap(), device.stream().unwrap());
    refusal(buffer.elements::<u8>(), "cannot reach");
    refusal(buffer.write(8, &[1; 3]), "3 bytes at offset 8 do not fit a buffer of 10");
    refusal(buffer.read(usize::MAX, &mut [0; 3]), "do not fit");
    refusal(buffer.fill(1f32), "no whole number of f32");
    refusal(buffer.view(DType::F32, &[3]), "does not fit a buffer of 10 bytes");
    refusal(buffer.view(DType::U8, &[usize::MAX, 0, 9]), "too many elements");
    refusal(buffer.strided(DType::U8, &[3], &[-1], 1), "does not fit");
    refusal(buffer.strided(DType::U8, &[3], &[isize::MIN], 1), "does not fit");
    refusal(buffer.strided(DType::U8, &[3], &[], 0), "needs 1 strides");
    let bytes = |size, stride, offset| buffer.strided(DType::U8, &[size], &[stride], offset).unwrap();
    refusal(stream.copy([(&bytes(2, 1, 0), &bytes(3, 1, 5))]), "cannot copy u8[3] to u8[2]");
    refusal(stream.copy([(&bytes(3, 1, 0), &bytes(3, 1, 2))]), "overlap");
    refusal(stream.copy([(&bytes(3, 0, 0), &bytes(3, 1, 5))]), "axes overlap");
    refusal(stream.fill([&bytes(3, 1, 0)], 1i8), "cannot fill u8[3] with a value of i8");
    let elsewhere = Device::open(&on(Target::Sim).device(1)).unwrap().stream().unwrap();
    refusal(elsewhere.zero([&bytes(3, 1, 0)]), "another device");
    refusal(device.register_mut([2u8]).unwrap().elements::<bool>(), "not booleans");
    assert_eq!(content(&buffer), [0; 10]);
}

fn the_device_knows_its_memory(options: Options) {
    let device = Device::open(&options).unwrap();
    let places = |pointer| (device.is_on_device(pointer).unwrap(), device.is_pinned(pointer).unwrap());
    for kind in KINDS {
        let (buffer, on_device) = (device.allocate(kind, 64).unwrap(), kind == MemoryKind::Device);
        assert_eq!(places(buffer.as_ptr().wrapping_add(63)), (on_device, !on_device));
        // SAFETY: the bytes outlive the borrower, and each call has ended before the next.
        let borrower = unsafe { device.borrow_memory(buffer.as_ptr().wrapping_add(62), 2) }.unwrap();
        borrower.fill(5u8).unwrap();
        assert_eq!((borrower.kind() == MemoryKind::Device, &content(&buffer)[61..]), (on_device, &[0, 5, 5][..]));
    }
    assert_eq!(places([0u8; 4].as_ptr()), (false, false));

    let (mut buffer, memory) = (device.allocate(MemoryKind::Device, 1).unwrap(), device.memory_use().unwrap());
    assert!(0 < memory.free && memory.free < memory.total);
    let error = buffer.resize(2 * memory.total).unwrap_err();
    let sizes = [2 * memory.total, memory.total].map(|bytes| error.to_string().contains(&bytes.to_string()));
    assert_eq!((error.kind(), sizes, buffer.len()), (ErrorKind::OutOfMemory, [true; 2], 1), "{error}");
}

fn a_registration_is_released_with_its_last_user(options: Options) {
    let device = Device::open(&options).unwrap();
    let bytes: Arc<[u8]> = (0..1 << 20).map(|position| (position % 251) as u8).collect();
    let (mut first, second) = (device.register(bytes.clone()).unwrap(), device.register(bytes.clone()).unwrap());
    refusal(first.zero(), "reading alone");
    refusal(first.elements_mut::<u8>(), "reading alone");
    refusal(first.resize(1), "cannot be resized");
    drop(first);
    let pinned = || device.is_pinned(&bytes[1 << 19]).unwrap();
    assert!(pinned());
    assert_eq!(second.strided(DType::U8, &[3], &[2], 250).unwrap().to_tensor().unwrap(), tensor("u8[3] 250 1 3"));
    drop(second);
    assert!(!pinned() && Arc::strong_count(&bytes) == 1);

    let mut own = vec![0u8; 1 << 20];
    // SAFETY: the vector outlives the buffers, and is not used until they are gone.
    let borrow = |(start, len)| unsafe { device.borrow_memory(own.as_mut_ptr().add(start), len) };
    let [whole, part, straddling] = [(0, 1 << 19), (8, 2), (8, 1 << 19)].map(borrow);
    refusal(straddling, "only partly");
    drop(whole.unwrap());
    part.unwrap().fill(3u8).unwrap();
    assert_eq!(own[7..11], [0, 3, 3, 0]);
}

/// Strides and an offset, in elements.
type Layout = (Vec<isize>, usize);

fn positions(shape: &[usize], (strides, offset): &Layout) -> Vec<usize> {
    shape.iter().zip(strides).fold(vec![*offset], |outer, (&size, &stride)| {
        let along = |start: usize| (0..size as isize).map(move |step| start.strict_add_signed(step * stride));
        outer.into_iter().flat_map(along).collect()
    })
}

/// Copies, and then zeroes, among random bytes that must not change.
fn check_copy(device: &Device, (dtype, size): (DType, usize), shape: &[usize], to: &Layout, from: &Layout) {
    let (writes, reads, stream) = (positions(shape, to), positions(shape, from), device.stream().unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    let [(mut expected, destination), (bytes, source)] = [&writes, &reads].map(|positions| {
        let mut bytes = vec![0; (positions.iter().max().unwrap_or(&0) + 1) * size];
        random.fill(&mut bytes);
        let buffer = device.upload(MemoryKind::Device, &Tensor::new(&[bytes.len()], &bytes).unwrap()).unwrap();
        (bytes, buffer)
    });
    let view = destination.strided(dtype, shape, &to.0, to.1).unwrap();
    stream.copy([(&view, &source.strided(dtype, shape, &from.0, from.1).unwrap())]).unwrap();
    for (write, read) in writes.iter().zip(reads) {
        expected[write * size..][..size].copy_from_slice(&bytes[read * size..][..size]);
    }
    assert!(content(&destination) == expected, "copying {dtype}{shape:?} from {from:?} to {to:?}");
    stream.zero([&view]).unwrap();
    writes.iter().for_each(|write| expected[write * size..][..size].fill(0));
    assert!(content(&destination) == expected, "zeroing {dtype}{shape:?} at {to:?}");
}

const TYPES: [(DType, usize); 4] = [(DType::U8, 1), (DType::F16, 2), (DType::F32, 4), (DType::I64, 8)];

/// Axes are sometimes permuted, padded, spread out, reversed or, in a source, repeated.
fn random_layout(random: &mut fastrand::Rng, shape: &[usize], is_source: bool) -> Layout {
    let mut order: Vec<_> = (0..shape.len()).rev().collect();
    if random.u8(..3) == 0 {
        random.shuffle(&mut order);
    }
    let mut pick = |choices: &[usize]| choices[random.usize(..choices.len())];
    let (mut strides, mut offset, mut stride) = (vec![0; shape.len()], pick(&[0, 0, 1, 6, 16]), pick(&[1, 1, 1, 1, 2]));
    for axis in order {
        let sign = [1, -1, if is_source { 0 } else { 1 }][pick(&[0, 0, 0, 0, 0, 0, 1, 2])];
        strides[axis] = sign * stride as isize;
        offset += if sign < 0 { stride * shape[axis].saturating_sub(1) } else { 0 };
        stride = (stride * shape[axis].max(1) + pick(&[0, 0, 1])).next_multiple_of(pick(&[1, 1, 16]));
    }
    (strides, offset)
}

fn strided_copies_and_fills_match_a_plain_loop(options: Options) {
    let (device, mut random) = (Device::open(&options).unwrap(), fastrand::Rng::with_seed(7));
    let shapes: [&[usize]; 9] = [
        &[],
        &[3, 0],
        &[5001],
        &[3, 320],
        &[320, 3],
        &[4, 1, 5, 32],
        &[2, 17, 33],
        &[32, 48, 2],
        &[2, 3, 2, 2, 3, 2, 4],
    ];
    for (shape, ty) in shapes.into_iter().flat_map(|shape| TYPES.map(|ty| (shape, ty))) {
        for _ in 0..12 {
            let [to, from] = [false, true].map(|is_source| random_layout(&mut random, shape, is_source));
            check_copy(&device, ty, shape, &to, &from);
        }
    }
}

fn transposes_match_a_plain_loop(options: Options) {
    let device = Device::open(&options).unwrap();
    for ty in TYPES {
        // Aligned, ragged, and with runs of two that move whole.
        for (height, width, run) in [(144, 160, 1), (67, 131, 1), (40, 72, 2)] {
            let (shape, plane) = ([2, height, width, run].map(|size| size as usize), height * width * run);
            let (to, from) = (vec![plane, width * run, run, 1], vec![plane, run, height * run, 1]);
            check_copy(&device, ty, &shape, &(to, 0), &(from, 0));
        }
        // Odd sides around a tile's, with rows that touch or have gaps, start anywhere and run either way.
        for (height, width, gap, offset) in [(131, 255, 0, 0), (65, 259, 2, 3), (257, 127, 1, 15), (64, 64, 0, 1)] {
            let (shape, to) = ([height, width], (vec![(width + gap) as isize, 1], offset));
            let pitch = height + gap;
            check_copy(&device, ty, &shape, &to, &(vec![1, pitch as isize], offset / 2));
            check_copy(&device, ty, &shape, &to, &(vec![1, -(pitch as isize)], offset + (width - 1) * pitch));
        }
    }
}

fn a_list_is_copied_in_one_call(options: Options) {
    let device = Device::open(&options).unwrap();
    let columns: Vec<_> = (0..40).map(|column| tensor(&format!("i32[3] {column} {} 7", -column))).collect();
    let sources: Vec<_> = (0..40).map(|column| device.upload(KINDS[column % 3], &columns[column]).unwrap()).collect();
    let mut table = device.allocate(MemoryKind::Mapped, 3 * 40 * 4).unwrap();
    let to: Vec<_> = (0..40).map(|column| table.strided(DType::I32, &[3], &[40], column).unwrap()).collect();
    let from: Vec<_> = sources.iter().map(|source| source.view(DType::I32, &[3]).unwrap()).collect();
    let stream = device.stream().unwrap();
    stream.copy(to.iter().zip(&from)).and_then(|()| stream.fill(&to[38..], 99)).unwrap();
    let rows = (0..3).flat_map(|row| (0..40).map(move |at| if at < 38 { [at, -at, 7][row] } else { 99 }));
    assert_eq!(table.elements::<i32>().unwrap(), rows.collect::<Vec<_>>());
}

fn streams_and_drops_wait_for_work_in_flight(options: Options) {
    const COUNT: usize = 4096;
    let device = Device::open(&options).unwrap();
    let streams: Vec<_> = (0..20).map(|_| device.stream().unwrap()).collect();
    let allocate = || device.allocate(MemoryKind::Device, 4 * COUNT).unwrap();
    let (shared, copies) = (allocate(), streams.iter().map(|_| allocate()).collect::<Vec<_>>());
    let view = |buffer| Buffer::view(buffer, DType::U32, &[COUNT]).unwrap();
    // Every stream reads what one wrote, and another then overwrites it.
    for round in 1..5 {
        streams[round].fill([&view(&shared)], round as u32).unwrap();
        streams.iter().zip(&copies).for_each(|(stream, copy)| stream.copy([(&view(copy), &view(&shared))]).unwrap());
        streams[round + 1].fill([&view(&shared)], 99u32).unwrap();
        device.synchronize().unwrap();
        assert!(copies.iter().all(|copy| content(copy) == (round as u32).to_le_bytes().repeat(COUNT)));
    }
    let doomed = device.register(Tensor::new(&[COUNT], &[5u32; COUNT]).unwrap()).unwrap();
    streams[0].copy([(&view(&shared), &doomed.strided(DType::U32, &[COUNT], &[-1], COUNT - 1).unwrap())]).unwrap();
    drop(doomed);
    assert_eq!(content(&shared), 5u32.to_le_bytes().repeat(COUNT));
}

#[test]
fn the_cpu_has_no_device_memory() {
    assert_eq!(Device::open(&on(Target::Cpu)).unwrap_err().kind(), ErrorKind::Unavailable);
}
