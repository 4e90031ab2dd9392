//! Each kernel as CUDA C++ and as its twin in Rust. One plan drives both, so they cannot differ.
//!
//! A kernel makes a pass over its row for each level of reduction. A pass recomputes the element
//! values that it needs, since only row values outlive it.

use proc_macro2::TokenStream;
use quote::quote;
use shardwright_dsl::graph::{Math, Reduction};

use super::fixed::tokens;
use super::{Emitter, ident, layout};
use crate::ir::{Kernel, Step, Storage};
use crate::names::Namer;

/// An expression deeper than this is broken up with a variable.
const DEPTH: usize = 6;

// Precedences, which the two languages share.
const LOOSEST: u8 = 0;
const SUM: u8 = 1;
const PRODUCT: u8 = 2;
const PREFIX: u8 = 3;
const ATOM: u8 = 4;

#[derive(Clone, Copy, PartialEq)]
enum Language {
    Cuda,
    Rust,
}

impl Emitter<'_> {
    pub(super) fn kernels(&self) -> Option<TokenStream> {
        let kernels = self
            .program
            .kernels
            .iter()
            .zip(&self.kernels)
            .map(|(kernel, name)| {
                let plan = Plan::new(kernel);
                let (constant, function) = (ident(&name.to_uppercase()), ident(name));
                let origin = self.model.sources.cite(kernel.span);
                let Kernel {
                    is_gelu,
                    stays_apart,
                    ..
                } = kernel;
                let outputs = kernel
                    .outputs
                    .iter()
                    .map(|(_, storage)| ident(&format!("{storage:?}")));
                let lines = plan
                    .lines(Language::Cuda)
                    .into_iter()
                    .map(|line| format!("            {line}\n"));
                let cuda = tokens(&format!("r\"\n{}        \"", String::from_iter(lines)));
                let (rust, gap) = (
                    tokens(&plan.lines(Language::Rust).join("\n")),
                    layout::blank_line(),
                );
                quote! {
                    #gap
                    pub static #constant: Kernel = Kernel {
                        name: #name,
                        origin: #origin,
                        outputs: &[#(Output::#outputs),*],
                        cuda: #cuda,
                        cpu: #function,
                        is_gelu: #is_gelu,
                        stays_apart: #stays_apart,
                    };
                    #gap
                    fn #function(row: &mut Row) { #rust }
                }
            });
        let steps = || self.program.kernels.iter().flat_map(|kernel| &kernel.steps);
        let imported = RUNTIME_MATHS
            .into_iter()
            .filter(|&math| {
                steps().any(|step| matches!(step, Step::Math(used, _) if *used == math))
            })
            .map(|math| ident(&math.name()));
        (!self.kernels.is_empty()).then(|| {
            quote! {
                /// Each fused region, for the GPU and for the CPU. The maths is as the author wrote it.
                #[allow(
                        clippy::approx_constant, clippy::eq_op, clippy::manual_clamp,
                        clippy::let_and_return, clippy::manual_memcpy, clippy::needless_range_loop, clippy::neg_multiply
                    )]
                mod kernels {
                    use super::{Kernel, Output, Row, #(#imported),*};
                    #(#kernels)*
                }
            }
        })
    }
}

struct Plan<'a> {
    kernel: &'a Kernel,
    /// For each step, how many passes must end before it can be computed.
    levels: Vec<usize>,
    /// Whether each step differs along the row.
    varies: Vec<bool>,
    /// The variable of each step that has one.
    names: Vec<Option<String>>,
    /// The Rust variables of the outputs.
    outputs: Vec<String>,
}

