use shardwright_macros::Layer;

struct Norm;

#[derive(Layer)]
struct NoLength {
    norms: Vec<Norm>,
}

#[derive(Layer)]
struct NotOptional {
    #[layer(when = false)]
    norm: Norm,
}

fn main() {}
