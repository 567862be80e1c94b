//! `wgmma`, which the four warps of a warpgroup run together.
//!
//! A product is worked out as it starts. Its registers and its shared memory are then guarded until it is waited for.

use std::{array, ptr};

use fastrand::Rng;

use super::block::WARPGROUP_THREADS;
use super::clock::{Epoch, Knowledge, Own};
use super::descriptor::MatrixDescriptor;
use super::meeting::Meeting;
use super::shadow::CHUNK_BYTES;
use super::tensor_core::{Adder, ElementType, Lines, Panel, Sums};
use super::thread::{Thread, holds};
use super::warp::{LANES, lines_of};

pub const WARPS: usize = WARPGROUP_THREADS / LANES;
type Warpgroup<'a> = [Thread<'a>; WARPGROUP_THREADS];
/// A lane's part of 16 x 8 accumulators: two columns of a row, and of the row eight further down.
type LaneAccumulators = [[u32; 2]; 2];
type Fragment = [u32; 4];

/// One thread's operands. `hopper.h` has its twin.
#[derive(Clone, Copy)]
#[repr(C)]
struct Product {
    accumulators: usize,
    /// Zero if A is in shared memory.
    fragment: usize,
    instruction: Instruction,
}

/// The operands that every thread gives alike.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
struct Instruction {
    a: u64,
    b: u64,
    columns: u32,
    a_element: ElementType,
    b_element: ElementType,
    is_b_transposed: bool,
}

/// Carries out a meeting about `wgmma` at which every thread has stopped.
pub fn execute(meeting: Meeting, threads: &Warpgroup<'_>, random: &mut Rng) -> Result<(), String> {
    if meeting == Meeting::Wgmma {
        // SAFETY: at this meeting the prelude passes a product, on the stack of a suspended fiber.
        let products = threads.each_ref().map(|thread| unsafe { thread.words.get().cast::<Product>().read() });
        return multiply(threads, &products, random);
    }
    for thread in threads {
        let mut in_flight = thread.in_flight.borrow_mut();
        match meeting {
            Meeting::WgmmaFence => {
                thread.has_wgmma_fence.set(true);
                in_flight.fence(thread.stack.end);
            }
            Meeting::WgmmaCommit => in_flight.committed += 1,
            _ => {
                // SAFETY: at a wait the prelude passes a word, on the stack of a suspended fiber.
                let done = in_flight.wait(unsafe { *thread.words.get() });
                thread.knowledge.borrow_mut().advance(Own::Products, done);
            }
        }
    }
    Ok(())
}

/// Afterwards, the product's accumulators and its fragment are known to lie on the thread's stack.
fn take_registers(thread: &Thread<'_>, product: &Product) -> Result<(), &'static str> {
    if !thread.has_wgmma_fence.get() {
        return Err("has no wgmma_fence before its first wgmma");
    }
    let accumulators = product.instruction.columns as usize / 8 * size_of::<LaneAccumulators>();
    let fragment = (product.fragment != 0).then_some((product.fragment, size_of::<Fragment>(), false));
    for (at, bytes, is_accumulator) in fragment.into_iter().chain([(product.accumulators, accumulators, true)]) {
        if !holds(&thread.stack, at, bytes) || !at.is_multiple_of(size_of::<u32>()) {
            return Err("gives wgmma memory in place of registers");
        }
        thread.in_flight.borrow_mut().start(at..at + bytes, is_accumulator)?;
    }
    Ok(())
}

/// Reads a product's operands from shared memory.
struct Reader<'a> {
    thread: &'a Thread<'a>,
    /// The group of products that this one joins.
    group: Epoch,
}

