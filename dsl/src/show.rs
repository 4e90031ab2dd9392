//! Fixed values and places as the author would write them.

use crate::fixed::{Fixed, Literal, Place, Step, Term};
use crate::maths::Math;
use crate::model::Model;

impl Fixed {
    /// The expression in the language's own notation.
    pub fn show(&self, model: &Model) -> String {
        let operand = |n: usize| self.operands[n].show(model);
        let all = || {
            (0..self.operands.len())
                .map(operand)
                .collect::<Vec<_>>()
                .join(", ")
        };
        let tight = |n: usize, precedence| match self.operands[n].precedence() < precedence {
            true => format!("({})", operand(n)),
            false => operand(n),
        };
        match &self.term {
            Term::Literal(Literal::Int(value)) => value.to_string(),
            Term::Literal(Literal::Float(value)) => format!("{value:?}"),
            Term::Literal(Literal::Bool(value)) => value.to_string(),
            Term::Literal(Literal::Text(value)) => format!("{value:?}"),
            Term::Key(key) => model.keys[*key].name.clone(),
            Term::Setting(place) => place.show(model),
            Term::Variable(variable) => model.variables[variable.0].clone(),
            Term::Size(axis) => format!("size({})", model[*axis].name),
            Term::Binary(op) => {
                format!(
                    "{} {} {}",
                    tight(0, op.precedence()),
                    op.symbol(),
                    tight(1, op.precedence() + 1)
                )
            }
            Term::Math(Math::Negate) => format!("-{}", tight(0, u8::MAX)),
            Term::Math(math) => format!("{}({})", math.name(), all()),
            Term::Not => format!("!{}", tight(0, u8::MAX)),
            Term::If => format!(
                "if {} {{ {} }} else {{ {} }}",
                operand(0),
                operand(1),
                operand(2)
            ),
            Term::ToInt => format!("int({})", operand(0)),
            Term::Absent => "none".to_owned(),
            Term::ToFloat | Term::Present | Term::IsPresent | Term::Unwrap => operand(0),
            Term::List => format!("[{}]", all()),
            Term::Item => format!("{}[{}]", operand(0), operand(1)),
            Term::Length => format!("len({})", operand(0)),
            Term::Contains => format!("contains({})", all()),
        }
    }

    fn precedence(&self) -> u8 {
        match self.term {
            Term::Binary(operator) => operator.precedence(),
            Term::ToFloat | Term::Present => self.operands[0].precedence(),
            _ => u8::MAX,
        }
    }
}

impl Place {
    pub fn show(&self, model: &Model) -> String {
        let mut text = self
            .root
            .map(|root| model.variables[root.0].clone())
            .unwrap_or_default();
        for step in &self.steps {
            text += &match step {
                Step::Field(block, field) => format!(".{}", model[*block].fields[*field].name),
                Step::Item(index) => format!("[{}]", index.show(model)),
                Step::Part(part) => format!(".{part}"),
            };
        }
        text.trim_start_matches('.').to_owned()
    }
}
