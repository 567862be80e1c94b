//! What a command has to say.

/// A command's result, for people and for scripts.
pub struct Report {
    pub text: String,
    pub json: serde_json::Value,
    pub succeeded: bool,
}

impl Report {
    pub fn success(text: String, json: serde_json::Value) -> Self {
        Self { text, json, succeeded: true }
    }
}

/// Text from a model or a file, made harmless for a terminal.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_debug().to_string() } else { c.to_string() }).collect()
}

/// A tensor's type, such as `f32[1,1000]`.
pub fn tensor_type(tensor: &ketch::Tensor) -> String {
    format!("{}{:?}", tensor.dtype(), tensor.shape()).replace(' ', "")
}

pub fn bytes(count: usize) -> String {
    indicatif::BinaryBytes(count as u64).to_string()
}

/// Indented lines whose cells are in columns.
pub fn table<const COLUMNS: usize>(rows: impl IntoIterator<Item = [String; COLUMNS]>) -> String {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| printable(&cell))).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(100);
    let widths: [usize; COLUMNS] = std::array::from_fn(width);
    let line = |row: &[String; COLUMNS]| {
        let line: String = row.iter().zip(widths).map(|(cell, width)| format!("  {cell:width$}")).collect();
        line.trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
