//! `ketch devices`.

use ketch::diagnostics::{self, Component, GpuInfo};
use serde_json::{Value, json};

use crate::report::{Report, bytes, table};

pub fn execute() -> Report {
    let system = diagnostics::system();
    let gpu_row = |gpu: &GpuInfo| {
        let memory = format!("{} of {} free", bytes(gpu.free_bytes), bytes(gpu.total_bytes));
        [format!("{} {}", gpu.target, gpu.index), format!("{}, {}, {memory}", gpu.name, gpu.arch)]
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let devices =
        system.gpus.iter().map(gpu_row).chain([["CPU".to_owned(), format!("{}, {cores} threads", system.processor)]]);
    let status = |component: &Component| component.status.clone().unwrap_or_else(|why| format!("missing: {why}"));
    let software = system.components.iter().map(|component| [component.name.clone(), status(component)]);
    let text = format!("Devices\n{}Software\n{}", table(devices), table(software));

    let gpu_json = |gpu: &GpuInfo| {
        let GpuInfo { target, index, name, arch, free_bytes, total_bytes, .. } = gpu;
        json!({
            "target": target.to_string(),
            "index": index,
            "name": name,
            "arch": arch,
            "free_bytes": free_bytes,
            "total_bytes": total_bytes,
        })
    };
    let component_json = |component: &Component| {
        let detail = component.status.clone().unwrap_or_else(|why| why.to_string());
        json!({ "name": component.name, "found": component.status.is_ok(), "detail": detail })
    };
    let json = json!({
        "gpus": system.gpus.iter().map(gpu_json).collect::<Value>(),
        "cpu": { "name": system.processor, "threads": cores },
        "software": system.components.iter().map(component_json).collect::<Value>(),
    });
    Report::success(text, json)
}
