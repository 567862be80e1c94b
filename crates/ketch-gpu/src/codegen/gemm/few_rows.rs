//! A few rows times 4-bit weights, which runs `gemv/codes.cu`.

use ketch_ir::{Binary, DType, Dim, Op, Value};

use super::codes::CodesConfig;
use super::{COORDINATES, Gemm, Side};
use crate::codegen::Codegen;
use crate::codes::Codes;
use crate::cost::few_rows::{FewRows, Multiplier, Share};
use crate::emit::{Functor, Geometry, Include, Nested, Type, kernel_config};
use crate::fuse::Group;
use crate::fuse::precision::{Arithmetic, Multiplication};
use crate::gemm_shape::GemmShape;
use crate::index::Index;
use crate::plan::{Cost, Step};
use crate::settings::Precision;
use crate::weights::{BAND, STRIP};

/// The elements of a row that a lane loads at once.
const WIDTH: usize = 8;

kernel_config! {
    /// For `gemv/codes.cu`. It and its headers explain the names.
    struct FewRowsConfig {
        m: Dim,
        n: Dim,
        k: Dim,
        codes: Option<Nested<CodesConfig>>,
        matrices: usize,
        operand: Functor,
        term: Option<Functor>,
        term_at: usize,
        result: Functor,
        multiply: Include,
        element: Type,
        splits: bool,
        rows: usize,
        strips: usize,
        sets: usize,
        at_once: usize,
        /// The blocks that the compiler must leave room for on a multiprocessor.
        blocks: usize,
    }
}

impl Codegen<'_> {
    /// Steps for a group whose anchors have such weights, and few enough rows. One of its siblings may be a sum of squares.
    pub(super) fn few_rows_of_codes(&mut self, group: &Group) -> Option<Vec<Step>> {
        let (graph, settings, anchors) = (self.graph, self.memory.settings, group.anchors(self.graph));
        let (matrices, others): (Vec<_>, Vec<_>) =
            anchors.iter().partition(|&&anchor| Codes::of(graph, anchor).is_some());
        let gemm = Gemm::new(graph, *matrices.first()?);
        // Of the cards with asynchronous copies, all have bfloat16 and fragments whose layout is known.
        let (multiplier, element) = match self.memory.fusion.numerics.multiplication(gemm.value) {
            _ if !settings.gpu.has_async_copy || settings.precision == Precision::F32 => (Multiplier::Simt, DType::F32),
            Multiplication::TensorCores([half, _]) if !GemmShape::of(graph, gemm.value).is_thin() => {
                (Multiplier::Direct, half)
            }
            _ => (Multiplier::Split, DType::Bf16),
        };
        let [m, n, k] = [&gemm.m, &gemm.n, &gemm.k].map(|size| size.hint() as usize);
        let strips = n.next_multiple_of(BAND) / STRIP;
        let cost = self.memory.fusion.costs[gemm.a.index()] + others.len();
        let sizes = FewRows { multiplier, m, strips, k, matrices: matrices.len(), operand_loads: cost.min(3) };
        let shares = sizes.shares(&settings).into_iter().take(self.wanted);
        let step = |(share, microseconds): (Share, f64)| {
            let mut kernel = self.kernel(&[]);
            let rounded = if multiplier == Multiplier::Direct { element } else { DType::F32 };
            let term = others.first().map(|&other: &Value| {
                let (squares, mut fused) = (Gemm::new(graph, other), kernel.fused(WIDTH));
                let k = Index::vector("vector", &squares.k, WIDTH);
                let places = [
                    (squares.a, squares.vector_at(Side::A, WIDTH).0),
                    (squares.b, squares.b_at(&0.into(), &0.into(), &k)),
                ];
                let factors = places.map(|(factor, at)| fused.value(factor, &at, &[]));
                let product =
                    fused.apply(Op::Binary(Binary::Mul), factors.into(), graph.dtype(other), Arithmetic::Fused);
                fused.into_operand(&COORDINATES, vec![product])
            });
            let at =
                gemm.result_at(&0.into(), &Index::coordinate("line", &gemm.m), &Index::coordinate("vector", &gemm.n));
            let config = FewRowsConfig {
                m: gemm.m.clone(),
                n: gemm.n.clone(),
                k: gemm.k.clone(),
                codes: CodesConfig::of(&mut kernel, &matrices).map(Nested),
                matrices: matrices.len(),
                operand: gemm.functor(&mut kernel, (Side::A, rounded), WIDTH, None),
                term,
                term_at: anchors.iter().take_while(|anchor| !others.contains(anchor)).count(),
                result: kernel.fused(1).into_result(&COORDINATES, group, at),
                multiply: Include(if multiplier == Multiplier::Simt {
                    "gemv/multiply_simt.cuh"
                } else {
                    "gemv/multiply_mma.cuh"
                }),
                element: Type::Stored(element),
                splits: multiplier == Multiplier::Split,
                rows: share.rows,
                strips: share.strips,
                sets: share.sets,
                at_once: share.at_once,
                blocks: sizes.promised_blocks(&share, &settings),
            };
            let grid = [strips.div_ceil(share.strips).into(), gemm.m.ceil_div(share.rows), 1.into()];
            let geometry =
                Geometry { grid, threads: share.threads(), cluster: 1, shared_bytes: sizes.shared_bytes(&share) };
            let cost = Cost { operations: gemm.operations() * matrices.len() as f64, bytes: 0.0, microseconds };
            let together = if matrices.len() > 1 { format!(", {} at once", matrices.len()) } else { String::new() };
            let name = format!("{} in 4 bits{together} ({multiplier}, {share})", gemm.name());
            Step { name, ..kernel.finish("gemv/codes.cu", config, geometry, cost) }
        };
        Some(shares.map(step).collect::<Vec<_>>()).filter(|steps| !steps.is_empty())
    }
}
