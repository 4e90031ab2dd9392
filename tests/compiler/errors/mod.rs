//! The message for each kind of mistake in a model.

mod corners;
mod dense;
mod limits;

use std::io;

use shardwright_dsl::Diagnostics;

/// The file that most of the cases import.
const SIZES: &str = r#"config { n: int  eps: float  flag: bool  limit: int?  act: "silu" | "gelu"  rope: Rope }
axis hidden = n
axis dim = n / 2
@shard(tp) axis inner = 4 * n
@shard(tp) axis vocab = 99
@shard(tp) axis kv = 2, group = 3
"#;

fn compile(text: &str) -> Result<String, Diagnostics> {
    let model = shardwright_dsl::check("m.model", |path| match path.to_str() {
        Some("m.model") => Ok(text.to_owned()),
        Some("sizes.model") => Ok(SIZES.to_owned()),
        Some("cycle.model") => Ok("import m.{M}".to_owned()),
        _ => Err(io::ErrorKind::NotFound.into()),
    });
    shardwright_codegen::rust(&model?, "runtime")
}

fn errors(text: &str) -> String {
    compile(text)
        .err()
        .unwrap_or_else(|| panic!("this compiled:\n{text}"))
        .to_string()
}

/// A model that is sound but for `items` and `body`, in which `x` is `[tokens, hidden]`.
fn model(items: &str, body: &str) -> String {
    format!(
        "model M: causal_lm for \"m\"
import sizes.{{n, eps, flag, limit, act, rope, hidden, dim, inner, vocab, kv, group}}
{items}
block M(ids: [tokens]) {{
    layer embed: Embedding[vocab, hidden]
    let x = embed(ids)
    {body}
}}"
    )
}

fn check(name: &str, models: impl IntoIterator<Item = String>) {
    let reports: Vec<_> = models.into_iter().map(|text| errors(&text)).collect();
    let report = reports.join("\n\n========================================\n\n");
    insta::assert_snapshot!(name, report);
}

fn body(body: &str) -> String {
    model("", body)
}

fn items(items: &str) -> String {
    model(items, "x")
}

const BLOCK: &str = "block B(x) { layer l: Linear[hidden -> hidden] l(x) }";

#[test]
fn syntax() {
    let files = [
        "",
        "model M causal_lm",
        "blok B {}",
        "block B(x {}",
        "config { a: int = }",
        "é",
    ];
    let bodies = [
        "x +",
        "silu(x",
        "let = x",
        "layer a Linear[hidden -> hidden]",
        "layer a: Linear[hidden => hidden]",
        "x * 99999999999999999999",
        "in \"model { x }",
        "let y = x\n    (x + x) * 2",
    ];
    check(
        "syntax",
        files.map(String::from).into_iter().chain(bodies.map(body)),
    );
}

#[test]
fn names() {
    check(
        "names",
        [
            body("sillu(x) + y + Silu(x)"),
            body(
                "layer a: RmsNorm[hiden](epsilon: eps)\n    layer b: RmsNorm[hidden](esp: eps)\n    a(b(x))",
            ),
            body("layer a, b, b: RmsNorm[hidden](eps)\n    a(x, x) + a()"),
            body("eps = 2\n    RmsNorm(x)"),
            body("silu(x)\n    let a, b = x\n    x"),
            body("let y = silu(x)"),
            items("axis dim = 4\nfn f(a, a) { a }"),
            items("import sizes.{hiden}"),
            items("import absent.{A}"),
            items("import cycle.{A}"),
            items("block Unused(x: [tokens, hidden]) { relu(z) }"),
            model("fn f(x) { g(x) }\nfn g(x) { f(x) }", "f(x)"),
            model("block B(x) { layer b: B b(x) }", "layer b: B b(x)"),
            model("fn f(x) { weight w: [hidden] x * w }", "f(x)"),
        ],
    );
}

#[test]
fn names_out_of_reach() {
    check(
        "names_out_of_reach",
        [
            body(
                "layer head: Linear[hidden -> vocab] tied to table\n    layer table: Embedding[vocab, hidden]\n    head(x)",
            ),
            body("if flag { layer norm: RmsNorm[hidden](eps) }\n    norm(x)"),
            body("x * eps").replace("n, eps,", "n,"),
            items(
                "config { rms_norm_eps: float  e: float = norm_eps }\naxis a = head_dim\naxis b, c = hidden, dim",
            ),
            body("y = silu(x)\n    let silu = y\n    silu(y)"),
            body("x").replace("block M", "block Model"),
        ],
    );
}

