//! Random well-typed models. Their maths is continuous, so rounding cannot change a result by much.

use fastrand::Rng;

/// The axes of a tensor, after `tokens`.
type Axes = Vec<&'static str>;

const HIDDEN: &[&str] = &["hidden"];
const QUERIES: &[&str] = &["kv", "group", "dim"];
const KEYS: &[&str] = &["kv", "dim"];
const SHAPES: [&[&str]; 8] = [
    HIDDEN,
    QUERIES,
    KEYS,
    &["inner"],
    &["inner"],
    &["small"],
    &["small", "inner"],
    &["kv", "group"],
];
const SPLIT: [&str; 3] = ["inner", "kv", "group"];
const FUNCTIONS: [&str; 8] = [
    "silu",
    "gelu",
    "gelu_tanh",
    "tanh",
    "sigmoid",
    "sin",
    "relu",
    "softplus",
];

/// Any config suits it.
pub fn model(seed: u64) -> String {
    let rng = &mut Rng::with_seed(seed);
    let [vocab, hidden, inner, small] = [9..40, 6..40, 5..50, 2..6].map(|sizes| rng.usize(sizes));
    let [kv, group, half_dim] = [2..4, 2..4, 1..5].map(|sizes| rng.usize(sizes));
    let hint = ["", "@shard(tp) "][usize::from(rng.u8(..4) > 0)];
    let tie = ["", " tied to embed"][rng.usize(..2)];
    let [part, decoder, ending] =
        [Role::Part, Role::Decoder, Role::Ending].map(|role| Body::random(rng, role));
    format!(
        r#"model Random: causal_lm for "random"

config {{ rope: Rope }}

axis hidden = {hidden}
axis small = {small}
axis dim = 2 * {half_dim}
axis pairs = {half_dim}
{hint}axis vocab = {vocab}
@shard(tp) axis inner = {inner}
@shard(tp) axis kv = {kv}, group = {group}

block Expert(x: [tokens, hidden]) {{
    layer up: Linear[hidden -> inner]
    layer down: Linear[inner -> hidden](bias: true)
    down(silu(up(x)))
}}

block Bias(score, query, key) {{
    weight table: [small, kv, group]
    score * lookup(table, small, query - key) - 0.1 * position(group) * (query - key)
}}

block Part(index: int)(x: [tokens, hidden]) {{
{part}
}}

block Decoder(index: int)(x, first: [tokens, hidden]) {{
{decoder}
}}

block Ending(index: int)(x: [tokens, hidden]) {{
{ending}
}}

block Random(ids: [tokens]) {{
    layer embed: Embedding[vocab, hidden]
    layer layers: [Decoder(i) for i in 0..3]
    layer ending: Ending(1)
    layer head: Linear[hidden -> vocab]{tie}
    let first = embed(ids)
    let x = first
    @pipeline for decoder in layers {{ x = decoder(x, first) }}
    head(rms_norm(ending(x), hidden, 0.01))
}}
"#
    )
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Part,
    Decoder,
    /// It mixes no tokens, and so runs only on the rows that reach the head.
    Ending,
}

/// A block that is being written.
struct Body<'a> {
    rng: &'a mut Rng,
    role: Role,
    lines: Vec<String>,
    values: Vec<Value>,
}

#[derive(Clone)]
struct Value {
    name: String,
    axes: Axes,
    is_read: bool,
}

