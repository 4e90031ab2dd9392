//! The program as text, for people and for snapshots.

use std::collections::{BTreeSet, HashMap};
use std::fmt::{self, Display, Formatter};

use shardwright_dsl::graph::{Element, Fusion, Op as Written, Sequence, ValueId};
use shardwright_dsl::model::FunctionId;
use shardwright_dsl::primitive::{Effect, Setting};

use crate::ir::{self, Body, End, Kernel, Op, Program, Sharding, Statement, Step};
use crate::names::Namer;

impl Display for Program<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let mut effects: HashMap<FunctionId, BTreeSet<Effect>> = HashMap::new();
        let mut sections = Vec::new();
        for (&id, function) in &self.functions {
            let mut printer = Printer {
                program: self,
                effects: &effects,
                namer: Namer::values(),
                names: HashMap::new(),
                lines: Vec::new(),
            };
            let parameters = printer.define(&function.body.parameters);
            let own = printer.effects(function.body.walk());
            printer.lines.push(format!(
                "fn {}({parameters}){} {{",
                self.model[function.block].name,
                show_effects(&own)
            ));
            printer.body(&function.body, 1, "return");
            sections.push(printer.lines.join("\n") + "\n}\n");
            effects.insert(id, own);
        }
        sections.extend(self.kernels.iter().map(Kernel::to_string));
        f.write_str(&sections.join("\n"))
    }
}

impl Display for Kernel {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        writeln!(f, "kernel {} {{", self.name)?;
        for (n, step) in self.steps.iter().enumerate() {
            let operands = list(step.operands().iter().map(|operand| format!("%{operand}")));
            match step {
                Step::Input(slot) => writeln!(f, "    %{n} = input {slot}"),
                Step::Scalar(slot) => writeln!(f, "    %{n} = scalar {slot}"),
                Step::Constant(value) => writeln!(f, "    %{n} = {value:?}"),
                Step::Math(math, _) => writeln!(f, "    %{n} = {}({operands})", math.name()),
                Step::Top(_) => writeln!(f, "    %{n} = row_top({operands})"),
                Step::Reduce(reduction, _) => {
                    writeln!(f, "    %{n} = row_{}({operands})", lower_case(reduction))
                }
            }?;
        }
        writeln!(
            f,
            "    return {}\n}}",
            list(
                self.outputs
                    .iter()
                    .map(|(step, storage)| format!("%{step}: {storage:?}"))
            )
        )
    }
}

struct Printer<'a> {
    program: &'a Program<'a>,
    effects: &'a HashMap<FunctionId, BTreeSet<Effect>>,
    namer: Namer,
    names: HashMap<ValueId, String>,
    lines: Vec<String>,
}

