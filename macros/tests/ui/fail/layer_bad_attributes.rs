use shardwright_macros::Layer;

struct Norm;

#[derive(Layer)]
struct Misspelt {
    #[layer(name = "norm")]
    norm: Norm,
}

#[derive(Layer)]
struct NotAList {
    #[layer(index = i)]
    norm: Norm,
}

fn main() {}
