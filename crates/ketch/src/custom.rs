//! Operators of your own, as Rust for the host or as kernel source for a GPU.
//!
//! ```
//! use ketch::{Options, Tensor, custom};
//!
//! let reverse = custom::Operator::new("com.example", "Reverse", |node| Ok(node.inputs().to_vec()))
//!     .on_host(|_, inputs| {
//!         let mut reversed = inputs[0].clone();
//!         reversed.elements_mut::<f32>()?.reverse();
//!         Ok(vec![reversed])
//!     });
//! let options = Options::default().operator(reverse);
//! ```

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use ketch_ir::{Custom, CustomKernel, Graph, HostFunction, Op, Origin, Shape};
use ketch_onnx::{CustomNode, CustomRules};

use crate::{DType, Element, Error, ErrorKind, Tensor};

/// What an operator's functions give. Ketch adds the node's name to an error.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

type OfNode<T> = Arc<dyn Fn(&Node) -> Result<T> + Send + Sync>;
type OnHost = Arc<dyn Fn(&Node, &[Tensor]) -> Result<Vec<Tensor>> + Send + Sync>;

/// An operator for [`Options::operator`](crate::Options::operator). It needs a host function, a kernel, or both.
#[derive(Clone)]
#[must_use]
pub struct Operator {
    domain: String,
    name: String,
    shapes: OfNode<Vec<TensorType>>,
    host: Option<OnHost>,
    kernel: Option<OfNode<Kernel>>,
}

/// One of the model's nodes, for one set of input shapes.
#[derive(Clone, Debug)]
pub struct Node {
    inputs: Vec<TensorType>,
    output_count: usize,
    attributes: BTreeMap<String, Attribute>,
}

/// An element type and a shape.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorType {
    /// The element type.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Vec<usize>,
}

/// The value of a node's attribute.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Attribute {
    /// An integer.
    Int(i64),
    /// A float.
    Float(f32),
    /// A string.
    Text(String),
    /// A list of integers.
    Ints(Vec<i64>),
    /// A list of floats.
    Floats(Vec<f32>),
    /// A list of strings.
    Texts(Vec<String>),
    /// A tensor.
    Tensor(Tensor),
}

/// A kernel's source, and how to launch it for one node.
#[derive(Clone, Debug)]
#[must_use]
pub struct Kernel {
    launch: CustomKernel,
    fills: BTreeMap<usize, ketch_ir::Tensor>,
}

impl Operator {
    /// `shapes` gives the types of a node's outputs, or refuses the node. It is called when compiling.
    pub fn new(
        domain: &str,
        name: &str,
        shapes: impl Fn(&Node) -> Result<Vec<TensorType>> + Send + Sync + 'static,
    ) -> Self {
        let domain = if domain == "ai.onnx" { "" } else { domain }.to_owned();
        Self { domain, name: name.to_owned(), shapes: Arc::new(shapes), host: None, kernel: None }
    }

    /// Computes a node's outputs from its inputs, in each run. A GPU uses this only if there is no kernel.
    pub fn on_host(self, run: impl Fn(&Node, &[Tensor]) -> Result<Vec<Tensor>> + Send + Sync + 'static) -> Self {
        Self { host: Some(Arc::new(run)), ..self }
    }

    /// Gives the kernel for a node. It is called when compiling.
    pub fn on_device(self, kernel: impl Fn(&Node) -> Result<Kernel> + Send + Sync + 'static) -> Self {
        Self { kernel: Some(Arc::new(kernel)), ..self }
    }

    /// Its name, after its domain unless that is the default.
    pub(crate) fn full_name(&self) -> String {
        if self.domain.is_empty() { self.name.clone() } else { format!("{}.{}", self.domain, self.name) }
    }

    fn applied(&self, node: &CustomNode<'_>) -> Result<Custom> {
        let node = Node::new(node)?;
        if self.host.is_none() && self.kernel.is_none() {
            return Err(format!("{} has neither a host function nor a kernel", self.full_name()).into());
        }
        let outputs = (self.shapes)(&node)?.iter().map(TensorType::to_ir).collect::<Result<Vec<_>>>()?;
        let kernel = self.kernel.as_ref().map(|kernel| kernel(&node)?.checked(&outputs)).transpose()?;
        let host = self.host.clone().map(|run| -> HostFunction {
            Box::new(move |inputs| {
                let outputs = run(&node, &inputs.iter().cloned().map(Tensor).collect::<Vec<_>>());
                Ok(outputs.map_err(|error| error.to_string())?.into_iter().map(|output| output.0).collect())
            })
        });
        Ok(Custom { name: self.full_name(), outputs, host, kernel })
    }
}

impl fmt::Debug for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Operator").field(&self.full_name()).finish()
    }
}

impl Node {
    fn new(node: &CustomNode<'_>) -> Result<Self> {
        use ketch_onnx::Attribute as InFile;
        let ty = |ty: &ketch_ir::TensorType| TensorType { dtype: DType::from_ir(ty.dtype), shape: ty.shape.hints() };
        let mut attributes = BTreeMap::new();
        for &(name, attribute) in node.attributes {
            let value = match attribute {
                InFile::Int(value) => Attribute::Int(*value),
                InFile::Float(value) => Attribute::Float(*value),
                InFile::Text(value) => Attribute::Text(value.clone()),
                InFile::Ints(values) => Attribute::Ints(values.clone()),
                InFile::Floats(values) => Attribute::Floats(values.clone()),
                InFile::Texts(values) => Attribute::Texts(values.clone()),
                InFile::Tensor(tensor) => Attribute::Tensor(Tensor(tensor.clone()?)),
                _ => return Err(format!("the attribute {name:?} is no number, string, list of those or tensor").into()),
            };
            attributes.insert(name.to_owned(), value);
        }
        Ok(Self { inputs: node.inputs.iter().map(ty).collect(), output_count: node.outputs, attributes })
    }