impl<'a> Plan<'a> {
    fn new(kernel: &'a Kernel) -> Self {
        let steps = &kernel.steps;
        let (mut levels, mut varies) = (Vec::<usize>::new(), Vec::<bool>::new());
        let mut uses = vec![0; steps.len()];
        for step in steps {
            let reduces = matches!(step, Step::Reduce(..));
            let operands = || step.operands().iter().copied();
            let takes_pass = reduces || matches!(step, Step::Top(_));
            levels.push(operands().map(|n| levels[n]).max().unwrap_or(0) + usize::from(takes_pass));
            let varying =
                matches!(step, Step::Input(_)) || !reduces && operands().any(|n| varies[n]);
            // A row value is used by every element, so it is worked out before the pass.
            operands().for_each(|n| uses[n] += if varying && !varies[n] { 2 } else { 1 });
            varies.push(varying);
        }
        kernel.outputs.iter().for_each(|&(n, _)| uses[n] += 1);

        let mut namer = Namer::kernel_values();
        let (mut names, mut depths) = (Vec::new(), Vec::<usize>::new());
        for (n, step) in steps.iter().enumerate() {
            let depth = step
                .operands()
                .iter()
                .map(|&operand| depths[operand])
                .max()
                .unwrap_or(0)
                + 1;
            let is_named = match step {
                Step::Constant(_) => false,
                Step::Math(..) => uses[n] > 1 || depth > DEPTH,
                _ => true,
            };
            names.push(is_named.then(|| namer.name(&kernel.names[n])));
            depths.push(if is_named { 0 } else { depth });
        }
        let outputs = kernel
            .outputs
            .iter()
            .map(|&(n, _)| namer.name(&format!("{}_out", kernel.names[n])))
            .collect();
        Plan {
            kernel,
            levels,
            varies,
            names,
            outputs,
        }
    }

    fn lines(&self, language: Language) -> Vec<String> {
        let steps = &self.kernel.steps;
        let named = |wanted: fn(&Step) -> bool| {
            let matching = steps
                .iter()
                .zip(&self.names)
                .filter(move |(step, _)| wanted(step));
            Vec::from_iter(matching.filter_map(|(_, name)| name.as_deref()))
        };
        let (inputs, scalars) = (
            named(|step| matches!(step, Step::Input(_))),
            named(|step| matches!(step, Step::Scalar(_))),
        );
        let mut lines = match language {
            Language::Cuda => scalars
                .iter()
                .enumerate()
                .map(|(slot, name)| format!("float {name} = row.scalar({slot});"))
                .collect(),
            Language::Rust => vec![
                "let width = row.width();".to_owned(),
                format!(
                    "let ([{}], [{}], [{}]) = row.unpack();",
                    inputs.join(", "),
                    scalars.join(", "),
                    self.outputs.join(", ")
                ),
            ],
        };
        for level in 0..=self.levels.iter().copied().max().unwrap_or(0) {
            let row_values = (0..steps.len()).filter(|&n| {
                self.levels[n] == level && !self.varies[n] && matches!(steps[n], Step::Math(..))
            });
            lines.extend(row_values.filter_map(|n| self.definition(n, language)));
            self.pass(level, language, &mut lines);
            self.choose_tops(level + 1, language, &mut lines);
        }
        lines
    }

