use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use shardwright::testing::relative_error;
use support::{reference, shardwright, stdout};

use super::client::{CHAT, PLAIN_TEMPLATE, Server, checkpoint};
use super::refusals::assert_error;

const PATH: &str = "/v1/embeddings";

fn vectors(answer: &Value) -> Vec<Vec<f32>> {
    let vector = |(index, item): (usize, &Value)| {
        assert_eq!(
            (&item["index"], &item["object"]),
            (&json!(index), &json!("embedding"))
        );
        match item["embedding"].as_str() {
            Some(text) => bytemuck::pod_collect_to_vec(&BASE64_STANDARD.decode(text).unwrap()),
            None => serde_json::from_value(item["embedding"].clone()).unwrap(),
        }
    };
    answer["data"]
        .as_array()
        .unwrap()
        .iter()
        .enumerate()
        .map(vector)
        .collect()
}

#[test]
fn many_clients_get_what_the_command_gives() {
    let (folder, texts) = (
        reference("encoders/bert"),
        Vec::from_iter((1..=24).map(|count| "red fox ".repeat(count))),
    );
    let printed = stdout(
        shardwright("embed", &folder, "--device cpu --dtype f32")
            .args(texts.iter().flat_map(|it| ["--prompt", it])),
    );
    let wanted = Vec::from_iter(
        printed
            .lines()
            .map(|line| serde_json::from_str::<Vec<f32>>(line).unwrap()),
    );
    let server = Server::new(&folder, "--tp 2");
    std::thread::scope(|scope| {
        for ((texts, wanted), format) in texts
            .chunks(2)
            .zip(wanted.chunks(2))
            .zip(["float", "base64"].iter().cycle())
        {
            let server = &server;
            scope.spawn(move || {
                let answer = server.post(
                    PATH,
                    &json!({"input": texts, "model": "org/tiny", "encoding_format": format}),
                );
                assert!(relative_error(&vectors(&answer).concat(), &wanted.concat()) < 1e-5);
            });
        }
    });
    assert_eq!(server.metric("request_success_total", "stop"), 24.0);

    let answer = server.post(PATH, &json!({"input": [2, 5, 6, 3], "dimensions": 7}));
    assert_eq!(
        (&answer["usage"]["total_tokens"], &answer["model"]),
        (&json!(4), &json!("tiny"))
    );
    assert!(relative_error(&vectors(&answer)[0], &wanted[0][..7]) < 1e-5);
}

#[test]
fn a_language_model_is_served_for_vectors_if_it_says_so_or_is_asked() {
    let folder = checkpoint(PLAIN_TEMPLATE);
    let body = json!({"input": "fox", "dimensions": 9});
    assert_error(Server::new(&folder, "").try_post(PATH, &body), 404, CHAT);
    let asked = vectors(&Server::new(&folder, "--runner pooling").post(PATH, &body)).remove(0);

    let module =
        |path, name| json!({"path": path, "type": format!("sentence_transformers.models.{name}")});
    let modules = json!([
        module("", "Transformer"),
        module("1", "Pooling"),
        module("2", "Normalize")
    ]);
    std::fs::create_dir(folder.path().join("1")).unwrap();
    std::fs::write(
        folder.path().join("1/config.json"),
        r#"{"pooling_mode": "lasttoken"}"#,
    )
    .unwrap();
    std::fs::write(folder.path().join("modules.json"), modules.to_string()).unwrap();
    let length = asked.iter().map(|value| value * value).sum::<f32>().sqrt();
    let stated = vectors(&Server::new(&folder, "").post(PATH, &body)).remove(0);
    assert!(
        relative_error(
            &stated,
            &Vec::from_iter(asked.iter().map(|value| value / length))
        ) < 1e-5
    );
}

#[test]
fn bad_requests_name_their_field() {
    let server = Server::new(
        &reference("encoders/bert"),
        "--max-num-seqs 1 --max-queue 3",
    );
    for (body, cause) in [
        (json!({}), "`input` is missing"),
        (json!({"input": []}), "no tokens"),
        (json!({"input": [[1], [70]]}), "token 70 is outside"),
        (
            json!({"input": vec![1; 45]}),
            "maximum context length is 44",
        ),
        (
            json!({"input": vec!["a"; 5]}),
            "has 5 texts, but may have 4",
        ),
        (json!({"input": "a".repeat((1 << 20) + 1)}), "at most 1 MiB"),
        (json!({"input": "a", "dimensions": 25}), "from 1 to 24"),
        (
            json!({"input": "a", "encoding_format": "int8"}),
            "`encoding_format`",
        ),
        (
            json!({"input": "a", "truncate_prompt_tokens": 3}),
            "not supported",
        ),
    ] {
        assert_error(server.try_post(PATH, &body), 400, cause);
    }
    assert_error(server.try_post(CHAT, &json!({})), 404, PATH);
    assert_eq!(
        vectors(&server.post(PATH, &json!({"input": vec!["a"; 4]}))).len(),
        4
    );
}
