//! Spells expressions, statements, functors and functions.

use std::fmt::Write;

use ketch_ir::{DType, Dim, PadMode, Tensor};

use crate::emit::arguments::{ArgumentId, Arguments, Declared, Pointer};
use crate::emit::scalar::{self, computed_type, stored_type};
use crate::emit::tree::{
    Address, ChunkAddress, ComputedIndex, Expr, ExprKind, Functor, Holding, Local, Method, Statement,
};
use crate::index::{Index, Within};
use crate::memory::Offsets;
use crate::plan::Argument;

/// The most that padding may shift an address by, if its sum is to stay within `i32` on the way.
const LARGEST_SIGNED_SHIFT: u64 = 1 << 29;

/// A size that can vary becomes an argument when it is first spelled.
pub struct Printer<'a> {
    pub arguments: &'a mut Arguments,
    pub offsets: Offsets,
}

impl Printer<'_> {
    pub fn argument(&self, slot: ArgumentId) -> String {
        format!("args.{}", self.arguments.spelling(slot))
    }

    pub fn pointer(&self, pointer: Pointer) -> String {
        pointer.slot.map_or_else(|| "nullptr".to_owned(), |slot| self.argument(slot))
    }

    /// As an `Offset`.
    pub fn size(&mut self, size: &Dim) -> String {
        match size.as_fixed() {
            Some(value) if self.offsets == Offsets::Wide => format!("{}ull", value as u64),
            Some(value) => format!("{}u", value as u32),
            None => self.live_size(size, Declared::Offset),
        }
    }

    fn live_size(&mut self, size: &Dim, declared: Declared) -> String {
        let slot = self.arguments.slot(Argument::Size(size.clone()), declared);
        self.argument(slot)
    }

    pub fn index(&mut self, index: &Index) -> String {
        index.text(&mut |size| self.size(size))
    }

    /// Their conjunction, with no branch.
    pub fn conditions(&mut self, conditions: &[Within]) -> String {
        let parts: Vec<_> =
            conditions.iter().map(|within| format!("({} < {})", self.index(&within.0), self.size(&within.1))).collect();
        if parts.is_empty() { "true".to_owned() } else { parts.join(" & ") }
    }

    fn offset(&mut self, offset: &Index) -> String {
        let is_signed =
            self.offsets == Offsets::Small && offset.constant().hint().unsigned_abs() <= LARGEST_SIGNED_SHIFT;
        if is_signed { offset.signed_text(&mut |size| self.size(size)) } else { self.index(offset) }
    }

    fn address(&mut self, address: &Address) -> String {
        format!("{} + ({})", self.pointer(address.pointer), self.offset(&address.offset))
    }

    fn element(&mut self, address: &Address) -> String {
        format!("{}[{}]", self.pointer(address.pointer), self.offset(&address.offset))
    }

    fn expr(&mut self, expr: &Expr) -> String {
        match &expr.kind {
            ExprKind::Literal(tensor) => scalar::literal(tensor),
            ExprKind::Table(tensor, position) => table(tensor, &self.index(position)),
            ExprKind::Size(size) => self.live_size(size, Declared::Integer(DType::I64)),
            ExprKind::Position(index) => format!("(i64)({})", self.index(index)),
            ExprKind::Local(local) => match (local.name(), local.holding) {
                (name, Holding::Uniform) => name,
                (name, Holding::Each) => format!("{name}[e]"),
                (name, Holding::LoadedUniform) => format!("widen({name})"),
                (name, Holding::LoadedEach) => format!("widen({name}[e])"),
                (name, Holding::Packed { repeats, .. }) => repeated(&name, repeats),
            },
            ExprKind::Given { first, step: 1 } => format!("values[{first} + e]"),
            ExprKind::Given { first, step } => format!("values[{first} + {step} * e]"),
            ExprKind::Raw { repeats } => repeated("raw", *repeats),
            ExprKind::Apply(op, operands, arithmetic) => {
                let texts: Vec<_> = operands.iter().map(|operand| self.operand(operand)).collect();
                scalar::elementwise(op, operands[0].dtype, expr.dtype, &texts, *arithmetic)
            }
            ExprKind::Lookup(table, code) => {
                format!("({}){}[(u8){}]", stored_type(expr.dtype), self.pointer(*table), self.operand(code))
            }
            ExprKind::Call(function, operands) => {
                format!(
                    "{function}({})",
                    operands.iter().map(|operand| self.expr(operand)).collect::<Vec<_>>().join(", ")
                )
            }
            ExprKind::Rounded(operand, to) => scalar::cast(DType::F32, *to, &self.operand(operand)),
            ExprKind::Choose(conditions, choices) => {
                let [inside, outside] = choices.each_ref().map(|choice| self.operand(choice));
                format!("{} ? {inside} : {outside}", self.conditions(conditions))
            }
        }
    }

    /// In brackets, unless it binds as tightly as a name does.
    fn operand(&mut self, expr: &Expr) -> String {
        match expr.kind {
            ExprKind::Literal(_)
            | ExprKind::Size(_)
            | ExprKind::Local(_)
            | ExprKind::Given { .. }
            | ExprKind::Raw { .. } => self.expr(expr),
            _ => format!("({})", self.expr(expr)),
        }
    }

    fn coordinate(&mut self, coordinate: &ComputedIndex) -> String {
        match coordinate {
            ComputedIndex::Checked { index, size, conditions, fault } => {
                let (index, size, used) = (self.expr(index), self.size(size), self.conditions(conditions));
                let [status, number] = [fault.status, fault.number].map(|slot| self.argument(slot));
                format!("checked_index({index}, {size}, {used}, {status}, {number})")
            }
            ComputedIndex::Known(index) => self.expr(index),
            ComputedIndex::Folded { mode, at, size } => {
                let function = match mode {
                    PadMode::Reflect => "reflected",
                    PadMode::Wrap => "wrapped",
                    PadMode::Edge | PadMode::Constant => "clamped",
                };
                format!("{function}({}, {})", self.index(at), self.size(size))
            }
        }
    }

    fn statement(&mut self, statement: &Statement, width: usize) -> String {
        let define = |ty: &str, local: &Local, value: String| match (local.name(), local.holding) {
            (name, Holding::Uniform) => format!("const {ty} {name} = {value}"),
            (name, _) => format!("{ty} {name}[{width}]; EACH({width}) {name}[e] = {value}"),
        };
        match statement {
            Statement::Let(local, expr) => define(computed_type(expr.dtype), local, self.expr(expr)),
            Statement::LetIndex(local, coordinate) => define("Offset", local, self.coordinate(coordinate)),
            Statement::Load(local, address, conditions) => {
                let (name, wanted, address) = (local.name(), self.conditions(conditions), self.address(address));
                match local.holding {
                    Holding::Packed { alignment, .. } => format!("{name}.load<{alignment}>({address}, {wanted})"),
                    Holding::LoadedEach => format!("EACH({width}) {name}[e] = load_if({address}, {wanted})"),
                    _ => format!("{name} = load_if({address}, {wanted})"),
                }
            }
            Statement::Settle(address) => format!("settle({})", self.address(address)),
            Statement::StorePack(address, vector, alignment) => {
                format!("store_pack<{alignment}>({}, {})", self.address(address), vector.name())
            }
            Statement::StoreEach(address, value) => {
                let ty = stored_type(address.pointer.dtype);
                format!("EACH({width}) {} = narrow<{ty}>({})", self.element(address), self.expr(value))
            }
            Statement::Combine(address, binary, value) => {
                let (dtype, at, value) = (address.pointer.dtype, self.address(address), self.operand(value));
                let (ty, combined) = (stored_type(dtype), scalar::apply_binary(*binary, dtype, "a", "b"));
                let combine = format!("[]({ty} a, {ty} b) -> {ty} {{ return {combined}; }}");
                format!("EACH({width}) combine_atomically({at}, ({ty}){value}, {combine})")
            }
            Statement::Output(first, value) => format!("EACH({width}) values[{first} + e] = {}", self.expr(value)),
            Statement::Watch { vector, slot, is_rectified, marks, range } => {
                let (marks, vector) = (self.pointer(*marks), vector.name());
                format!(
                    "peaks.template see<{slot}, {is_rectified}>({{{marks}, {:e}f, {:e}f}}, {vector})",
                    range.start, range.end
                )
            }
            Statement::Measure(vector) => format!("peaks.measure({})", vector.name()),
            Statement::Span(pair, vector) => format!("peaks.see_ends({}, {})", self.pointer(*pair), vector.name()),
        }
    }

    pub fn functor(&mut self, name: &str, functor: &Functor) -> String {
        let Functor { coordinates, width, phases, method } = functor;
        let statements = [&phases.locate, &phases.fetch, &phases.finish];
        let mut text = format!("struct {name} {{\n    Offset {};\n", coordinates.join(", "));
        for statement in statements.into_iter().flatten() {
            if let Statement::Load(local, address, _) = statement {
                let _ = writeln!(text, "    {};", loaded_field(*local, address.pointer.dtype, *width));
            }
        }
        let parameters: String = coordinates.iter().map(|name| format!(", Offset new_{name}")).collect();
        let remember: String = coordinates.iter().map(|name| format!("        {name} = new_{name};\n")).collect();
        let values = |dtype: &DType, count| format!("{} (&values)[{count}]", computed_type(*dtype));
        let (templates, name, more) = match method {
            Method::Evaluate(dtype, count) => ("", "evaluate", format!(", {}", values(dtype, count))),
            Method::Transform(dtype, count) => {
                ("class Raw, ", "transform", format!(", const Raw& raw, {}", values(dtype, count)))
            }
            Method::Store(dtype, count) => ("", "store", format!(", const {}", values(dtype, count))),
            Method::Run => ("", "run", String::new()),
        };
        let last = format!(
            "template <{templates}class Watcher = Peaks<0>> DEVICE void {name}(const Arguments& args{more}, Watcher&& peaks = {{}})"
        );
        let openings = [
            format!("DEVICE void locate(const Arguments& args{parameters}) {{\n{remember}"),
            "DEVICE void fetch(const Arguments& args) {\n".to_owned(),
            format!("{last} {{\n"),
        ];
        for (opening, statements) in openings.into_iter().zip(statements) {
            let _ = write!(text, "    {opening}");
            for statement in statements {
                let _ = writeln!(text, "        {};", self.statement(statement, *width));
            }
            text += "    }\n";
        }
        text + "};\n"
    }

    pub fn chunk_address(&mut self, name: &str, function: &ChunkAddress) -> String {
        let parameters: String = function.coordinates.iter().map(|name| format!("Offset {name}, ")).collect();
        let mut text = format!("static DEVICE const void* {name}(const Arguments& args, {parameters}bool& real) {{\n");
        let (mut address, mut any) = (String::new(), Vec::new());
        for (number, (conditions, here)) in function.choices.iter().enumerate() {
            let _ = writeln!(text, "    const bool in{number} = {};", self.conditions(conditions));
            let here = self.address(here);
            address += &if number + 1 < function.choices.len() { format!("in{number} ? {here} : ") } else { here };
            any.push(format!("in{number}"));
        }
        format!("{text}    real &= {};\n    return {address};\n}}\n", any.join(" | "))
    }
}

fn repeated(name: &str, repeats: usize) -> String {
    if repeats == 1 { format!("{name}[e]") } else { format!("{name}[e / {repeats}]") }
}

fn loaded_field(local: Local, dtype: DType, width: usize) -> String {
    let (name, ty) = (local.name(), stored_type(dtype));
    match local.holding {
        Holding::Packed { repeats, .. } => format!("Pack<{ty}, {}> {name}", width / repeats),
        Holding::LoadedEach => format!("{ty} {name}[{width}]"),
        _ => format!("{ty} {name}"),
    }
}

fn table(tensor: &Tensor, position: &str) -> String {
    let dtype = tensor.dtype();
    let elements = tensor.bytes().chunks(dtype.bytes()).flat_map(|bytes| Tensor::from_bytes(dtype, &[], bytes));
    elements.enumerate().fold(String::new(), |others, (at, element)| match scalar::literal(&element) {
        first if at == 0 => first,
        literal => format!("{position} == {at} ? {literal} : {others}"),
    })
}