impl Reader<'_> {
    fn chunk(&self, offset: usize, warps: &[&Knowledge]) -> Result<[u32; 4], String> {
        let block = self.thread.block();
        let at = block.shared.start + offset;
        block.locate(at, CHUNK_BYTES, CHUNK_BYTES)?;
        block.shadow.borrow_mut().multiply(offset, warps, self.group)?;
        // SAFETY: the bytes lie in the block's shared memory, which only this host thread uses.
        Ok(unsafe { ptr::read(at as *const [u32; 4]) })
    }

    /// The lines from `8 * eighth` on, for the warps that use them.
    fn lines(&self, matrix: &MatrixDescriptor, eighth: usize, warps: &[&Knowledge]) -> Result<Lines, String> {
        let mut lines = Lines::default();
        for (index, words) in lines.as_flattened_mut().as_chunks_mut().0.iter_mut().enumerate() {
            *words = self.chunk(matrix.along_k(8 * eighth + index / 2, index % 2), warps)?;
        }
        Ok(lines)
    }

    fn transposed_lines(
        &self,
        matrix: &MatrixDescriptor,
        eighth: usize,
        warps: &[&Knowledge],
    ) -> Result<Lines, String> {
        let mut lines = Lines::default();
        for k in 0..16 {
            let words = self.chunk(matrix.along_lines(eighth, k), warps)?;
            for (index, line) in lines.iter_mut().enumerate() {
                line[k / 2] |= (words[index / 2] >> (index % 2 * 16) & 0xffff) << (k % 2 * 16);
            }
        }
        Ok(lines)
    }
}

fn multiply(threads: &Warpgroup<'_>, products: &[Product; WARPGROUP_THREADS], random: &mut Rng) -> Result<(), String> {
    let Product { instruction, fragment, .. } = products[0];
    for (thread, product) in threads.iter().zip(products) {
        if product.instruction != instruction || (product.fragment == 0) != (fragment == 0) {
            return Err("gives wgmma descriptors that differ between its threads".to_owned());
        }
        take_registers(thread, product)?;
    }
    // Any lane might be the one that a warp's reads follow.
    let knowledge: [_; WARPS] = array::from_fn(|warp| threads[warp * LANES + random.usize(..LANES)].knowledge.borrow());
    let warps = knowledge.each_ref().map(|knowledge| &**knowledge);
    let group = Epoch { time: threads[0].in_flight.borrow().committed + 1, ..warps[0].latest(Own::Products) };
    let reader = Reader { thread: &threads[0], group };

    let mut rows = Vec::with_capacity(2 * WARPS);
    for (warp, half) in (0..2 * WARPS).map(|eighth| (eighth / 2, eighth % 2)) {
        let lines = if fragment == 0 {
            reader.lines(&MatrixDescriptor::decode(instruction.a, false)?, 2 * warp + half, &warps[warp..=warp])?
        } else {
            // SAFETY: each fragment lies on the stack of a suspended fiber.
            let words = |lane: usize| unsafe { ptr::read(products[warp * LANES + lane].fragment as *const Fragment) };
            lines_of(|lane| [words(lane)[half], words(lane)[2 + half]])
        };
        rows.push(Panel::rows(instruction.a_element, &lines));
    }

    let b = MatrixDescriptor::decode(instruction.b, instruction.is_b_transposed)?;
    let adder = Adder::of_wgmma(instruction.a_element);
    let read = if instruction.is_b_transposed { Reader::transposed_lines } else { Reader::lines };
    for block in 0..instruction.columns as usize / 8 {
        let columns = Panel::columns(instruction.b_element, &read(&reader, &b, block, &warps)?);
        for (eighth, rows) in rows.iter().enumerate() {
            let lanes = &products[eighth / 2 * LANES..][..LANES];
            let pair = |lane: usize| (lanes[lane].accumulators as *mut [u32; 2]).wrapping_add(2 * block + eighth % 2);
            let mut sums = Sums::default();
            // SAFETY: each lane's accumulators lie on the stack of a suspended fiber.
            unsafe {
                sums.as_flattened_mut().as_chunks_mut().0.iter_mut().zip(0..).for_each(|(to, lane)| *to = *pair(lane));
                adder.multiply_add(rows, &columns, &mut sums);
                sums.as_flattened().as_chunks().0.iter().zip(0..).for_each(|(from, lane)| *pair(lane) = *from);
            }
        }
    }
    Ok(())
}
