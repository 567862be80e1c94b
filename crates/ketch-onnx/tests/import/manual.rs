//! Keeps the manual's table of operators current.

use std::collections::BTreeMap;
use std::path::Path;
use std::{env, fs};

use ketch_onnx::operator_names;

const HEADING: &str = "| Domain | Operators |\n|---|---|\n";

/// A row for each initial in the default domain, and one for each other domain.
fn table() -> String {
    let mut rows = BTreeMap::<_, Vec<_>>::new();
    for name in operator_names() {
        let (row, name) = match name.rsplit_once('.') {
            Some((domain, name)) => (format!("`{domain}`"), name),
            None => (format!("Default, {}", &name[..1]), name),
        };
        rows.entry(row).or_default().push(name);
    }
    rows.iter().map(|(row, names)| format!("| {row} | {} |\n", names.join(", "))).collect()
}

#[test]
fn the_table_of_operators_is_current() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/operators.md");
    let page = fs::read_to_string(&path).unwrap();
    let (before, rest) = page.split_once(HEADING).expect("the table's heading");
    let after: String = rest.split_inclusive('\n').skip_while(|line| line.starts_with('|')).collect();
    let current = [before, HEADING, &table(), &after].concat();
    if env::var_os("KETCH_UPDATE_DOCS").is_some() {
        return fs::write(path, current).unwrap();
    }
    assert!(page == current, "run this test with KETCH_UPDATE_DOCS=1 to rewrite docs/operators.md");
}
