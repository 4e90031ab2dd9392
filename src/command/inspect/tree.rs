//! Tensors, by the segments of their names.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

const MOST_SEGMENTS: usize = 16;

#[derive(Default, PartialEq)]
pub struct Node<'a> {
    pub shape: Option<&'a [usize]>,
    pub children: BTreeMap<&'a str, Node<'a>>,
}

/// A node with a `weight`, perhaps a `bias`, and nothing else.
#[derive(Clone, Copy)]
pub struct Affine<'a> {
    pub weight: &'a [usize],
    pub bias: Option<&'a [usize]>,
}

impl<'a> Node<'a> {
    pub fn of(tensors: impl Iterator<Item = (&'a str, &'a [usize])>) -> Result<Self> {
        let mut root = Self::default();
        for (name, shape) in tensors {
            let segments = name.split('.');
            ensure!(
                segments.clone().count() <= MOST_SEGMENTS,
                "the tensor {name:?} has more than {MOST_SEGMENTS} segments in its name"
            );
            let leaf = segments.fold(&mut root, |node, name| {
                node.children.entry(name).or_default()
            });
            leaf.shape = Some(shape);
        }
        Ok(root)
    }

    pub fn affine(&self) -> Option<Affine<'a>> {
        let shape = |name| self.children.get(name).and_then(|child| child.shape);
        let (weight, bias) = (shape("weight")?, shape("bias"));
        (self.children.len() == 1 + bias.iter().len()).then_some(Affine { weight, bias })
    }

    /// Its children, if they are numbered from 0 and are not single layers of differing shapes.
    pub fn list(&self) -> Option<Vec<&Self>> {
        let items = (0..self.children.len()).map(|index| self.children.get(&*index.to_string()));
        let items: Vec<_> = items.collect::<Option<_>>()?;
        let is_block = |item: &&Self| item.shape.is_none() && item.affine().is_none();
        items.first().is_some_and(is_block).then_some(items)
    }

    /// Whether a bias shows that some matrix is stored as `[from, to]`.
    pub fn has_transposed(&self) -> bool {
        match self.affine() {
            Some(Affine {
                weight: &[rows, columns],
                bias: Some(&[outputs]),
            }) => outputs == columns && outputs != rows,
            _ => self.children.values().any(Self::has_transposed),
        }
    }
}
