//! Whatever names and extra tensors a checkpoint has, each rank finds its own.

use serde_json::json;
use shardwright::Engine;

use super::{HEAD, TABLE, TIED, assert_same, degrees, edited, reference, request, run};

#[test]
fn a_multimodal_checkpoint_runs_as_its_text_model() {
    let requests = [request((3..30).collect())];
    for (case, model_type, trunk, head) in [
        (
            "gemma3",
            "gemma3",
            "language_model.model.",
            "language_model.lm_head",
        ),
        ("gemma4", "gemma4", "model.language_model.", "lm_head"),
        (
            "llama4",
            "llama4",
            "language_model.model.",
            "language_model.lm_head",
        ),
        (
            "ministral3",
            "mistral3",
            "language_model.model.",
            "language_model.lm_head",
        ),
        ("mistral", "mistral3", "model.language_model.", "lm_head"),
        ("qwen3.5", "qwen3_5", "model.language_model.", "lm_head"),
        (
            "qwen3.5-moe",
            "qwen3_5_moe",
            "model.language_model.",
            "lm_head",
        ),
    ] {
        let (_folder, nested) = edited(case, |config, tensors| {
            *config = json!({"model_type": model_type, "text_config": config.clone(), "vision_config": {"hidden_size": 3}});
            let rename = |name: String| {
                name.replacen("model.", trunk, 1)
                    .replacen("lm_head", head, 1)
            };
            *tensors = std::mem::take(tensors)
                .into_iter()
                .map(|(name, it)| (rename(name), it))
                .collect();
            tensors.insert("vision_tower.weight".into(), (vec![1], vec![f32::NAN]));
        });
        assert_same(
            &run(&nested, &degrees(2, 1), &requests),
            &run(&reference(case), &degrees(1, 1), &requests),
        );
    }
}

#[test]
fn a_key_that_nothing_reads_is_named() {
    let (_folder, checkpoint) = edited("mixtral", |config, _| config["sliding_widow"] = json!(4));
    let engine = Engine::load(&checkpoint, shardwright::models::ALL, &degrees(1, 1)).unwrap();
    assert_eq!(engine.summary().unread_keys, ["sliding_widow"]);
}

#[test]
fn a_copy_of_a_tied_table_and_other_extra_tensors_are_skipped_at_any_pp() {
    let requests = [request(vec![250, 0, 7])];
    let (_folder, plain) = edited(TIED, |_, _| {});
    let (_other_folder, cluttered) = edited(TIED, |_, tensors| {
        tensors.insert(HEAD.into(), tensors[TABLE].clone());
        for name in [
            "0.self_attn.rotary_emb.inv_freq",
            "5.input_layernorm.weight",
        ] {
            tensors.insert(format!("model.layers.{name}"), (vec![8], vec![f32::NAN; 8]));
        }
    });
    let expected = run(&plain, &degrees(1, 1), &requests);
    assert_same(&run(&plain, &degrees(1, 2), &requests), &expected);
    for pp in 1..=5 {
        assert_same(&run(&cluttered, &degrees(1, pp), &requests), &expected);
    }
}

#[test]
fn a_stored_head_that_differs_in_its_last_number_is_used_despite_the_tie() {
    let requests = [request(vec![250, 0, 7])];
    let with_head = |is_tied: bool| {
        edited(TIED, |config, tensors| {
            let mut head = tensors[TABLE].clone();
            *head.1.last_mut().unwrap() += 9.0;
            tensors.insert(HEAD.into(), head);
            config["tie_word_embeddings"] = json!(is_tied);
        })
    };
    let expected = run(&with_head(false).1, &degrees(1, 1), &requests);
    for mapping in [degrees(1, 1), degrees(3, 2)] {
        assert_same(&run(&with_head(true).1, &mapping, &requests), &expected);
    }
}

#[test]
fn a_table_stored_as_the_head_and_other_prefixes_of_the_trunk_load() {
    let requests = [request(vec![250, 0, 7])];
    let expected = run(&edited(TIED, |_, _| {}).1, &degrees(1, 1), &requests);
    for (from, to) in [(TABLE, HEAD), ("model.", ""), ("model.", "model.model.")] {
        let (_folder, renamed) = edited(TIED, |_, tensors| {
            let all = std::mem::take(tensors).into_iter();
            tensors.extend(all.map(|(name, tensor)| (name.replacen(from, to, 1), tensor)));
        });
        for mapping in [degrees(1, 1), degrees(3, 2)] {
            assert_same(&run(&renamed, &mapping, &requests), &expected);
        }
    }
}