#[test]
fn habits_from_pytorch() {
    check(
        "habits_from_pytorch",
        [
            body(
                "layer a: Conv1D[hidden, dim]\n    layer b: Linear(hidden, dim)\n    layer c: Linear[n -> heads](bias: True)\n    layer d: RMSNorm[hidden](eps)\n    layer e: silu\n    layer f: LayerNorm(eps: eps, elementwise_affine: false)\n    return x",
            ),
            body(
                "layer q: Linear[hidden -> kv, dim]\n    layer o: Linear[hidden -> hidden]\n    o(q(x)) + softmax(x, -1) / sqrt(dim) + rope(x) + o",
            ),
            model(
                "axis all = kv * dim\nblock B(x: [tokens, hidden], eps: float) { x }",
                "layer b: B(eps)\n    b(x)",
            ),
            body("x * (1 / n) + x[0]"),
            model(
                "axis other = n",
                "layer a: Linear[other -> hidden]\n    a(x)",
            ),
        ],
    );
}

#[test]
fn bodies_without_effect() {
    let layers = "layer layers: [B; n]\n    ";
    check(
        "bodies_without_effect",
        [
            model(
                BLOCK,
                &format!("{layers}for l in layers {{ let x = l(x) }}\n    x"),
            ),
            body("if flag { let x = -x  x = silu(x) }\n    x"),
            body("if flag { silu(x) }"),
        ],
    );
}

#[test]
fn one_mistake_hides_no_other() {
    let blocks = "block B[width](x: [.., width]) { sillu(x) }\nfn f(x) { x * epss }";
    let text = model(
        blocks,
        "layer b: B[hiden]\n    for l in layrs { x = f(b(z)) }\n    x",
    );
    let errors = errors(&text.replace("causal_lm", "casual_lm"));
    for name in ["casual_lm", "sillu", "epss", "hiden", "layrs", "z"] {
        assert!(errors.contains(&format!("`{name}`")), "{name}:\n{errors}");
    }
    assert_eq!(errors.matches("error: ").count(), 6, "{errors}");
}

#[test]
fn stored_forms_and_chosen_functions() {
    check(
        "stored_forms_and_chosen_functions",
        [
            model(
                "config { e at \"a..b\": int  r at \"rope_scaling\": Rope }",
                "in \"model.\" { layer a: Linear[hidden -> dim](transposed: flag) }\n    layer head: Linear[hidden -> vocab](transposed: true) tied to embed\n    x",
            ),
            body("rotate(x, rope, width: n * eps) + positions(x) + positions(ids)"),
            model(
                "config { f: \"silu\" | \"odd\" | \"turn\"  s: string }\nfn turn(x) { rotate(x, rope) }",
                "f(x) + s(x)",
            ),
        ],
    );
}

#[test]
fn externs() {
    let signature = "extern block E[a, b](x: [tokens, a]) -> [tokens, b]";
    let using = |hints: &str, layer: &str| {
        model(
            &format!("{hints} {signature}"),
            &format!("{layer}\n    e(x)"),
        )
    };
    check(
        "externs",
        [
            using("@passes(a, kv) @sums(b)", "layer e: E[hidden, inner]"),
            using("@fuse @sum(a) @passes(c)", "layer e: E[hidden, inner]"),
            using("", "layer e: E[dim, inner]"),
            using("@sums(a)", "@shard(tp, inner) layer e: E[hidden, inner]"),
            items("extern block F(f: fn)(x, y: [.., hidden], z) -> [hidden | dim]"),
            model(
                "@passes(inner) @sums(a) extern block G[a](x: [tokens, hidden]) -> [tokens, inner]",
                "layer g: G[vocab]\n    g(x)",
            ),
        ],
    );
}

#[test]
fn config() {
    check(
        "config",
        [
            items("config { a: int = b  b: flaot  c: bool?  d: int = 1.5  e: \"x\" = \"y\" }"),
            items("config { require size(hidden) > 1  require n }"),
            items("axis a = eps"),
            body("if act == \"sliu\" { x } else { -x }"),
            body("if x { x } else { x * rope }"),
        ],
    );
}

#[test]
fn axes() {
    let up = "layer up: Linear[hidden -> inner]\n    ";
    check(
        "axes",
        [
            body(&format!("{up}up(up(x))")),
            body(&format!("{up}x + up(x)")),
            body(&format!("{up}if flag {{ x }} else {{ up(x) }}")),
            body(&format!("{up}for i in 0..n {{ x = up(x) }}\n    x")),
            body("layer norm: RmsNorm[inner](eps)\n    norm(x)"),
            body("x * mean(x, dim) * sum(x, tokens)"),
            body("layer a: Linear[hidden -> dim, dim]\n    weight w: [tokens]\n    embed(x) + ids"),
            body("layer head: Linear[hidden -> dim] tied to embed\n    head(x)"),
            body("layer q: Linear[hidden -> kv, dim]\n    causal_attention(q(x), x, x)"),
            body("sum(x, hidden)"),
            body("let scale = 1\n    for i in 0..n { scale = scale * 2 }\n    x"),
            model("block B(x: [tokens, inner]) { x }", "layer b: B\n    b(x)"),
            model("fn f(x, over) { sum(x, over) }", "f(x, inner)"),
        ],
    );
}