impl Printer<'_> {
    fn define(&mut self, values: &[ValueId]) -> String {
        let model = self.program.model;
        list(values.iter().map(|&id| {
            let value = &self.program[id];
            let name = self.namer.name(&value.name);
            self.names.insert(id, name.clone());
            let element = match value.ty.element {
                Element::Narrow => "",
                Element::Wide => "f32",
                Element::TokenId => "id",
                Element::Cache => "cache",
            };
            let sharding = match value.sharding {
                None | Some(Sharding::Replicated) => String::new(),
                Some(Sharding::Partial) => " partial".to_owned(),
                Some(Sharding::Split(split)) => {
                    format!(
                        " split{}",
                        model.show_axes(&self.program.splits[split].axes)
                    )
                }
            };
            format!(
                "{name}: {element}{}{sharding}",
                model.show_axes(&value.ty.axes)
            )
        }))
    }

    fn read(&self, values: &[ValueId]) -> String {
        list(values.iter().map(|value| self.names[value].clone()))
    }

    fn effects(&self, statements: Vec<&Statement>) -> BTreeSet<Effect> {
        let called = statements
            .iter()
            .filter_map(|statement| self.effects.get(&ir::callee(statement)?))
            .flatten()
            .copied();
        called
            .chain(
                statements
                    .iter()
                    .filter_map(|statement| statement.op.effect()),
            )
            .collect()
    }

    fn body(&mut self, body: &Body, depth: usize, ending: &str) {
        let indent = "    ".repeat(depth);
        for statement in &body.statements {
            let inputs = self.read(&statement.inputs);
            let outputs = self.define(&statement.outputs);
            let equals = if outputs.is_empty() { "" } else { " = " };
            let mut line = format!("{indent}{outputs}{equals}{}", self.op(&statement.op));
            if !inputs.is_empty() {
                line += &format!(" ({inputs})");
            }
            line += &show_effects(&self.effects(vec![statement]));
            line += match statement.origin.fusion {
                Fusion::Automatic => "",
                Fusion::Required(..) => " @fuse",
                Fusion::Forbidden(_) => " @nofuse",
            };
            if statement.origin.overlaps {
                line += " @overlap";
            }
            line.extend(
                statement
                    .origin
                    .strategy
                    .map(|name| format!(" @tune({name})")),
            );
            for (n, inner) in statement.bodies.iter().enumerate() {
                let parameters = self.define(&inner.parameters);
                let parameters = if parameters.is_empty() {
                    parameters
                } else {
                    format!(" |{parameters}|")
                };
                self.lines.push(format!(
                    "{line}{} {{{parameters}",
                    if n > 0 { " else" } else { "" }
                ));
                self.body(inner, depth + 1, "yield");
                line = format!("{indent}}}");
            }
            self.lines.push(line);
        }
        if !body.results.is_empty() {
            self.lines
                .push(format!("{indent}{ending} {}", self.read(&body.results)));
        }
    }

    fn op(&self, op: &Op) -> String {
        let model = self.program.model;
        match op {
            Op::Written(op) => self.written(op),
            Op::Stage(lists, index) => format!("stage of {}", lists[*index].show(model)),
            Op::IfStage(End::First) => "if first stage".into(),
            Op::IfStage(End::Last) => "if last stage".into(),
            Op::Linears(layers) => format!(
                "linear {}",
                list(layers.iter().map(|layer| layer.show(model)))
            ),
            Op::RotateAndCache(settings) => self.call("rotate_and_cache", settings),
            Op::Fused(fused) => {
                let mut text = format!(
                    "{}fused {}",
                    if fused.reduces_first { "reduce_" } else { "" },
                    self.program.kernels[fused.kernel].name
                );
                if !fused.over.is_empty() {
                    text += &format!(" over {}", model.show_axes(&fused.over));
                }
                if !fused.scalars.is_empty() {
                    text += &format!(
                        " with {}",
                        list(fused.scalars.iter().map(|scalar| scalar.show(model)))
                    );
                }
                text
            }
            Op::Mix
            | Op::LogitRows
            | Op::Send
            | Op::Receive
            | Op::ZerosLike
            | Op::AllMax
            | Op::AllGather
            | Op::Slice
            | Op::AllReduce => lower_case(op),
        }
    }

    fn written(&self, op: &Written) -> String {
        let model = self.program.model;
        match op {
            Written::Scalar(value) => value.show(model),
            Written::Weight(place) => format!("weight {}", place.show(model)),
            Written::Math(math) => math.name(),
            Written::Reduce(reduction, over) => {
                format!("{} over {}", lower_case(reduction), model.show_axes(over))
            }
            Written::Primitive(call) => self.call(call.primitive.name, &call.settings),
            Written::Extern(place) => format!("extern {}", place.show(model)),
            Written::Linear(place) => format!("linear {}", place.show(model)),
            Written::Route(list, _, picks) => {
                format!("route {} picks: {}", list.show(model), picks.show(model))
            }
            Written::Call(place, _) => format!("call {}", place.show(model)),
            Written::If(condition) => format!("if {}", condition.show(model)),
            Written::For(repeat) => {
                let over = match &repeat.over {
                    Sequence::Layers(layers) => layers.show(model),
                    Sequence::Range(start, end) => {
                        format!("{}..{}", start.show(model), end.show(model))
                    }
                };
                let hint = if repeat.pipeline.is_some() {
                    "@pipeline "
                } else {
                    ""
                };
                format!("{hint}for {} in {over}", model.variables[repeat.variable.0])
            }
            Written::Input(port) => format!("input {}", port.name()),
            Written::Output(port) => format!("output {}", port.name()),
        }
    }

    fn call(&self, name: &str, settings: &[Setting]) -> String {
        let model = self.program.model;
        let shown = settings.iter().filter_map(|setting| {
            Some(match setting {
                Setting::Layer(place) => place.show(model),
                Setting::Value(name, value) => format!("{name}: {}", value.as_ref()?.show(model)),
                Setting::Rope(rope, None) => rope.show(model),
                Setting::Rope(rope, Some(width)) => {
                    format!("{} width: {}", rope.show(model), width.show(model))
                }
                Setting::Tensor(name, index) => format!("{name}: operand {}", (*index)?),
                Setting::Over(axes) => format!("over {}", model.show_axes(axes)),
                Setting::Axis(axis) => format!("along {}", model[*axis].name),
                // The result's type shows them.
                Setting::Held(_) => return None,
            })
        });
        shown.fold(name.to_owned(), |line, setting| format!("{line} {setting}"))
    }
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}

fn lower_case(variant: &impl fmt::Debug) -> String {
    heck::AsSnakeCase(format!("{variant:?}")).to_string()
}

fn show_effects(effects: &BTreeSet<Effect>) -> String {
    effects
        .iter()
        .map(|effect| format!(" !{}", lower_case(effect)))
        .collect()
}
