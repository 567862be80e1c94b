//! Scatters: a copy of the data, and then a thread for each vector of updates.

use ketch_ir::{Combine, Coordinate, DType};

use super::Codegen;
use super::elementwise::{Target, Walk};
use crate::fuse::Group;
use crate::fuse::horizontal::appended_axis;
use crate::index::Index;
use crate::plan::Step;

/// The type in which updates are combined: a whole word, and for floats one that does not round at each update.
fn combining_type(dtype: DType) -> DType {
    match dtype {
        DType::F16 | DType::Bf16 => DType::F32,
        DType::I8 | DType::I16 => DType::I32,
        DType::Bool | DType::U8 | DType::U16 => DType::U32,
        _ => dtype,
    }
}

impl Codegen<'_> {
    pub(super) fn scatter(&mut self, group: &Group, sources: &[Coordinate], combine: Combine) -> Step {
        let (graph, value) = (self.graph, group.root);
        if let Some(axis) = appended_axis(graph, value) {
            return self.append(group, axis);
        }
        let (node, wide) = (&graph[value], combining_type(graph.dtype(value)));
        let (data, updates, indices) = (node.inputs[0], node.inputs[1], &node.inputs[2..]);
        let stored = self.memory.locate(value, &vec![Index::from(0); sources.len()]).map(|location| location.dtype);
        let widened = (combine != Combine::Replace && stored != Some(wide))
            .then(|| self.memory.scratch(value, wide, self.memory.inner_axis(value)));
        let target = widened.as_ref().map_or(Target::Own(value), Target::Place);
        let may_be_in_place = widened.is_none() && self.memory.allow_in_place(value).is_some();
        let copy = if may_be_in_place { self.copy_unless_in_place(value) } else { self.copy(data, None, target) };
        self.push(group, vec![copy]);

        let (walked, inner) = (graph.shape(updates), self.memory.inner_axis(updates));
        let step = self.each_vector("scatter", Walk::along(walked, inner), &[], &|fused, at| {
            let update = fused.value(updates, at, &[]);
            let at = fused.gathered(value, sources, indices, walked, at, &[]);
            let Some(location) = target.locate(fused.memory(), &at) else { return };
            match combine {
                Combine::Replace => fused.store(&location, update),
                Combine::With(binary) => fused.combine(&location, binary, update),
            }
        });
        let Some(widened) = &widened else { return step };
        self.push(group, vec![step]);
        self.copy(value, Some(widened), Target::Own(value))
    }
}
