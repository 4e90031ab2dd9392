//! The skeleton's blocks: one for each kind of list item, and for each group of layers in it.

use super::keys::Keys;
use super::names::{declared, identifier, quoted, type_name, unique};
use super::tree::{Affine, Node};

/// Names that a block of the user's would hide.
const BUILT_IN: [&str; 8] = [
    "CausalConv",
    "Conv2d",
    "GroupNorm",
    "Embedding",
    "LayerNorm",
    "Linear",
    "RmsNorm",
    "Rope",
];
/// A matrix whose name has one of these in it is a table.
const TABLES: [&str; 3] = ["embed", "wte", "wpe"];
/// One whose name has one of these gives the logits.
const HEADS: [&str; 2] = ["head", "out"];

pub struct Blocks<'k> {
    keys: &'k mut Keys,
    is_diffusion: bool,
    /// Square matrices do not show which way round they are, so they go with the others.
    has_transposed: bool,
    text: String,
    block_names: Vec<String>,
    /// The first of each that the root declares, with which its maths can begin.
    table: Option<Table>,
    head: Option<String>,
    list: Option<String>,
}

struct Table {
    name: String,
    vocab: String,
    hidden: String,
}

/// The block being declared.
struct Scope {
    is_root: bool,
    taken: Vec<String>,
}

impl<'k> Blocks<'k> {
    /// The name of the root, and the text of all blocks.
    pub fn write(
        tree: &Node,
        name: &str,
        is_diffusion: bool,
        keys: &'k mut Keys,
    ) -> (String, String) {
        let mut blocks = Self {
            keys,
            is_diffusion,
            has_transposed: tree.has_transposed(),
            text: String::new(),
            block_names: BUILT_IN.map(String::from).to_vec(),
            table: None,
            head: None,
            list: None,
        };
        let name = unique(name.to_owned(), &mut blocks.block_names);
        let mut scope = blocks.scope(true);
        let mut lines = blocks.declarations(tree, &mut scope);
        if is_diffusion {
            blocks.add_entry(&name, lines, &mut scope);
        } else {
            lines.extend(blocks.logits(&mut scope));
            blocks.add(&format!("{name}(ids: [tokens])"), &lines);
        }
        (name, blocks.text)
    }

    /// From the token ids to the logits.
    fn logits(&mut self, scope: &mut Scope) -> Vec<String> {
        let Some(Table {
            name: table,
            vocab,
            hidden,
        }) = &self.table
        else {
            return vec![
                "// No table of token embeddings was found, so the maths has no start.".into(),
            ];
        };
        let mut lines = Vec::new();
        let head = self.head.take().unwrap_or_else(|| {
            let head = unique("lm_head".into(), &mut scope.taken);
            lines.push(format!(
                "layer {head}: Linear[{hidden} -> {vocab}] tied to {table}"
            ));
            head
        });
        lines.push(format!("let x = {table}(ids)"));
        let each = unique("each".into(), &mut scope.taken);
        lines.extend(
            self.list
                .iter()
                .map(|list| format!("@pipeline for {each} in {list} {{ x = {each}(x) }}")),
        );
        lines.push(format!("{head}(x)"));
        lines
    }

    /// Writes a diffusion model's root, whose entry passes its input on.
    fn add_entry(&mut self, name: &str, mut lines: Vec<String>, scope: &mut Scope) {
        let channels = self.keys.size_of("in_channels").unwrap_or(1);
        let channel = self.keys.axis(channels);
        scope.taken.push(channel.clone());
        let image = unique("image".into(), &mut scope.taken);
        let shape = format!("[batch, {image}, {channel}]");
        self.text += &format!("\n@shard(sp) axis {image}\n");
        lines.extend([
            format!("entry forward(hidden_states: {shape}) -> {shape} {{"),
            "    hidden_states // the maths goes here".into(),
            "}".into(),
        ]);
        self.add(name, &lines);
    }

    fn scope(&self, is_root: bool) -> Scope {
        Scope {
            is_root,
            taken: [&self.keys.taken[..], &["ids".into()]].concat(),
        }
    }

    fn add(&mut self, heading: &str, lines: &[String]) {
        let body = String::from_iter(lines.iter().map(|line| format!("    {line}\n")));
        self.text += &format!("\nblock {heading} {{\n{body}}}\n");
    }