    /// The types of its inputs. One that the node leaves out is `f32[0]`, or is not listed if no later one is given.
    pub fn inputs(&self) -> &[TensorType] {
        &self.inputs
    }

    /// How many outputs it lists.
    pub fn output_count(&self) -> usize {
        self.output_count
    }

    /// The attribute of this name, if it has one.
    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.get(name)
    }
}

impl TensorType {
    fn to_ir(&self) -> Result<ketch_ir::TensorType> {
        // Eight bytes for each element, as the graph counts them.
        let bytes = self.shape.iter().try_fold(8i64, |bytes, &size| bytes.checked_mul(size.max(1).try_into().ok()?));
        bytes.ok_or_else(|| format!("an output of shape {:?} is too large to address", self.shape))?;
        Ok(ketch_ir::TensorType::new(self.dtype.to_ir(), Shape::of(&self.shape)))
    }
}

impl Kernel {
    /// Launches the function `entry` of `source`, as a `grid` of blocks with `threads` threads each.
    ///
    /// Its `Arguments` are a pointer to each input, a pointer to each output, and then each [`Self::argument`].
    ///
    /// # Safety
    /// Ketch runs the source as it is. It must declare those arguments, read only the inputs and outputs, and write
    /// only the outputs, whatever the inputs hold: tuning makes some up. The target `sim` reports most breaches.
    #[allow(unsafe_code, reason = "the caller vouches for the kernel")]
    pub unsafe fn new(entry: &str, source: &str, grid: [usize; 3], threads: usize) -> Self {
        let (entry, source, words, fills) = (entry.to_owned(), source.into(), Vec::new(), Vec::new());
        let launch = CustomKernel { entry, source, grid, threads, shared_bytes: 0, words, fills };
        Self { launch, fills: BTreeMap::new() }
    }

    /// Adds an `i64` to the arguments. Sizes passed so let one compiled kernel serve every shape.
    pub fn argument(mut self, value: i64) -> Self {
        self.launch.words.push(value);
        self
    }

    /// Gives each block this much shared memory.
    pub fn shared_bytes(mut self, bytes: usize) -> Self {
        self.launch.shared_bytes = bytes;
        self
    }

    /// Sets every element of an output to `value` before each launch, for a kernel that accumulates.
    pub fn fill<T: Element>(mut self, output: usize, value: T) -> Self {
        self.fills.insert(output, ketch_ir::Tensor::scalar(value));
        self
    }

    fn checked(mut self, outputs: &[ketch_ir::TensorType]) -> Result<CustomKernel> {
        let entry = &self.launch.entry;
        if entry.is_empty() || !entry.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_') {
            return Err(format!("{entry:?} cannot be a kernel's name").into());
        }
        for (&output, value) in &self.fills {
            let ty = outputs.get(output).ok_or_else(|| format!("there is no output {output} to fill"))?;
            if ty.dtype != value.dtype() {
                return Err(format!("output {output} is {ty}, but is filled with a {}", value.dtype()).into());
            }
        }
        let fills = (0..outputs.len()).map(|output| self.fills.remove(&output)).collect();
        Ok(CustomKernel { fills, ..self.launch })
    }
}

/// The operators as the importer takes them. Of two with one name, the later wins.
pub(crate) fn rules(operators: &[Operator]) -> CustomRules {
    let mut rules = CustomRules::new();
    for operator in operators.iter().cloned() {
        let key = (operator.domain.clone(), operator.name.clone());
        rules.insert(key, Arc::new(move |node| operator.applied(&node).map_err(|why| why.to_string())));
    }
    rules
}

fn applications(graph: &Graph) -> impl Iterator<Item = (&Origin, &Custom)> {
    graph.values().filter_map(|value| match &graph[value].op {
        Op::Custom(custom) => Some((&graph[value].origin, &**custom)),
        _ => None,
    })
}

/// Refuses a graph that only a GPU can run.
pub(crate) fn check_on_host(graph: &Graph) -> crate::Result<()> {
    applications(graph).find(|(_, custom)| custom.host.is_none()).map_or(Ok(()), |(origin, custom)| {
        let why = "has only a kernel, and needs a host function to run on the targets cpu and ref";
        Err(ErrorKind::Unsupported.because(format_args!("{origin}: {} {why}", custom.name)))
    })
}

/// Lays a failure to compile at the node whose kernel it was, if it was a user's.
pub(crate) fn blame_kernel(graph: &Graph, error: Error) -> Error {
    let message = error.to_string();
    let is_refused = |kernel: &CustomKernel| {
        let refusal = ketch_device::Error::Compile { entry: kernel.entry.clone(), log: String::new() };
        message.starts_with(&refusal.to_string())
    };
    let culprit = applications(graph).find(|(_, custom)| custom.kernel.as_ref().is_some_and(is_refused));
    culprit.map_or(error, |(origin, _)| ErrorKind::CustomOperator.because(format_args!("{origin}: {message}")))
}
