//! `Conv2d`, a layer over a grid of tokens.

use super::calls::Argument;
use super::item::{Item, Operand};
use super::layer_calls::EMBED;
use super::{Checker, Outcome};
use crate::ast::Instance;
use crate::fixed::{Kind, Literal};
use crate::graph::{Element, Op};
use crate::model::{AxisId, Contents, Makeup, Place};
use crate::primitive::{Call, Operands, Primitive, Reads, Setting};
use crate::source::Span;

static CONV2D: Primitive = Primitive {
    name: "conv2d",
    operands: Operands::Named(&["x"]),
    result: None,
    reads: Reads::EveryRow,
    effect: None,
    computes: true,
    rule: EMBED.rule,
};

impl Checker<'_> {
    pub(super) fn conv2d_layer(
        &mut self,
        instance: &Instance,
        arguments: Vec<Argument>,
    ) -> Outcome<Contents> {
        let (Some(to), span) = (&instance.to, instance.span) else {
            return self.error(instance.span, "expected `Conv2d[from -> to](size)`");
        };
        let [from, to] = [&instance.axes, to].map(|side| {
            let axes = self
                .product(side)
                .and_then(|axes| self.stored(axes, span))?;
            self.plain(axes, span)
        });
        let given = self.match_arguments(&instance.name, &["size", "bias"], 1, arguments, span)?;
        let [size, bias] = [(0, Kind::Int), (1, Kind::Bool)].map(|(n, kind)| match &given[n] {
            Some(given) => self.fixed(given, &kind),
            None => Ok(Literal::Bool(false).into()),
        });
        Ok(Contents::Conv2d {
            from: from?,
            to: to?,
            size: size?,
            bias: bias?,
        })
    }

    pub(super) fn conv2d(
        &mut self,
        from: &[AxisId],
        to: &[AxisId],
        layer: Place,
        x: &Operand,
        span: Span,
    ) -> Outcome<Item> {
        let value = self.sample_rows(x)?;
        let rows = self.rows_of(value);
        self.sides_of(rows[1], x.span)?;
        self.expect_axes(value, &[&rows, from].concat(), x.span)?;
        let value = self.cast(value, Element::Narrow, x.span)?;
        let call = Call {
            primitive: &CONV2D,
            settings: vec![Setting::Layer(layer)],
        };
        self.weighted(Op::Primitive(call), value, to, span)
    }

    /// The rows and the columns of a grid that each rank holds whole.
    pub fn sides_of(&mut self, grid: AxisId, span: Span) -> Outcome<[AxisId; 2]> {
        self.whole_tokens(grid, span)?;
        match self.makeup(grid) {
            Some(Makeup::Grid(sides)) if let [rows, columns] = sides[..] => Ok([rows, columns]),
            _ => self.error(
                span,
                format!("`{}` is not a grid with two sides", self.model[grid].name),
            ),
        }
    }
}