    /// Writes the outputs of this level, and computes the reductions of the next.
    fn pass(&self, level: usize, language: Language, lines: &mut Vec<String>) {
        let Kernel { steps, outputs, .. } = self.kernel;
        let cuda = language == Language::Cuda;
        let (mut inside, mut after) = (Vec::new(), Vec::new());
        let mut needed = vec![false; steps.len()];
        for (slot, &(n, storage)) in outputs.iter().enumerate() {
            if storage != Storage::PerRow && self.levels[n] == level {
                needed[n] = true;
                let (value, out) = (self.operand(n, LOOSEST, language), &self.outputs[slot]);
                inside.push(if cuda {
                    format!("at.out({slot}, {value});")
                } else {
                    format!("{out}[i] = {value};")
                });
            }
        }
        for (n, step) in steps
            .iter()
            .enumerate()
            .filter(|&(n, _)| self.levels[n] == level + 1)
        {
            let &Step::Reduce(reduction, operand) = step else {
                continue;
            };
            needed[operand] = true;
            let (name, value) = (
                self.operand(n, LOOSEST, language),
                self.operand(operand, LOOSEST, language),
            );
            let (start, update, finish) = match reduction {
                Reduction::Sum => (0.0, format!("{name} += {value};"), "sum"),
                Reduction::Top => unreachable!("it has a step of its own"),
                Reduction::Max => (
                    f32::NEG_INFINITY,
                    format!(
                        "{name} = {}({name}, {value});",
                        function(Math::Max, language)
                    ),
                    "max",
                ),
            };
            lines.push(format!(
                "{} {name} = {};",
                if cuda { "float" } else { "let mut" },
                constant(start, language)
            ));
            inside.push(update);
            after.extend(cuda.then(|| format!("{name} = row.{finish}({name});")));
            for slot in (0..outputs.len()).filter(|&slot| outputs[slot].0 == n) {
                after.push(if cuda {
                    format!("row.put({slot}, {name});")
                } else {
                    format!("{}[0] = {name};", self.outputs[slot])
                });
            }
        }
        if inside.is_empty() {
            return;
        }
        let definitions = self.element_definitions(needed, language);
        lines.push(
            if cuda {
                "row.each([&](auto at) {"
            } else {
                "for i in 0..width {"
            }
            .to_owned(),
        );
        lines.extend(definitions.chain(inside).map(|line| format!("    {line}")));
        lines.push(if cuda { "});" } else { "}" }.to_owned());
        lines.append(&mut after);
    }

    /// Ranks the row for each `top` of this level.
    fn choose_tops(&self, level: usize, language: Language, lines: &mut Vec<String>) {
        let steps = &self.kernel.steps;
        for n in (0..steps.len()).filter(|&n| self.levels[n] == level) {
            let (&Step::Top(operands), Some(name)) = (&steps[n], &self.names[n]) else {
                continue;
            };
            let [value, count] = operands.map(|operand| self.operand(operand, LOOSEST, language));
            let (first, last) = match language {
                Language::Cuda => (
                    format!("auto {name} = row.top({count}, [&](auto at) {{"),
                    format!("return {value};"),
                ),
                Language::Rust => (format!("let {name} = row.top({count}, |i| {{"), value),
            };
            let needed = Vec::from_iter((0..steps.len()).map(|n| n == operands[0]));
            let inside = self.element_definitions(needed, language).chain([last]);
            lines.push(first);
            lines.extend(inside.map(|line| format!("    {line}")));
            lines.push("});".to_owned());
        }
    }

    /// The variables that one element needs for these steps.
    fn element_definitions(
        &self,
        mut needed: Vec<bool>,
        language: Language,
    ) -> impl Iterator<Item = String> {
        let steps = &self.kernel.steps;
        for n in (0..steps.len()).rev() {
            if let Step::Math(_, operands) = &steps[n]
                && needed[n]
                && self.varies[n]
            {
                operands.iter().for_each(|&operand| needed[operand] = true);
            }
        }
        (0..steps.len())
            .filter(move |&n| needed[n] && self.varies[n])
            .filter_map(move |n| self.definition(n, language))
    }

    fn definition(&self, n: usize, language: Language) -> Option<String> {
        let name = self.names[n].as_ref()?;
        match (&self.kernel.steps[n], language) {
            (Step::Input(slot), Language::Cuda) => Some(format!("float {name} = at.in({slot});")),
            (Step::Math(math, operands), Language::Cuda) => Some(format!(
                "float {name} = {};",
                self.math(*math, operands, language).0
            )),
            (Step::Math(math, operands), Language::Rust) => Some(format!(
                "let {name} = {};",
                self.math(*math, operands, language).0
            )),
            _ => None,
        }
    }

    /// In parentheses, if it binds less tightly than `precedence`.
    fn operand(&self, n: usize, precedence: u8, language: Language) -> String {
        let (text, own) = match (&self.kernel.steps[n], &self.names[n]) {
            (Step::Input(_) | Step::Top(_), Some(name)) if language == Language::Rust => {
                (format!("{name}[i]"), ATOM)
            }
            (Step::Top(_), Some(name)) => (format!("{name}(at)"), ATOM),
            (_, Some(name)) => (name.clone(), ATOM),
            (Step::Constant(value), _) => (
                constant(*value, language),
                if value.is_sign_negative() {
                    PREFIX
                } else {
                    ATOM
                },
            ),
            (Step::Math(math, operands), _) => self.math(*math, operands, language),
            (step, None) => unreachable!("{step:?} has a name"),
        };
        if own < precedence {
            format!("({text})")
        } else {
            text
        }
    }

