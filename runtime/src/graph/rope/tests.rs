use super::*;

fn read(entries: &str) -> Result<Rope> {
    ConfigFile::parse("config.json".as_ref(), &format!("{{{entries}}}"))?.require("rope")
}

/// The expected values are those of `LlamaRotaryEmbedding` in transformers 5.27.
#[track_caller]
fn check(parameters: &str, frequencies: [f32; 12], magnitude: f32) {
    let rope = read(&format!(r#""rope_parameters": {{{parameters}}}"#)).unwrap();
    let actual = rope.frequencies(24);
    // `powf` may differ in the last bit between maths libraries.
    let close = |(a, b): (&f32, f32)| a.to_bits().abs_diff(b.to_bits()) <= 1;
    assert_eq!(actual.len(), 12);
    assert!(actual.iter().zip(frequencies).all(close), "{actual:?}");
    assert_eq!(rope.magnitude(), magnitude);
}

#[test]
fn a_partial_rotation_needs_the_model_to_give_its_width() {
    let rope = read(r#""partial_rotary_factor": 0.5"#).unwrap();
    assert!(
        rope.rotary_width(8)
            .unwrap_err()
            .to_string()
            .contains("no `width`")
    );
    assert_eq!(rope.over(4).rotary_width(8).unwrap(), 4);
    assert!(
        [3, 10, -2]
            .iter()
            .all(|&width| rope.over(width).rotary_width(8).is_err())
    );
}

#[test]
    #[rustfmt::skip]
    fn every_kind_matches_transformers() {
        check(
            r#""rope_type": "default", "rope_theta": 5000"#,
            [1.0, 0.49175918, 0.2418271, 0.11892071, 0.058480352, 0.028758254, 0.014142136,
             0.0069545265, 0.0034199513, 0.0016817928, 0.00082703726, 0.00040670307],
            1.0,
        );
        check(
            r#""rope_type": "linear", "rope_theta": 5000, "factor": 3"#,
            [0.33333334, 0.16391973, 0.08060903, 0.039640237, 0.019493451, 0.009586085,
             0.004714045, 0.0023181755, 0.0011399838, 0.0005605976, 0.00027567908, 0.0001355677],
            1.0,
        );
        check(
            r#""rope_type": "llama3", "rope_theta": 500000, "factor": 8, "low_freq_factor": 1,
               "high_freq_factor": 4, "original_max_position_embeddings": 8192"#,
            [1.0, 0.33503163, 0.11224619, 0.03760603, 0.012599208, 0.004221135, 0.000524846,
             5.92258e-05, 1.9842508e-05, 6.6478697e-06, 2.2272475e-06, 7.4619794e-07],
            1.0,
        );
        check(
            r#""rope_type": "yarn", "factor": 40, "original_max_position_embeddings": 4096"#,
            [1.0, 0.4641589, 0.21544345, 0.1, 0.0388733, 0.014542434, 0.0051249997,
             0.0016245564, 0.00040395648, 2.5e-05, 1.1603974e-05, 5.3860854e-06],
            1.3688879,
        );
        check(
            r#""rope_type": "yarn", "factor": 40, "original_max_position_embeddings": 4096,
               "mscale": 1, "mscale_all_dim": 0.5, "beta_fast": 16, "beta_slow": 2,
               "truncate": false"#,
            [1.0, 0.4641589, 0.21544345, 0.1, 0.046415884, 0.020227687, 0.005790104,
             0.0010171343, 5.3860855e-05, 2.5e-05, 1.1603974e-05, 5.3860854e-06],
            1.155722,
        );
    }

#[test]
fn all_spellings_agree() {
    let expected = (500.0, Scaling::Linear { factor: 2.0 });
    for entries in [
        r#""rope_parameters": {"rope_theta": 500, "rope_type": "linear", "factor": 2}"#,
        r#""rope_theta": 500, "rope_scaling": {"rope_type": "linear", "factor": 2}"#,
        r#""rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2}"#,
    ] {
        let rope = read(entries).unwrap();
        assert_eq!((rope.theta, rope.scaling), expected);
    }
    let plain = read(r#""rope_theta": 10000, "rope_scaling": null"#).unwrap();
    assert_eq!(read("").unwrap(), plain);
}

#[test]
fn refuses_what_is_not_implemented() {
    for (entries, expected) in [
        (
            r#""rope_scaling": {"type": "axial", "factor": 2}"#,
            r#"`rope_scaling.type` is "axial", which is not implemented"#,
        ),
        (
            r#""rope_scaling": {"type": "dynamic", "factor": 2}"#,
            "`max_position_embeddings` is missing",
        ),
        (
            r#""rope_scaling": {"factor": 2}"#,
            "`rope_scaling.rope_type` is missing",
        ),
        (
            r#""rope_scaling": {"type": "linear"}"#,
            "`rope_scaling.factor` is missing",
        ),
        (r#""rope_scaling": "yarn""#, "expected an object"),
        (r#""rope_theta": 0"#, "is 0, expected a positive"),
        (r#""partial_rotary_factor": 1.5"#, "a share from 0 to 1"),
        (
            r#""rope_parameters": {"full_attention": {"rope_theta": 1e6}}"#,
            "all types of layer",
        ),
    ] {
        let error = read(entries).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn scaling_extends_the_context_once() {
    let yarn = r#""rope_scaling":
            {"type": "yarn", "factor": 4, "original_max_position_embeddings": 100}"#;
    assert_eq!(read(yarn).unwrap().extend_context(100), 400);
    assert_eq!(read(yarn).unwrap().extend_context(400), 400);
    let linear = r#""rope_scaling": {"type": "linear", "factor": 2}"#;
    assert_eq!(read(linear).unwrap().extend_context(100), 200);
    assert_eq!(read("").unwrap().extend_context(100), 100);
}
