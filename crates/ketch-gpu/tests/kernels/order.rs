//! Scans, sorts and scatters at sizes that take several blocks and launches, which random graphs never reach.

use ketch_device::Device;
use ketch_gpu::Precision;
use ketch_ir::{DType, Graph, Tensor};

use crate::{run_plan, settings};

on_every_device!(
    scans,
    sorts,
    a_few_of_very_many_come_from_the_best_parts,
    scatters_combine_every_type,
    a_scatter_reports_a_wrong_index
);

/// Whole numbers with many repeats, so that sums are exact in any order.
pub fn whole_numbers(graph: &Graph, range: std::ops::Range<i64>) -> Vec<Tensor> {
    let mut random = fastrand::Rng::with_seed(graph.len() as u64);
    let input = |(_, value): &(String, _)| {
        let ty = &graph[*value].ty;
        let numbers: Vec<_> = (0..ty.shape.count().hint()).map(|_| random.i64(range.clone())).collect();
        let numbers = Tensor::new(&ty.shape.hints(), &numbers).unwrap();
        ketch_cpu::reference::evaluate(&ketch_ir::Op::Cast, &[&numbers], ty).unwrap()
    };
    graph.inputs().iter().map(input).collect()
}

fn run(device: &Device, graph: &Graph, inputs: &[Tensor]) -> crate::Outcome<Vec<Tensor>> {
    run_plan(device, ketch_gpu::lower(graph, &settings(device, Precision::F32))?, inputs)
}

pub fn assert_exact(device: &Device, graph: &Graph, inputs: &[Tensor]) {
    let values = |tensors: Vec<Tensor>| tensors.iter().map(|tensor| tensor.to_f64().unwrap()).collect::<Vec<_>>();
    let expected = ketch_cpu::reference::run(graph, inputs).unwrap();
    assert!(values(run(device, graph, inputs).unwrap()) == values(expected), "{graph}");
}

fn applied(op: &str, from: &str, to: &str) -> Graph {
    format!("dim n = 5000\n%x = input \"x\" : {from}\n%y = {op} : {to}\noutput \"y\" = %y").parse().unwrap()
}

pub fn scan_graphs() -> Vec<Graph> {
    let scan = |(ty, kind, axis)| applied(&format!("scan %x kind={kind} axis={axis}"), ty, ty);
    let cases = [
        ("f32[100000]", "sum", 0),
        ("f16[2,33001]", "sum", 1),
        ("i64[3,n]", "sum", 1),
        ("i8[3000,37]", "sum", 0),
        ("f64[5,700,3]", "max", 1),
        ("u16[300,9]", "product", 1),
        ("bool[1,7]", "min", 0),
    ];
    cases.map(scan).into()
}

fn scans(device: &Device) {
    scan_graphs().iter().for_each(|graph| assert_exact(device, graph, &whole_numbers(graph, -3..4)));
}

pub fn sort_graphs() -> Vec<Graph> {
    let sort = |(from, to, axis, down)| applied(&format!("arg_sort %x axis={axis} descending={down}"), from, to);
    let cases = [
        ("f32[1,30000]", "i64[1,300]", 1, true),
        ("f64[2,n]", "i64[2,n]", 1, false),
        ("i8[2049,3]", "i64[1500,3]", 0, true),
        ("f16[40,2048]", "i64[40,5]", 1, false),
        ("u64[70000]", "i64[7]", 0, true),
        ("i32[3,12000]", "i64[3,12000]", 1, false),
        ("i64[500,3]", "i64[500,2]", 1, true),
        ("bool[4,1]", "i64[4,1]", 1, false),
    ];
    cases.map(sort).into()
}

fn sorts(device: &Device) {
    sort_graphs().iter().for_each(|graph| assert_exact(device, graph, &whole_numbers(graph, -900..900)));
    let special = [0.0, f32::NAN, -0.0, f32::INFINITY, -f32::NAN, -1e-42, f32::NEG_INFINITY, 0.0, 1e-42];
    for descending in [false, true] {
        let graph = applied(&format!("arg_sort %x axis=0 descending={descending}"), "f32[9]", "i64[9]");
        assert_exact(device, &graph, &[Tensor::new(&[9], &special).unwrap()]);
    }
}

/// With ties within parts and between them, NaN, and a short last part whose padding is as low as its elements.
fn a_few_of_very_many_come_from_the_best_parts(device: &Device) {
    const LENGTH: usize = 140_003;
    let graph = applied("arg_sort %x axis=1 descending=true", &format!("f32[4,{LENGTH}]"), "i64[4,20]");
    let plan = ketch_gpu::lower(&graph, &settings(device, Precision::F32)).unwrap();
    assert!(plan.steps[0].name.starts_with("max"), "{plan}");
    let mut inputs = whole_numbers(&graph, -9000..9000);
    let elements = inputs[0].elements_mut::<f32>().unwrap();
    [7, 9, 90_000].into_iter().for_each(|position| elements[LENGTH + position] = f32::NAN);
    elements[2 * LENGTH..3 * LENGTH].fill(f32::NEG_INFINITY);
    elements[3 * LENGTH - 1] = 0.0;
    elements[3 * LENGTH + 500..][..30].fill(1e4);
    assert_exact(device, &graph, &inputs);
}

/// Many updates of few rows.
pub fn scatter_graph(dtype: DType, combine: &str, updates: usize) -> Graph {
    let text = format!(
        r#"%x = input "x" : {dtype}[3,4]
           %u = input "u" : {dtype}[{updates},4]
           %i = input "i" : i32[{updates},1]
           %y = scatter %x, %u, %i sources=[index0,axis1] combine={combine} : {dtype}[3,4]
           output "y" = %y"#
    );
    text.parse().unwrap()
}

fn scatters_combine_every_type(device: &Device) {
    for (number, &dtype) in DType::ALL.iter().enumerate() {
        let sums = [("add", 3000), ("mul", 12)].into_iter().filter(|_| dtype != DType::Bool);
        for (combine, updates) in sums.chain([(["max", "min"][number % 2], 12)]) {
            let graph = scatter_graph(dtype, combine, updates);
            assert_exact(device, &graph, &whole_numbers(&graph, -3..3));
        }
    }
}

fn a_scatter_reports_a_wrong_index(device: &Device) {
    for combine in ["replace", "add"] {
        let graph = scatter_graph(DType::F32, combine, 2);
        let error = run(device, &graph, &whole_numbers(&graph, 3..9)).unwrap_err();
        assert!(error.to_string().contains("an index is out of range"), "{error}");
    }
}