#[test]
fn hints() {
    let layers = "layer layers: [B; n]\n    ";
    check(
        "hints",
        [
            items("@shard(tq) axis a = n\n@shrad(tp) axis b = n\n@pipeline axis c = n"),
            body("@fuse layer a: RmsNorm[hidden](eps)\n    @shard(tp) a(x)"),
            body("@pipeline for i in 0..n { x = -x }\n    x"),
            model(
                BLOCK,
                &format!("{layers}if flag {{ @pipeline for l in layers {{ x = l(x) }} }}\n    x"),
            ),
        ],
    );
}

#[test]
fn sharding() {
    check(
        "sharding",
        [
            body(
                "layer a: Linear[hidden -> inner]\n    layer b: Linear[inner -> vocab]\n    b(a(x))",
            ),
            body("layer a: Linear[hidden -> inner, kv]\n    sum(a(x), kv)"),
            body("@replicated @shard(tp, dim) layer a: Linear[hidden -> dim]\n    a(x)"),
            model(
                "block B(x) { @shard(tp, dim) layer a: Linear[hidden -> dim] a(x) }",
                "@replicated layer b: B\n    b(x)",
            ),
            model(BLOCK, "@shard(tp, hidden) layer b: B\n    b(x)"),
            body("@shard(tp, hidden, dim) layer a: Linear[hidden -> dim]\n    a(x)"),
            body("@shard(tp, hidden) layer a: Linear[hidden -> hidden]\n    a(x)"),
            body("@shard(tp, inner) weight w: [hidden]\n    @shard(tp) weight v: [hidden]\n    x"),
            items("@shard(auto) axis a = n\n@shard(tp, b) axis b = n\n@shard(tp: 2) axis c = n"),
            items("@shard(tp) axis a = n, b = n, c = n, d = n, e = n"),
        ],
    );
}

#[test]
fn pins() {
    let pinned = |pin: &str, result: &str| {
        let blocks = format!(
            "block Mlp(x) {{
    layer up: Linear[hidden -> inner]
    layer down: Linear[inner -> hidden]
    {result}
}}
@collectives({pin})
block B(x) {{
    layer mlp: Mlp
    x + mlp(x)
}}"
        );
        model(&blocks, "layer b: B\n    b(b(x))")
    };
    let head = "layer head: Linear[hidden -> vocab] head(b(b(x)))";
    compile(&pinned("all_reduce: 1", "down(up(x))").replace("b(b(x))", head)).unwrap();
    check(
        "pins",
        [
            pinned(
                "all_reduce: 1",
                "let y = rms_norm(up(x), inner, eps)\n    down(y)",
            ),
            pinned("all_reduce: 1", "let y = rotate(up(x), rope)\n    down(y)"),
            pinned("all_reduce: 2", "down(up(x))"),
            pinned("all_reduce, allgather: 1, all_gather: 0.5", "x"),
            model(
                "@collectives(all_reduce: 0) block Norm(x) { rms_norm(x, inner, eps) }",
                "layer a: Linear[hidden -> inner]\n    layer norm: Norm\n    norm(a(x))",
            ),
        ],
    );
}

#[test]
fn joins_and_products() {
    let two = "layer two: Linear[hidden -> dim | inner]\n    ";
    check(
        "joins_and_products",
        [
            body(&format!("{two}let a, b, c = two(x)\n    a")),
            body(&format!(
                "{two}rotate(two(x), rope) + (two(x) + (x | x | x))"
            )),
            body(&format!("{two}two(x | x)")),
            body(&format!("{two}two(x)")),
            body("layer a: Linear[hidden | dim -> hidden]\n    a(x) + a(x | x) + a(x | 1)"),
            body(
                "layer a: Embedding[vocab, hidden | dim]\n    weight w: [dim, (dim | inner)]\n    x",
            ),
            body("for i in 0..n { x = x | x }\n    x"),
            body("weight w: [hidden, dim]\n    linear(x, w) + linear(x, x)"),
        ],
    );
}

#[test]
fn tuning() {
    let tuned = |hint| {
        body(&format!(
            "layer a: Linear[hidden -> hidden]\n    {hint} a(x)"
        ))
    };
    check(
        "tuning",
        [
            tuned("@tune"),
            tuned("@tune(paralel)"),
            tuned("@tune(merge, parallel)"),
            body("@tune(merge) silu(x)"),
            items("@tune(merge) axis a = n"),
        ],
    );
}

