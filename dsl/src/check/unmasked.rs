//! Attention among all the tokens of a sample, and rotary positions for tokens with coordinates.

use super::item::Operand;
use super::{Checker, Outcome};
use crate::diagnostic::Diagnostic;
use crate::fixed::{Kind, Literal};
use crate::graph::{Element, Op, Turning, ValueId};
use crate::model::{AxisId, Task};
use crate::source::Span;

impl Checker<'_> {
    /// Keys and values are `[batch, any tokens, kv.., dim]`, and queries may have more axes before `dim`.
    pub(super) fn attend_all(
        &mut self,
        operands: [&Operand; 3],
        scale: Option<&Operand>,
        span: Span,
    ) -> Outcome<ValueId> {
        if self.task == Some(Task::CausalLm) {
            let error = Diagnostic::new(
                span,
                "`attention` sees later tokens, so it is for `diffusion` models",
            );
            return self.fail(error.help("write `causal_attention(q, k, v)`"));
        }
        let scale = scale.map(|given| self.fixed(given, &Kind::Optional(Box::new(Kind::Float))));
        let [q, k, v] = operands.map(|operand| self.heads(operand));
        let (q, k, v) = (q?, k?, v?);
        self.expect_axes(v, &self.ty(k).axes, operands[2].span)?;
        let [queries, keys] = [q, k].map(|value| self.ty(value).axes.split_off(2));
        let (width, kv) = keys.split_last().expect("a row has an axis");
        if !queries
            .strip_suffix(&[*width])
            .is_some_and(|heads| heads.starts_with(kv))
        {
            let message = format!(
                "queries `{}` do not fit keys `{}`",
                self.shape(q),
                self.shape(k)
            );
            let help =
                "for keys that end in `kv, dim`, queries end in `kv, dim` or `kv, group, dim`";
            let error =
                Diagnostic::new(operands[0].span, message).related(operands[1].span, "the keys");
            return self.fail(error.help(help));
        }
        self.operation(
            Op::AttendAll(scale.transpose()?),
            &[q, k, v],
            self.ty(q),
            span,
        )
    }

    pub(super) fn rotate_at(
        &mut self,
        [x, places, widths, theta]: [&Operand; 4],
        interleaved: Option<&Operand>,
        span: Span,
    ) -> Outcome<ValueId> {
        let (value, coordinates) = (self.heads(x), self.floats(places));
        let widths = self.fixed(widths, &Kind::List(Box::new(Kind::Int)));
        let theta = self.fixed(theta, &Kind::Float);
        let interleaved = interleaved.map_or(Ok(Literal::Bool(false).into()), |given| {
            self.fixed(given, &Kind::Bool)
        });
        let (value, coordinates) = (value?, coordinates?);
        let (tokens, found) = (self.ty(value).axes[1], self.ty(coordinates));
        let per_token = found
            .axes
            .strip_prefix(&[AxisId::TOKENS])
            .unwrap_or(&found.axes);
        if !matches!(*per_token, [own, _] if own == tokens) || found.element != Element::Wide {
            let message = format!(
                "expected places `f32[{}, coordinates]`, found `{}`",
                self.model[tokens].name,
                self.shape(coordinates)
            );
            return self.error(places.span, message);
        }
        let turning = Turning {
            widths: widths?,
            theta: theta?,
            interleaved: interleaved?,
        };
        self.operation(
            Op::RotateAt(Box::new(turning)),
            &[value, coordinates],
            self.ty(value),
            span,
        )
    }

    fn heads(&mut self, x: &Operand) -> Outcome<ValueId> {
        let value = self.rows(x)?;
        if self.model.token_axis(&self.ty(value).axes).is_none() {
            let message = format!(
                "expected `batch` and a token axis, found `{}`",
                self.shape(value)
            );
            return self.error(x.span, message);
        }
        Ok(value)
    }
}
