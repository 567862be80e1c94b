//! The simulated GPUs, and everything that has a handle.

use std::any::{Any, type_name};
use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::thread::{self, ThreadId};

use ketch_device::{Algorithm, Device, Epilogue, Operands, Operation, Routine, Simulation, Strided};
use ketch_ir::DType;

use crate::graphs::{Capture, Work};
use crate::runtime::Allocation;
use crate::{Failure, GPUS, Outcome};

thread_local! {
    pub static CURRENT: Cell<usize> = const { Cell::new(0) };
}

pub struct State {
    pub devices: Vec<Device>,
    /// Each with the GPU that was current when it was made. No handle is used twice.
    objects: HashMap<usize, (usize, Box<dyn Any + Send>)>,
    last_handle: usize,
    pub allocations: BTreeMap<usize, Allocation>,
    pub captures: HashMap<ThreadId, Capture>,
    /// The simulator's, which suits any routine.
    algorithm: Algorithm,
}

fn no_such<T>(handle: usize) -> Failure {
    Failure::WrongUse(format!("{handle:#x} is no live {}", type_name::<T>()))
}

impl State {
    pub fn new() -> Self {
        let devices: Vec<_> = GPUS.map(|name| Device::sim(Simulation::of(name.parse().unwrap()))).into();
        let one = Strided::dense(DType::F32, vec![1; 3], 2);
        let (input, weights, epilogue) = (one.clone(), Some(one.clone()), Epilogue::default());
        let any = Routine { operation: Operation::Product, input, weights, epilogue, result: one };
        let algorithm = devices[0].algorithms(&any, 1).unwrap().remove(0);
        let (objects, allocations, captures) = Default::default();
        Self { devices, objects, last_handle: 0x1000, allocations, captures, algorithm }
    }

    pub fn device(&self) -> &Device {
        &self.devices[CURRENT.get()]
    }

    pub fn live_objects(&self) -> usize {
        self.objects.len() + self.allocations.len()
    }

    pub fn new_handle(&mut self) -> usize {
        self.last_handle += 8;
        self.last_handle
    }

    pub fn add(&mut self, object: impl Any + Send) -> usize {
        let handle = self.new_handle();
        self.objects.insert(handle, (CURRENT.get(), Box::new(object)));
        handle
    }

    pub fn get<T: Any>(&self, handle: usize) -> Outcome<&T> {
        let (owner, object) = self.objects.get(&handle).ok_or_else(|| no_such::<T>(handle))?;
        require!(*owner == CURRENT.get(), "{handle:#x} is of GPU {owner}, but GPU {} is current", CURRENT.get());
        object.downcast_ref().ok_or_else(|| no_such::<T>(handle))
    }

    pub fn get_mut<T: Any>(&mut self, handle: usize) -> Outcome<&mut T> {
        self.get::<T>(handle)?;
        Ok(self.objects.get_mut(&handle).unwrap().1.downcast_mut().unwrap())
    }

    pub fn remove<T: Any>(&mut self, handle: usize) -> Outcome<T> {
        self.get::<T>(handle)?;
        Ok(*self.objects.remove(&handle).unwrap().1.downcast().unwrap())
    }

    pub fn take_capture(&mut self) -> Option<Capture> {
        self.captures.remove(&thread::current().id())
    }

    /// For calls that wait or allocate.
    pub fn forbid_capture(&self) -> Outcome {
        require!(!self.captures.contains_key(&thread::current().id()), "this thread is capturing");
        Ok(())
    }

    /// Enqueues a routine that spoils `workspace_bytes` of its workspace.
    pub fn compute(&mut self, stream: usize, routine: Routine, at: Operands<usize>, workspace_bytes: usize) -> Outcome {
        require!(routine.is_supported(), "the descriptors do not agree: {routine}");
        let mut algorithm = self.algorithm.clone();
        algorithm.workspace_bytes = workspace_bytes;
        self.enqueue(stream, Work::Call(Box::new((routine, algorithm, at))))
    }
}
