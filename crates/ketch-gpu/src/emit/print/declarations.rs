//! Spells a configuration as C++ declarations.

use std::fmt::Write;

use super::code::Printer;
use crate::emit::arguments::{Arguments, Pointer};
use crate::emit::config::{Enumerator, Field, Type};
use crate::emit::scalar::{apply_binary, computed_type, literal, stored_type};
use crate::emit::tree::{Aliased, Combiner, Mapping, Pointers, Predicate, Span, Spans};
use crate::memory::Offsets;

/// The text that a kernel includes as `"config"`: `Arguments`, and then all else that the configuration holds.
pub fn declare(config: &Field, arguments: &mut Arguments, offsets: Offsets) -> String {
    let (mut printer, fields) = (Printer { arguments, offsets }, config.flattened());
    // Arguments get their names first, so that fused code uses those too.
    let constants: String =
        fields.iter().filter_map(|(name, field)| printer.member_of_arguments(name, field)).collect();
    let rest: String = fields
        .iter()
        .filter(|(_, field)| !matches!(field, Field::Size(_) | Field::Pointer(_) | Field::Fault(_)))
        .map(|(name, field)| printer.declaration(name, field))
        .collect();
    let passed: String = arguments.declarations().map(|declaration| format!("    {declaration};\n")).collect();
    format!("struct Arguments {{\n{passed}{constants}}};\n{rest}")
}

impl Printer<'_> {
    /// Names what the launch passes, and gives the declaration of what it need not pass.
    fn member_of_arguments(&mut self, name: &'static str, field: &Field) -> Option<String> {
        match field {
            Field::Size(size) if size.as_fixed().is_some() => {
                return Some(format!("    static constexpr Offset {name} = {};\n", self.size(size)));
            }
            Field::Pointer(Pointer { slot: None, dtype }) => {
                return Some(format!("    static constexpr {}* {name} = nullptr;\n", stored_type(*dtype)));
            }
            Field::Size(size) => self.arguments.add_size(name, size),
            Field::Pointer(Pointer { slot: Some(slot), .. }) => self.arguments.name(*slot, name),
            Field::Fault(fault) => {
                self.arguments.name(fault.status, "fault_status");
                self.arguments.name(fault.number, "fault_number");
            }
            _ => {}
        }
        None
    }

    fn declaration(&mut self, name: &str, field: &Field) -> String {
        let constant = |ty: &str, value: String| format!("static constexpr {ty} {} = {value};\n", name.to_uppercase());
        let function = |ty: &str, parameters: &str, value: String| {
            format!("static DEVICE {ty} {name}({parameters}) {{ return {value}; }}\n")
        };
        let of_args = |ty: &str, value: String| function(ty, "const Arguments& args", value);
        let of_coordinates = |ty: &str, names: &[&str], value: String| {
            let coordinates: String = names.iter().map(|name| format!(", Offset {name}")).collect();
            function(ty, &format!("const Arguments& args{coordinates}"), value)
        };
        match field {
            Field::Count(count) => constant("u32", count.to_string()),
            Field::Flag(flag) => constant("bool", flag.to_string()),
            Field::Enumerator(Enumerator(ty, value)) => constant(ty, format!("{ty}::{value}")),
            Field::Size(size) => of_args("Offset", self.size(size)),
            Field::Pointer(pointer) => of_args(&format!("{}*", stored_type(pointer.dtype)), self.pointer(*pointer)),
            Field::TensorMap(map) => of_args("const TensorMap&", self.argument(map.0)),
            Field::Type(Type::Multiplied(dtype)) if dtype.is_fp8() => format!("typedef e4m3 {};\n", type_name(name)),
            Field::Type(Type::Stored(dtype) | Type::Multiplied(dtype)) => {
                format!("typedef {} {};\n", stored_type(*dtype), type_name(name))
            }
            Field::Type(Type::Computed(dtype)) => format!("typedef {} {};\n", computed_type(*dtype), type_name(name)),
            Field::Functor(functor) => self.functor(&type_name(name), functor),
            Field::AbsentFunctor => format!("typedef Absent {};\n", type_name(name)),
            Field::Number(tensor) => function(computed_type(tensor.dtype()), "", literal(tensor)),
            Field::ChunkAddress(address) => self.chunk_address(name, address),
            Field::Mapping(Mapping(names, index)) => of_coordinates("Offset", names, self.index(index)),
            Field::Predicate(Predicate(names, all)) => of_coordinates("bool", names, self.conditions(all)),
            Field::Pointers(Pointers(all)) => {
                let choices = all
                    .iter()
                    .enumerate()
                    .skip(1)
                    .map(|(number, &each)| format!("number == {number} ? {} : ", self.pointer(each)));
                of_coordinates(
                    &format!("{}*", stored_type(all[0].dtype)),
                    &["number"],
                    choices.collect::<String>() + &self.pointer(all[0]),
                )
            }
            Field::Combiner(Combiner(binary, dtype)) => {
                let ty = computed_type(*dtype);
                function(ty, &format!("{ty} a, {ty} b"), apply_binary(*binary, *dtype, "a", "b"))
            }
            Field::Aliased(Aliased(pairs)) => {
                let equal: Vec<_> = pairs.iter().map(|pair| pair.map(|each| self.pointer(each)).join(" == ")).collect();
                of_args("bool", if equal.is_empty() { "false".to_owned() } else { equal.join(" && ") })
            }
            Field::Spans(Spans(spans)) => {
                let mut text = format!(
                    "template <class Visit> static DEVICE void {name}(const Arguments& args, Visit visit) {{\n"
                );
                for Span { start, count, unless_at } in spans {
                    let start = self.pointer(*start);
                    let condition =
                        unless_at.map_or(String::new(), |other| format!("if ({start} != {}) ", self.pointer(other)));
                    let _ = writeln!(text, "    {condition}visit({start}, {});", self.size(count));
                }
                text + "}\n"
            }
            Field::Struct(config) => {
                let mut text = format!("struct {} {{\n", type_name(name));
                for (name, field) in config.flattened() {
                    for line in self.declaration(name, field).lines() {
                        let _ = writeln!(text, "    {line}");
                    }
                }
                text + "};\n"
            }
            Field::WgmmaColumns(columns) => ketch_device::wgmma_hint(&columns.0),
            Field::Fault(_) | Field::Include(_) | Field::Fields(_) => String::new(),
        }
    }
}

/// `element_a` as `ElementA`.
fn type_name(field: &str) -> String {
    field.split('_').map(|word| word[..1].to_uppercase() + &word[1..]).collect()
}
