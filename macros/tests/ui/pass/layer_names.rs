use shardwright_macros::Layer;

/// A runtime whose weights are only their names.
mod generated {
    pub type Result<T> = std::result::Result<T, ()>;

    pub struct Loader(pub String);

    impl Loader {
        pub fn child(&self, name: impl std::fmt::Display) -> Self {
            Self(format!("{}/{name}", self.0))
        }
    }
}

struct Weight(String);

impl Weight {
    fn load(at: &generated::Loader, size: i64) -> generated::Result<Self> {
        Ok(Self(format!("{}[{size}]", at.0)))
    }
}

#[derive(Layer)]
#[layer(runtime = crate, args(size: i64))]
struct Block {
    #[layer(value = 2 * size)]
    at: i64,
    #[layer(args(at))]
    r#type: Weight,
    #[layer(at = "list", each = 1..size, index = i, args(i))]
    items: Vec<Weight>,
    #[layer(when = items.is_empty(), args(0))]
    spare: Option<Weight>,
}

fn main() {
    let block = Block::load(&generated::Loader("root".into()), 3).unwrap();
    let items: Vec<_> = block.items.iter().map(|item| &item.0).collect();
    assert_eq!(block.r#type.0, "root/type[6]");
    assert_eq!(items, ["root/list/1[1]", "root/list/2[2]"]);
    assert!(block.at == 6 && block.spare.is_none());
}
