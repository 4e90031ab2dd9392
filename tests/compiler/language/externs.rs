//! `extern` blocks, implemented here and declared in `external.model`.

use shardwright_runtime::generated::{Axis, Linear, Loader, Recorder, Result, Tensor};

use super::splitting::{check_mappings, collectives, replicating};
use super::{distance, engine, logits, mapping};

mod model {
    shardwright::include_model!("../../models/external.model");
}

struct Product(Linear);

type Up = Product;
type Down = Product;
type Whole = Product;

impl Product {
    fn load(at: &Loader, from: &[Axis], to: &[Axis], bias: bool) -> Result<Self> {
        Linear::load(at, from, to, bias).map(Self)
    }

    fn forward(&self, cx: &Recorder, x: Tensor) -> Result<Tensor> {
        cx.linear(x, [&self.0]).map(|[y]| y)
    }
}

struct Faulty(Product);

impl Faulty {
    fn load(at: &Loader, width: &[Axis], other: &[Axis], fault: String) -> Result<Self> {
        let to = if fault == "axes" { other } else { width };
        Product::load(at, width, to, false).map(Self)
    }

    fn forward(&self, cx: &Recorder, x: Tensor) -> Result<Tensor> {
        self.0.forward(cx, x)
    }
}

#[test]
fn every_rule_splits_like_the_layer_that_it_stands_for() {
    let model = &model::ARCHITECTURE;
    assert!(distance(&logits(model, ""), &logits(model, r#""written": true"#)) < 1e-4);
    let uneven = [(2, 1), (5, 3)].map(mapping);
    let replicated = ["inner", "kv"].map(|axis| replicating((3, 1), &[axis]));
    check_mappings(model, "", [uneven, replicated].concat());
    // In each of three layers, the sums share an all-reduce, and `whole` and `kept` each gather.
    assert_eq!(collectives(model, "", mapping((3, 1))), [1 + 3, 2 * 3]);
}

#[test]
fn a_block_that_breaks_its_declaration_is_refused() {
    for (fault, cause) in [
        ("axes", "the result of `Faulty` needs"),
        ("sum", "`Faulty` gives a partial sum"),
    ] {
        let keys = format!(r#""fault": "{fault}""#);
        let error = engine(&model::ARCHITECTURE, &keys, (2, 1)).err();
        let error = error.expect(fault).to_string();
        assert!(error.contains(cause), "{error}");
    }
}