    /// Only a divisor for each element takes time, and a last bit can matter where maths has steps.
    fn may_divide_roughly(&self, divisor: usize) -> bool {
        use Math::{Floor, Less, LessOrEqual, Where};
        let jumps = |step: &Step| {
            matches!(
                step,
                Step::Math(Floor | Less | LessOrEqual | Where, _) | Step::Top(_)
            )
        };
        self.varies[divisor] && !self.kernel.steps.iter().any(jumps)
    }

    fn math(&self, math: Math, operands: &[usize], language: Language) -> (String, u8) {
        let operand = |n: usize, precedence| self.operand(operands[n], precedence, language);
        let infix = |symbol, precedence| {
            (
                format!(
                    "{} {symbol} {}",
                    operand(0, precedence),
                    operand(1, precedence + 1)
                ),
                precedence,
            )
        };
        let choose = |condition: String, a: String, b: String| match language {
            Language::Cuda => (format!("{condition} ? {a} : {b}"), LOOSEST),
            Language::Rust => (format!("if {condition} {{ {a} }} else {{ {b} }}"), LOOSEST),
        };
        let compare = |symbol| {
            choose(
                format!("{} {symbol} {}", operand(0, SUM), operand(1, SUM)),
                constant(1.0, language),
                constant(0.0, language),
            )
        };
        match math {
            Math::Add => infix("+", SUM),
            Math::Subtract => infix("-", SUM),
            Math::Multiply => infix("*", PRODUCT),
            Math::Divide if language == Language::Cuda && self.may_divide_roughly(operands[1]) => (
                format!("divide({}, {})", operand(0, LOOSEST), operand(1, LOOSEST)),
                ATOM,
            ),
            Math::Divide => infix("/", PRODUCT),
            Math::Negate => (format!("-{}", operand(0, ATOM)), PREFIX),
            Math::Less => compare("<"),
            Math::LessOrEqual => compare("<="),
            Math::Where => choose(
                format!("{} != {}", operand(0, SUM), constant(0.0, language)),
                operand(1, LOOSEST),
                operand(2, LOOSEST),
            ),
            Math::Rsqrt if language == Language::Rust => {
                (format!("f32::sqrt({}).recip()", operand(0, LOOSEST)), ATOM)
            }
            _ => {
                let arguments: Vec<_> = (0..operands.len()).map(|n| operand(n, LOOSEST)).collect();
                (
                    format!("{}({})", function(math, language), arguments.join(", ")),
                    ATOM,
                )
            }
        }
    }
}

/// The runtime supplies these: `f32` has no `erf`, and its `exp` does not vectorise.
const RUNTIME_MATHS: [Math; 2] = [Math::Erf, Math::Exp];

/// The name of the method of `f32` and `f64`.
pub fn rust_function(math: Math) -> String {
    match math {
        Math::Log => "ln".into(),
        Math::Pow => "powf".into(),
        _ => math.name(),
    }
}

fn function(math: Math, language: Language) -> String {
    match (math, language) {
        (Math::Abs | Math::Max | Math::Min, Language::Cuda) => format!("f{}f", math.name()),
        (_, Language::Cuda) => format!("{}f", math.name()),
        (_, Language::Rust) if RUNTIME_MATHS.contains(&math) => math.name(),
        (_, Language::Rust) => format!("f32::{}", rust_function(math)),
    }
}

fn constant(value: f32, language: Language) -> String {
    match language {
        Language::Cuda if value.is_finite() => format!("{value:?}f"),
        Language::Cuda => format!("{value:?}").replace("inf", "infinity()"),
        Language::Rust => format!("{value:?}").replace("inf", "f32::INFINITY"),
    }
}
