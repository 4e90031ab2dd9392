//! A region as a kernel and a call of it. Regions with the same maths share one kernel.

use std::collections::HashMap;

use heck::ToSnakeCase;
use shardwright_dsl::Model;
use shardwright_dsl::fixed::{Fixed, Literal, Term};
use shardwright_dsl::graph::{Element, Math, Op as Written, Reduction, ValueId};

use super::groups::Groups;
use super::regions::Region;
use crate::ir::{self, Body, Fused, Kernel, Op, Program, Statement, Step, Storage};
use crate::lower::last_name;

/// How many of its operations a kernel is named after.
const WORDS_IN_NAME: usize = 4;

#[derive(Default)]
struct Builder {
    steps: Vec<Step>,
    names: Vec<String>,
    step_of: HashMap<ValueId, usize>,
    inputs: Vec<ValueId>,
    scalars: Vec<Fixed>,
    /// For each partial sum, the indices of the inputs that are its terms.
    terms: HashMap<ValueId, Vec<usize>>,
}

pub fn call(program: &mut Program, body: &Body, groups: &Groups, members: &[usize]) -> Statement {
    let Region {
        space,
        over,
        reduces_first,
        ..
    } = Region::of(program, body, members);
    let (space, over) = (space.to_vec(), over.to_vec());
    let mut parts: Vec<_> = members.iter().map(|&n| &body.statements[n]).collect();
    parts.sort_by_key(|part| part.op != Op::AllReduce);

    let mut builder = Builder::default();
    let (mut outputs, mut stored, mut layers) = (Vec::new(), Vec::new(), Vec::new());
    for part in &parts {
        let operand =
            |&input: &ValueId| match groups.producer(input).map(|n| &body.statements[n].op) {
                Some(Op::Written(Written::Scalar(value))) => builder.scalar(program.model, value),
                _ => builder.tensor(program, input),
            };
        let operands: Vec<_> = part.inputs.iter().map(operand).collect();
        let value = part.outputs[0];
        let step = match part.op {
            Op::Written(Written::Reduce(Reduction::Top, _)) => {
                builder.push(Step::Top([operands[0], operands[1]]), &program[value].name)
            }
            Op::Written(Written::Reduce(reduction, _)) => {
                builder.push(Step::Reduce(reduction, operands[0]), &program[value].name)
            }
            Op::Written(Written::Math(math)) if math != Math::Cast => {
                builder.push(Step::Math(math, operands), &program[value].name)
            }
            // A kernel computes in f32 throughout, and the all-reduce is done before it starts.
            _ => operands[0],
        };
        builder.step_of.insert(value, step);
        if program[value].is_partial() {
            let terms = part
                .inputs
                .iter()
                .filter_map(|input| builder.terms.get(input));
            builder
                .terms
                .insert(value, terms.flatten().copied().collect());
        }
        if groups.escapes(value, members) {
            // A square on its way to a statistic would overflow f16.
            let readers = groups
                .readers(value)
                .iter()
                .map(|&n| &body.statements[n].op);
            let feeds_statistic = !body.results.contains(&value) && { readers }
                .all(|op| matches!(op, Op::Written(Written::Reduce(..))));
            let ty = &mut program.values[value.0].ty;
            if feeds_statistic {
                ty.element = Element::Wide;
            }
            layers.extend(part.origin.ends.clone().map(|layer| (outputs.len(), layer)));
            outputs.push(value);
            stored.push((
                step,
                match ty.element {
                    _ if ty.axes != space => Storage::PerRow,
                    Element::Wide => Storage::WideElement,
                    _ => Storage::Element,
                },
            ));
        }
    }

    let span = parts[parts.len() - 1].origin.span;
    let Builder {
        steps,
        names,
        inputs,
        scalars,
        mut terms,
        ..
    } = builder;
    let terms = outputs
        .iter()
        .map(|output| terms.remove(output).unwrap_or_default());
    let stays_apart = parts.iter().any(|part| !part.origin.fusion.is_allowed());
    let same = program.kernels.iter().position(|other| {
        (&other.steps, &other.outputs, other.stays_apart) == (&steps, &stored, stays_apart)
    });
    let kernel = same.unwrap_or_else(|| {
        program.kernels.push(Kernel {
            name: name(&parts),
            span,
            steps,
            names,
            is_gelu: super::gelu::is_gelu(body, groups, members),
            stays_apart,
            outputs: stored,
        });
        program.kernels.len() - 1
    });
    let mut call = ir::statement(
        Op::Fused(Fused {
            layers,
            kernel,
            over,
            scalars,
            reduces_first,
            terms: terms.collect(),
        }),
        &inputs,
        &outputs,
        span,
    );
    call.origin.overlaps = parts.iter().any(|part| part.origin.overlaps);
    call
}

impl Builder {
    fn push(&mut self, step: Step, name: &str) -> usize {
        self.steps.push(step);
        self.names.push(name.to_owned());
        self.steps.len() - 1
    }

    fn tensor(&mut self, program: &Program, value: ValueId) -> usize {
        if let Some(&step) = self.step_of.get(&value) {
            return step;
        }
        let step = self.push(Step::Input(self.inputs.len()), &program[value].name);
        if program[value].is_partial() {
            self.terms.insert(value, vec![self.inputs.len()]);
        }
        self.inputs.push(value);
        self.step_of.insert(value, step);
        step
    }

    fn scalar(&mut self, model: &Model, value: &Fixed) -> usize {
        if let Term::Literal(Literal::Float(constant)) = value.term {
            return self.push(Step::Constant(constant as f32), "constant");
        }
        let slot = self
            .scalars
            .iter()
            .position(|other| other == value)
            .unwrap_or_else(|| {
                self.scalars.push(value.clone());
                self.scalars.len() - 1
            });
        let known = self
            .steps
            .iter()
            .position(|step| *step == Step::Scalar(slot));
        known.unwrap_or_else(|| self.push(Step::Scalar(slot), &scalar_name(model, value)))
    }
}

fn scalar_name(model: &Model, value: &Fixed) -> String {
    match &value.term {
        Term::Key(key) => model.keys[*key].name.clone(),
        Term::Setting(place) => last_name(model, place),
        Term::Size(_) => "size".into(),
        Term::ToFloat | Term::Unwrap => scalar_name(model, &value.operands[0]),
        _ => "scalar".into(),
    }
}

/// Such as `add_rms_norm`: the calls that were inlined, and the operations outside them.
fn name(parts: &[&Statement]) -> String {
    let mut words: Vec<String> = Vec::new();
    for part in parts {
        let word = match (&part.origin.inlined, &part.op) {
            (Some(inlined), _) => inlined.to_snake_case(),
            (_, Op::Written(Written::Math(math))) => math.name(),
            (_, Op::Written(Written::Reduce(reduction, _))) => {
                format!("{reduction:?}").to_snake_case()
            }
            _ => continue,
        };
        if !words.contains(&word) && words.len() < WORDS_IN_NAME {
            words.push(word);
        }
    }
    words.join("_")
}
