//! Mistakes in diffusion models, encoders and VAEs.

use super::{body, check, items};

/// A diffusion model that is sound but for `items`, and `inside` its own block.
fn diffusion(items: &str, inside: &str) -> String {
    format!(
        "model M: diffusion for \"m\"
import sizes.{{n, rope, hidden, dim, kv, group}}
@shard(sp) axis image, text
axis word
{items}
block M {{
    {inside}
}}"
    )
}

#[test]
fn diffusion_models() {
    let entry = |name: &str, inputs: &str, body: &str| {
        format!("entry {name}({inputs}) -> [batch, image, hidden] {{\n        {body}\n    }}")
    };
    let usual = "x: [batch, image, hidden], c: [batch, text, hidden], w: [batch, word, hidden]";
    let forward = |body| diffusion("", &entry("forward", usual, body));
    let taking = |inputs| diffusion("", &entry("forward", inputs, "x"));
    let velocity = |inputs, body| {
        let both = [
            entry("forward", usual, "x"),
            entry("velocity", inputs, body),
        ];
        diffusion("", &both.join("\n    "))
    };
    let latents = "latents: [batch, image, hidden], timestep: f32[batch]";
    check(
        "diffusion_models",
        [
            diffusion("", "layer l: Linear[hidden -> hidden]"),
            diffusion("", "entry forward(x: [batch, image, hidden]) { x }"),
            diffusion("", &entry("draft", usual, "x")),
            diffusion("@shard(tp) axis pixel", &entry("forward", usual, "x")),
            taking("x"),
            taking("x: [tokens, hidden]"),
            taking("x: [image, batch, hidden]"),
            taking("x: [batch, image, word, hidden]"),
            taking("x: [batch, image | text, hidden]"),
            forward("c"),
            forward("x + c"),
            forward("let a, _ = x | w\n        a"),
            forward("x - mean(x, image)"),
            forward("x as [batch, text, hidden]"),
            forward("weight table: [image, hidden]\n        x + table"),
            forward("causal_attention(x, x, x)"),
            forward("attention(x, c, w)"),
            forward("rotate_at(x, position(text) * position(dim), [n], 10000)"),
            forward("let a, _ = unstack(x, hidden)\n        a"),
            forward("x * position(word, image)"),
            forward("schedule(image: height)\n        x"),
            velocity("latents: [batch, image, hidden]", "latents"),
            velocity(
                latents,
                "schedule(hidden: width, image: 1.5)\n        latents * steps",
            ),
            body("attention(x, x, x)"),
            items("@shard(sp) axis pixel = n"),
        ],
    );
}

#[test]
fn encoders_and_grids() {
    let model = |kind: &str, axes: &str, inputs: &str, body: &str| {
        let result = if kind == "vae" { "grid" } else { "text" };
        format!(
            "model M: {kind} for \"m\"
import sizes.{{hidden, vocab}}
{axes}
block M {{
    layer embed: Embedding[vocab, hidden]
    entry forward({inputs}) -> [batch, {result}, hidden] {{
        {body}
    }}
}}"
        )
    };
    let (ids, grid) = (
        "input_ids: [batch, text]",
        "axis row, column\naxis grid = (row, column)",
    );
    let encoder = |body: &str| {
        model(
            "encoder",
            "axis text",
            ids,
            &format!("let x = embed(input_ids)\n        {body}"),
        )
    };
    let vae = |more: &str, body| {
        model(
            "vae",
            &format!("{grid}\n{more}"),
            "x: [batch, grid, hidden]",
            body,
        )
    };
    check(
        "encoders_and_grids",
        [
            model("encoder", "axis text", "ids: [batch, text]", "embed(ids)"),
            model("encoder", "@shard(sp) axis text", ids, "embed(input_ids)"),
            model(
                "encoder",
                "axis text\nconfig { has: stored }",
                ids,
                "embed(input_ids)",
            ),
            encoder("output(x)\n        x"),
            encoder("output(all: position(hidden))\n        x"),
            encoder("for i in 0..2 { output(each: x) }\n        x"),
            encoder("x - sum(x, batch)"),
            encoder("embed(x)"),
            encoder("layer conv: Conv2d[hidden -> hidden](3)\n        conv(x)"),
            vae("", "layer conv: Conv2d[hidden](3)\n        conv(x)"),
            vae("", "upsample(x, grid)"),
            vae("axis finer = 1 * row", "x"),
        ],
    );
}
