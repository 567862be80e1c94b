//! The pass over flash attention's operands, which runs `attention/prepare.cu`.

use ketch_ir::{DType, Dim, Value};

use crate::codegen::{Codegen, spread};
use crate::emit::{Functor, Geometry, Pointer, kernel_config};
use crate::fuse::Group;
use crate::index::Index;
use crate::memory::Place;
use crate::plan::{Cost, Region, Step};

/// As in `attention/summary_cells.cuh`.
const MAGNITUDES: usize = 384;
const THREADS: usize = 256;

kernel_config! {
    /// For `attention/prepare.cu`.
    struct PrepareConfig {
        query_vectors: Dim,
        key_vectors: Dim,
        value_vectors: Dim,
        blocks: usize,
        first_key_block: usize,
        first_value_block: usize,
        width: usize,
        /// The vectors that a thread has in flight.
        at_once: usize,
        query: Option<Functor>,
        key: Option<Functor>,
        value: Option<Functor>,
        bounds: bool,
        magnitudes: Pointer,
    }
}

/// What is wanted of the pass.
pub(super) struct Preparation<'a> {
    /// The operands that are read from copies, in vectors of `width`.
    pub copies: &'a [(Value, Place)],
    pub width: usize,
    /// The copies that are yet to be made.
    pub unmade: &'a [(Value, Place)],
    pub bounds: bool,
}

impl Codegen<'_> {
    /// Adds the step unless it has nothing to do, and gives the magnitudes if those are wanted.
    pub(super) fn prepare_attention(&mut self, group: &Group, wanted: &Preparation<'_>) -> Option<Region> {
        let (graph, &Preparation { copies, width, unmade, bounds }) = (self.graph, wanted);
        if unmade.is_empty() && !bounds {
            return None;
        }
        let magnitudes =
            bounds.then(|| self.vector_of(DType::F32, format!("{} magnitudes", group.root), MAGNITUDES.into()));
        let operands = &graph[group.root].inputs[..3];
        let made_by = |position: usize| {
            let is_first = !operands[..position].contains(&operands[position]);
            unmade.iter().find(|copy| is_first && copy.0 == operands[position]).map(|copy| &copy.1)
        };
        let vectors = [0, 1, 2].map(|position| graph.shape(operands[position]).count().floor_div(width));
        // Storing a vector takes about as long as computing it.
        let work = [0, 1, 2].map(|position| {
            let passes = if made_by(position).is_some() { 2 } else { usize::from(bounds) };
            passes * vectors[position].hint() as usize
        });
        let shares =
            work.map(|own| (own * (MAGNITUDES - work.len()) / work.iter().sum::<usize>()) + usize::from(own > 0));

        let ready: Vec<_> =
            copies.iter().filter(|copy| unmade.iter().all(|other| other.0 != copy.0)).cloned().collect();
        let mut kernel = self.kernel(&ready);
        let [query, key, value] = [0, 1, 2].map(|position| {
            let (x, mut at) = (operands[position], vec![Index::from(0); 4]);
            spread(&Index::vector("vector", &graph.shape(x).count(), width), &[0, 1, 2, 3], graph.shape(x), &mut at);
            let mut fused = (work[position] > 0).then(|| kernel.fused(width))?;
            let element = fused.value(x, &at, &[]);
            if let Some(place) = made_by(position) {
                fused.store(&fused.memory().locate_in(place, &at), element.clone());
            }
            Some(fused.into_operand(&["vector"], vec![element]))
        });
        let ([query_vectors, key_vectors, value_vectors], blocks) =
            (vectors, if bounds { MAGNITUDES } else { shares.iter().sum() });
        let config = PrepareConfig {
            query_vectors,
            key_vectors,
            value_vectors,
            blocks,
            first_key_block: shares[0],
            first_value_block: shares[0] + shares[1],
            width,
            at_once: if unmade.is_empty() { 4 } else { 2 },
            query,
            key,
            value,
            bounds,
            magnitudes: magnitudes.map_or(Pointer::null(DType::F32), |region| kernel.write(region, DType::F32)),
        };
        let geometry = Geometry::row(blocks.into(), THREADS, THREADS / 32 * size_of::<f32>());
        let step = kernel.finish("attention/prepare.cu", config, geometry, Cost::default());
        self.push(group, vec![Step { name: format!("operands of attention {}", graph.shape(group.root)), ..step }]);
        magnitudes
    }
}