#[test]
fn fusion() {
    check(
        "fusion",
        [
            body("layer a: Linear[hidden -> hidden]\n    @fuse silu(a(silu(x)))"),
            body("layer a: Linear[hidden -> inner]\n    @fuse rms_norm(a(x), inner, eps)"),
            body(
                "layer a: Linear[hidden -> dim]\n    @fuse let y, z = silu(x), silu(a(x))\n    z * sum(y, hidden)",
            ),
            body("@fuse silu(if flag { -x } else { x })"),
            body("layer a: Linear[hidden -> hidden]\n    @fuse a(x)"),
            body("@nofuse silu(@fuse x * x)"),
        ],
    );
}

#[test]
fn experts() {
    let routed = |items: &str, list: &str, uses: &str| {
        model(
            &format!("{BLOCK}\n{items}"),
            &format!("layer e: {list}\n    {uses}"),
        )
    };
    let route = "route(e, x, x, 2)";
    check(
        "experts",
        [
            routed("", "B", route),
            routed("", "[B for i in 0..n]", route),
            routed("", "[Linear[hidden -> hidden]; n]", route),
            routed("", "[RmsNorm[hidden](eps); n]", route),
            routed("block Two(x) { x, x }", "[Two; n]", route),
            routed(
                "block Wide(x) { layer l: Linear[hidden -> inner] l(x) }",
                "[Wide; n]",
                route,
            ),
            routed("", "[B; n]", "route(e, x, sum(x, hidden), 2)"),
            routed("", "[B; n]", "route(e, x, x, 0.5)"),
            routed("", "[B; n]", "route(e, e[0](x), x, 2)"),
            routed("", "[B; n]", "e[0](route(e, x, x, 2))"),
            routed("", "[B; n]", "@overlap route(e, x, x, 2) * x"),
            body("top(x, dim, 2) * top(x, hidden, eps)"),
            body("layer l: Linear[hidden -> hidden](stacked: act)\n    l(x)"),
        ],
    );
}

#[test]
fn latent_attention() {
    let attend = |expand: &str, call: &str| {
        body(&format!(
            "layer q: Linear[hidden -> kv, (dim | group)]
    layer c: Linear[hidden -> dim | group]
    layer expand: {expand}
    latent_attention({call})"
        ))
    };
    let expand = "Linear[dim -> kv, (dim | hidden)]";
    check(
        "latent_attention",
        [
            attend(expand, "x, c(x), expand(x)"),
            attend(expand, "x, c(x), expand"),
            attend(expand, "q(x), x | x, expand"),
            attend("Linear[dim -> kv, dim]", "q(x), c(x), expand"),
            attend(&format!("{expand}(bias: flag)"), "q(x), c(x), expand"),
        ],
    );
}

#[test]
fn entries() {
    let draft =
        |inside: &str| format!("entry draft(next: [tokens], s: [tokens, hidden]) {{ {inside} }}");
    let sound = draft("s, s");
    check(
        "entries",
        [
            body(&format!("{sound}\n    x")),
            body(&format!("{sound}\n    {sound}\n    x, x")),
            body(&format!("{}\n    x, x", draft("s + x, s"))),
            body(&format!("{}\n    x, x", draft("s, sum(s, hidden)"))),
            body("entry encode(x) { x }\n    x"),
            body("entry draft(next) { next }\n    x"),
            body("entry draft(next, s) { s, s }\n    x"),
            model(
                &format!("block D(x) {{ {sound} x }}"),
                "layer d: D\n    d(x)",
            ),
            model(
                BLOCK,
                &format!(
                    "layer l: [B; n]\n    {}\n    x, x",
                    draft("@pipeline for b in l { s = b(s) } s, s")
                ),
            ),
        ],
    );
}

#[test]
fn not_implemented() {
    check(
        "not_implemented",
        [
            body("weight w: f32[dim, hidden]\n    @schedule linear(x, w)"),
            items("axis batch\n@shard(ep) axis expert = n"),
            body("x").replace("causal_lm", "seq2seq"),
        ],
    );
}

#[test]
fn convolutions_and_scans() {
    let scan = |call: &str| {
        body(&format!(
            "layer wide: Linear[hidden -> (kv, group, dim) | (kv, group) | (kv, inner) | group]
    weight a: f32[kv, group]
    weight other: f32[kv, inner]
    let u, dt, b, odd = wide(x)
    let y = selective_scan({call})
    x"
        ))
    };
    check(
        "scans",
        [
            body("layer conv: CausalConv(4) conv(x)"),
            body("layer conv: CausalConv[hidden] conv(x)"),
            body("layer conv: CausalConv[hidden](eps) conv(x)"),
            body("layer conv: CausalConv[dim](4) conv(x)"),
            scan("u, dt, a, b, b"),
            scan("u, odd, a, b, b, a"),
            scan("u, dt, a, odd, odd, a"),
            scan("u, dt, other, b, dt, other"),
        ],
    );
}
