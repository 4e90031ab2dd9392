//! Scans in forms that no shipped model has.

use shardwright_runtime::{Device, Engine};

use super::recurrent::ARCHITECTURE;
use super::splitting::{check_mappings, replicating};
use super::{config, mapping};

const SCANS: &str = r#""model_type": "recurrent", "head_width": 3, "state_size": 5"#;

#[test]
fn rates_that_are_computed_follow_their_heads() {
    for keys in [r#""decays_apart": true"#, r#""attends": true, "taps": 1"#] {
        let mut mappings = [(2, 1), (3, 2), (6, 3)].map(mapping).to_vec();
        mappings.push(replicating((2, 1), &["heads"]));
        check_mappings(&ARCHITECTURE, &format!("{SCANS}, {keys}"), mappings);
    }
}

#[test]
fn a_model_with_state_does_not_draft() {
    let mut options = support::options();
    (options.device, options.drafts) = (Some(Device::Cpu), 2);
    let error = Engine::load(&config(SCANS), &[&ARCHITECTURE], &options)
        .err()
        .unwrap();
    assert!(error.to_string().contains("could not forget"), "{error}");
}