    /// Writes a block that passes its input on, and returns its name.
    fn block(&mut self, stored: &str, node: &Node) -> String {
        let name = unique(type_name(stored), &mut self.block_names);
        let mut lines = self.declarations(node, &mut self.scope(false));
        lines.push("x // the maths goes here".into());
        let shape = self
            .keys
            .hidden()
            .filter(|_| !self.is_diffusion)
            .map(|hidden| format!(": [tokens, {hidden}]"));
        self.add(&format!("{name}(x{})", shape.unwrap_or_default()), &lines);
        name
    }

    fn declarations(&mut self, node: &Node, scope: &mut Scope) -> Vec<String> {
        let mut lines = Vec::new();
        for (&stored, child) in &node.children {
            let (list, affine) = (child.list(), child.affine());
            if scope.is_root && child.shape.is_none() && list.is_none() && affine.is_none() {
                lines.push(format!("in {} {{", quoted(stored)));
                lines.extend(
                    self.declarations(child, scope)
                        .iter()
                        .map(|line| format!("    {line}")),
                );
                lines.push("}".into());
                continue;
            }
            let name = unique(identifier(stored), &mut scope.taken);
            let field = declared(&name, stored);
            lines.push(if let Some(shape) = child.shape {
                self.weight(&field, shape)
            } else if let Some(items) = list {
                let (block, count) = (
                    self.block(if scope.is_root { "decoder" } else { stored }, items[0]),
                    self.keys.count(items.len()),
                );
                let odd = items.iter().position(|item| *item != items[0]);
                let remark =
                    odd.map(|index| format!(" // number {index} has other tensors than number 0"));
                self.list = self.list.take().or(scope.is_root.then_some(name));
                format!(
                    "layer {field}: [{block}; {count}]{}",
                    remark.unwrap_or_default()
                )
            } else if let Some(layer) =
                affine.and_then(|affine| self.layer(&name, affine, scope.is_root))
            {
                format!("layer {field}: {layer}")
            } else {
                format!("layer {field}: {}", self.block(stored, child))
            });
        }
        lines
    }

    /// A tensor with no dimension, or one of 1, is most likely a mask or a constant.
    fn weight(&mut self, field: &str, shape: &[usize]) -> String {
        let repeats = (1..shape.len()).any(|at| shape[..at].contains(&shape[at]));
        if shape.is_empty() || repeats || shape.iter().any(|&size| size < 2) {
            return format!("// weight {field}: {shape:?}");
        }
        let axes = Vec::from_iter(shape.iter().map(|&size| self.keys.axis(size)));
        format!("weight {field}: [{}]", axes.join(", "))
    }

    fn layer(
        &mut self,
        name: &str,
        Affine { weight, bias }: Affine,
        is_root: bool,
    ) -> Option<String> {
        let is_named = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        let (rows, columns) = match *weight {
            [width] => {
                let norm = if bias.is_some() {
                    "LayerNorm"
                } else {
                    "RmsNorm"
                };
                return Some(format!(
                    "{norm}[{}]({})",
                    self.keys.axis(width),
                    self.keys.eps()
                ));
            }
            [channels, 1, taps] if channels > 1 => {
                let bias = if bias.is_some() { ", bias: true" } else { "" };
                return Some(format!(
                    "CausalConv[{}]({taps}{bias})",
                    self.keys.axis(channels)
                ));
            }
            [rows, columns] => (rows, columns),
            _ => return None,
        };
        let has_vocab = is_root
            && !self.is_diffusion
            && self.keys.size_of("vocab").is_none_or(|size| size == rows);
        let is_head = has_vocab && is_named(&HEADS);
        let is_table = (is_named(&TABLES) || name.ends_with("shared"))
            && !is_head
            && !self.is_diffusion
            && bias.is_none();
        let first = if is_head || is_table {
            self.keys.rows(rows)
        } else {
            self.keys.axis(rows)
        };
        let second = self.keys.axis(columns);
        if is_table && first != second {
            if has_vocab && self.table.is_none() {
                self.table = Some(Table {
                    name: name.into(),
                    vocab: first.clone(),
                    hidden: second.clone(),
                });
            }
            return Some(format!("Embedding[{first}, {second}]"));
        }
        if is_head {
            self.head.get_or_insert(name.into());
        }
        let transposed = bias == Some(&[columns]) && (rows != columns || self.has_transposed);
        let (from, to) = if transposed {
            (first, second)
        } else {
            (second, first)
        };
        let label = if from == to { "out: " } else { "" };
        let settings = match (bias, transposed) {
            (None, _) => "",
            (Some(_), false) => "(bias: true)",
            (Some(_), true) => "(bias: true, transposed: true)",
        };
        Some(format!("Linear[{from} -> {label}{to}]{settings}"))
    }
}
