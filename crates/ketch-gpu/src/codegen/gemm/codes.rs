//! How kernels are told of 4-bit weights, for `codes.cuh`.

use ketch_ir::{DType, Value};

use crate::codes::{CODE_TILE_K, Codes, Zeros};
use crate::emit::{KernelBuilder, Pointer, Pointers, Type, kernel_config};
use crate::weights::{BAND, Packing, STRIP};

kernel_config! {
    /// The `Format` of `codes.cuh`, which explains the names.
    pub struct CodesConfig {
        block: usize,
        strips: usize,
        tiles: usize,
        scale: Type,
        has_zeros: bool,
        zero: usize,
        codes: Pointers,
        scales: Pointers,
        zeros: Pointers,
    }
}

impl CodesConfig {
    /// For the weights of some GEMMs, which have one format and size, if the first has codes.
    pub fn of(kernel: &mut KernelBuilder<'_, '_>, gemms: &[Value]) -> Option<Self> {
        let (graph, numerics) = (kernel.memory.graph, &kernel.memory.fusion.numerics);
        let first = Codes::of(graph, gemms[0])?;
        let is_narrow = |&gemm: &Value| match graph.dtype(gemm) {
            DType::F32 => numerics.weight_type(gemm) == Some(DType::F16),
            declared => declared == DType::F16,
        };
        let scale = if gemms.iter().all(is_narrow) { DType::F16 } else { DType::F32 };
        let blocks = CODE_TILE_K.div_ceil(first.block);
        let [mut all_codes, mut scales, mut zeros] = std::array::from_fn(|_| Vec::new());
        for (weights, codes) in gemms.iter().filter_map(|&gemm| Some((graph[gemm].inputs[1], Codes::of(graph, gemm)?)))
        {
            let mut read = |tensor, packing: Packing| {
                let (dtype, region) = (packing.dtype(), kernel.memory.constant(weights, tensor, packing));
                kernel.read(region, dtype)
            };
            all_codes.push(read(&codes.bytes, Packing::CodeTiles { is_signed: codes.is_signed }));
            scales.push(read(&codes.scales, Packing::CodeParameters { dtype: scale, blocks }));
            zeros.push(match &codes.zeros {
                Zeros::Each(each) => read(each, Packing::CodeParameters { dtype: DType::U8, blocks }),
                Zeros::Same(_) => Pointer::null(DType::U8),
            });
        }
        Some(Self {
            block: first.block,
            strips: first.bytes.shape()[1].next_multiple_of(BAND) / STRIP,
            tiles: (2 * first.bytes.shape()[0]).div_ceil(CODE_TILE_K),
            scale: Type::Stored(scale),
            has_zeros: matches!(first.zeros, Zeros::Each(_)),
            zero: if let Zeros::Same(zero) = first.zeros { zero.into() } else { 0 },
            codes: Pointers(all_codes),
            scales: Pointers(scales),
            zeros: Pointers(zeros),
        })
    }
}
