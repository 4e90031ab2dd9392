use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use support::{reference, shardwright, stdout};

use super::client::{Server, with};
use super::refusals::assert_error;

const PATH: &str = "/v1/images/generations";
const PIPELINE: &str = "encoders/flux-picture";

#[test]
fn a_picture_is_that_of_the_command() {
    let body = json!({"prompt": "fox", "n": 2, "size": "48x32", "seed": 6, "num_inference_steps": 2, "guidance_scale": 2});
    let answer = Server::new(&reference(PIPELINE), "")
        .post(PATH, &with(body, json!({"response_format": "b64_json"})));
    let picture = |index: usize| {
        BASE64_STANDARD
            .decode(answer["data"][index]["b64_json"].as_str().unwrap())
            .unwrap()
    };
    let file = tempfile::Builder::new().suffix(".png").tempfile().unwrap();
    let flags = "--device cpu --dtype f32 --prompt fox --width 48 --height 32 --seed 7 --steps 2 --guidance 2 --output";
    stdout(shardwright("generate", reference(PIPELINE), flags).arg(file.path()));
    assert!(picture(1) == std::fs::read(&file).unwrap() && picture(0) != picture(1));
    assert_eq!(answer["size"], "48x32");
}

#[test]
fn a_client_that_leaves_ends_its_pictures() {
    let server = Server::new(&reference(PIPELINE), "--max-num-seqs 1 --max-queue 9");
    let client = server.open(
        PATH,
        &json!({"prompt": "", "n": 10, "size": "512x512", "num_inference_steps": 200}),
    );
    server.wait_for_sequences(10, 0);
    assert_error(server.try_post(PATH, &json!({"prompt": ""})), 429, "busy");
    drop(client);
    server.wait_for_sequences(0, 0);
    assert_eq!(server.metric("request_success_total", "abort"), 10.0);
}

#[test]
fn bad_requests_name_their_field() {
    let server = Server::new(&reference(PIPELINE), "");
    for (more, cause) in [
        (json!({"prompt": null}), "`prompt` is missing"),
        (json!({"size": "large"}), "`size` must be"),
        (json!({"size": "8192x16"}), "at most 4096"),
        (json!({"size": "0x16"}), "at least 1"),
        (json!({"n": 11}), "`n` must be from 1 to 10"),
        (json!({"num_inference_steps": 201}), "from 1 to 200"),
        (
            json!({"response_format": "url"}),
            "`response_format` is not supported",
        ),
    ] {
        assert_error(
            server.try_post(PATH, &with(json!({"prompt": "a"}), more)),
            400,
            cause,
        );
    }
    assert_error(server.try_post("/v1/embeddings", &json!({})), 404, PATH);
}
