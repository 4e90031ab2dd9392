//! What dense decoders vary in, on `dense.model`.

use super::splitting::check_mappings;
use super::{dense, distance, logits, mapping};

fn difference(a: &str, b: &str) -> f32 {
    let [a, b] = [a, b].map(|keys| logits(&dense::ARCHITECTURE, keys));
    distance(&a, &b)
}

#[test]
fn every_variation_splits() {
    let keys = r#""hidden_act": "gelu_new", "layer_types": ["sliding", "full", "sliding"],
        "windows": [3], "norm_place": "after", "offset": 2, "turned": 0.5, "transposed": true"#;
    for keys in ["", keys] {
        check_mappings(&dense::ARCHITECTURE, keys, vec![mapping((3, 2))]);
    }
}

#[test]
fn every_variation_changes_the_result() {
    let sliding = r#""layer_types": ["sliding", "full", "full"]"#;
    for (usual, other) in [
        ("", r#""layer_norm_eps": 0.5"#),
        ("", r#""hidden_act": "halve""#),
        ("", r#""norm_place": "after""#),
        ("", r#""offset": 2"#),
        ("", r#""turned": 0.5"#),
        ("", r#""transposed": true"#),
        ("", sliding),
        (sliding, &format!(r#"{sliding}, "windows": [3]"#)),
    ] {
        assert!(difference(usual, other) > 1e-3, "{other}");
    }
}

#[test]
fn a_key_is_read_from_the_first_of_its_places() {
    for same in [
        r#""norm": {"eps": 0.5}"#,
        r#""norm": {"eps": 9}, "layer_norm_eps": 0.5, "eps": 7"#,
    ] {
        assert_eq!(difference(r#""layer_norm_eps": 0.5"#, same), 0.0, "{same}");
    }
}