impl Body<'_> {
    fn random(rng: &mut Rng, role: Role) -> String {
        let inputs = &["x", "first"][..1 + usize::from(role == Role::Decoder)];
        let input = |name: &&str| Value {
            name: name.to_string(),
            axes: HIDDEN.into(),
            is_read: false,
        };
        let mut body = Body {
            rng,
            role,
            lines: Vec::new(),
            values: inputs.iter().map(input).collect(),
        };
        for _ in 0..body.rng.usize(3..12) {
            body.grow();
        }
        if role == Role::Decoder {
            let (x, part) = (body.with_axes(HIDDEN), body.declare("layer", "Part(index)"));
            body.bind(format!("{part}({x})"), HIDDEN.into());
        }
        let mut terms = Vec::new();
        for value in body.values.clone().iter().filter(|value| !value.is_read) {
            terms.push(body.projected(value, HIDDEN));
        }
        let ending = ["x + ", "0.5 * x + ", ""][body.rng.usize(..3)];
        body.lines.push(format!("{ending}{}", terms.join(" + ")));
        format!("    {}", body.lines.join("\n    "))
    }

    fn grow(&mut self) {
        let value = self.pick(|_| true).expect("there is an input");
        let (x, axes, f) = (&value.name, value.axes.clone(), self.choose(&FUNCTIONS));
        let (some, others): (Axes, Axes) = axes.iter().partition(|_| self.rng.bool());
        let over = some.join(", ");
        let (text, axes) = match self.rng.u8(..19) {
            0..=3 => {
                let to = self.choose(&SHAPES);
                (self.product(&value, to), to.into())
            }
            4 | 5 => {
                let fits =
                    |other: &[&str]| other.iter().eq(axes.iter().filter(|it| other.contains(it)));
                let y = self.pick(fits).expect("it fits itself").name;
                let forms = [
                    format!("{x} + {y}"),
                    format!("0.5 * {x} - {y}"),
                    format!("{x} * tanh({y})"),
                    format!("max({x} - {y}, 0.1)"),
                ];
                (self.choose(&forms), axes)
            }
            6 if !some.is_empty() => {
                let weight = self.declare("weight", &format!("[{over}]"));
                (format!("{x} {} {weight}", self.choose(&["+", "*"])), axes)
            }
            7 if !some.is_empty() => {
                let reduction = self.choose(&["mean", "max"]);
                let text = format!("{reduction}({x}, ({over}))");
                match others.is_empty() {
                    true => (format!("{x} - 0.5 * {text}"), axes),
                    false => (text, others),
                }
            }
            8 if !some.is_empty() => {
                let forms = [
                    format!("rms_norm({x}, ({over}), 0.01)"),
                    format!("layer_norm({x}, ({over}), 0.1)"),
                    format!("softmax({x}, ({over}))"),
                ];
                (self.choose(&forms), axes)
            }
            9 if self.role != Role::Ending => (self.attention(&value), QUERIES.into()),
            10 => (self.joined(&value), HIDDEN.into()),
            11 => {
                let arms = [(); 2].map(|()| self.product(&value, HIDDEN));
                let second = self.choose(&[arms[1].clone(), format!("{f}({})", arms[1])]);
                let text = format!("if index == 1 {{ {} }} else {{ {second} }}", arms[0]);
                (text, HIDDEN.into())
            }
            12 => {
                let (start, to) = (
                    self.projected(&value, HIDDEN),
                    self.declare("layer", "Expert"),
                );
                let y = self.bind(start, HIDDEN.into());
                return self.lines.push(format!(
                    "for i in 0..index {{ {y} = {y} + {to}(tanh({y})) }}"
                ));
            }
            13 => {
                let (x, gates) = (
                    self.projected(&value, HIDDEN),
                    self.product(&value, &["small"]),
                );
                let experts = self.declare("layer", "[Expert; size(small)]");
                let text = format!("route({experts}, {x}, softmax({gates}, small), size(small))");
                (text, HIDDEN.into())
            }
            14 if self.role != Role::Ending => {
                let layer = self.declare("layer", &format!("CausalConv[{}](3)", axes.join(", ")));
                (format!("{layer}({x})"), axes)
            }
            15 if self.role != Role::Ending => (self.delta_rule(&value), QUERIES.into()),
            16 if self.role != Role::Ending => (
                format!("{x} * (1 + 0.1 * (position(tokens) % 3 == 1))"),
                axes,
            ),
            17 if self.role != Role::Ending => {
                let rows = self.projected(&value, &["small", "inner"]);
                (
                    format!("lookup({rows}, small, position(tokens) % 4)"),
                    vec!["inner"],
                )
            }
            _ => (format!("{f}({x})"), axes),
        };
        self.bind(text, axes);
    }

    fn attention(&mut self, value: &Value) -> String {
        let [mut q, mut k] = [self.projected(value, QUERIES), self.with_axes(KEYS)];
        let v = self.with_axes(KEYS);
        if self.rng.bool() {
            let angles = self.choose(&["rope", "pow(100, -position(pairs) / size(pairs))"]);
            [q, k] = [q, k].map(|heads| format!("rotate({heads}, {angles})"));
        }
        let window = self.choose(&["none", "4"]);
        let shaping = match self.rng.u8(..5) {
            0 => "chunk: 3".into(),
            1 => format!("sink: {}", self.declare("weight", "[kv, group]")),
            2 => format!("score: {}", self.declare("layer", "Bias")),
            _ => String::new(),
        };
        format!("causal_attention({q}, {k}, {v}, scale: 0.1, window: {window}, {shaping})")
    }

    fn delta_rule(&mut self, value: &Value) -> String {
        let [v, q, k] = [
            self.projected(value, QUERIES),
            self.with_axes(KEYS),
            self.with_axes(KEYS),
        ];
        let decayed = self.choose(&[QUERIES, &["kv", "group"]]);
        let [decay, beta] = [self.with_axes(decayed), self.with_axes(&["kv", "group"])];
        format!("delta_scan({q}, tanh({k}) / size(dim), {v}, -softplus({decay}), sigmoid({beta}))")
    }

    /// A matmul that is taken apart, and one whose input is put together.
    fn joined(&mut self, value: &Value) -> String {
        let x = self.projected(value, HIDDEN);
        let up = self.declare("layer", "Linear[hidden -> inner | (kv, dim) | inner]");
        self.lines
            .push(format!("let {up}_a, {up}_b, {up}_c = {up}({x})"));
        let down = self.declare("layer", "Linear[(kv, dim) | inner -> hidden](bias: true)");
        format!("{down}({up}_b | sigmoid({up}_a) * {up}_c)")
    }

    fn product(&mut self, from: &Value, to: &[&str]) -> String {
        let split = |axes: &[&str]| SPLIT.into_iter().find(|axis| axes.contains(axis));
        let hint = match (split(&from.axes), split(to)) {
            (Some(_), Some(_)) => "@replicated ",
            (None, None) if self.rng.u8(..4) == 0 => "@shard(tp, out) ",
            _ if self.rng.u8(..8) == 0 => "@replicated ",
            _ => "",
        };
        let (inputs, outputs, bias) = (from.axes.join(", "), to.join(", "), self.rng.bool());
        let kind = format!("Linear[{inputs} -> out: {outputs}](bias: {bias})");
        format!(
            "{}({})",
            self.declare(&format!("{hint}layer"), &kind),
            from.name
        )
    }

    fn projected(&mut self, value: &Value, to: &[&str]) -> String {
        match value.axes == to {
            true => value.name.clone(),
            false => self.product(value, to),
        }
    }

    fn with_axes(&mut self, axes: &[&str]) -> String {
        let alike = self.pick(|other| other == axes);
        let value = alike.or_else(|| self.pick(|_| true));
        self.projected(&value.expect("there is an input"), axes)
    }

    /// Later values are likelier, so that chains grow long.
    fn pick(&mut self, suits: impl Fn(&[&str]) -> bool) -> Option<Value> {
        let mut values = Vec::from_iter(self.values.iter_mut().filter(|value| suits(&value.axes)));
        let places = [(); 2].map(|()| self.rng.choice(0..values.len()));
        let value = &mut values[places[0].max(places[1])?];
        value.is_read = true;
        Some(value.clone())
    }

    fn choose<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())].clone()
    }

    fn declare(&mut self, keyword: &str, kind: &str) -> String {
        let name = format!("w{}", self.lines.len());
        self.lines.push(format!("{keyword} {name}: {kind}"));
        name
    }

    fn bind(&mut self, text: String, axes: Axes) -> String {
        let name = format!("v{}", self.values.len());
        let cast = ["", " as f32"][usize::from(self.rng.u8(..10) == 0)];
        self.lines.push(format!("let {name} = ({text}){cast}"));
        self.values.push(Value {
            name: name.clone(),
            axes,
            is_read: false,
        });
        name
    }
}
