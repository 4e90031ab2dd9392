//! The author's names, as identifiers that are legal, conventional and distinct.

use std::collections::HashSet;

use heck::{ToSnakeCase, ToUpperCamelCase};

const RUST_KEYWORDS: &str = "abstract as async await become box break const continue crate do dyn \
    else enum extern false final fn for gen if impl in let loop macro match mod move mut override \
    priv pub ref return self static struct super trait true try type typeof unsafe unsized use \
    virtual where while yield";

/// What generated functions take as arguments, bind or call.
const GENERATED_VALUES: &str = "at axes checked config cx erf exp indices layer_path missing \
    no_entry stage";

/// The prelude's types and the runtime's, and those that every generated module defines.
const GENERATED_TYPES: &str = "Architecture Arguments Axes Axis Box CausalConv Config ConfigFile Conv2d \
    Default Dimension Embedding Err Experts Joined Kernel LayerPath Linear Loaded Loader Model None Ok \
    Option Output Recorder Result Rope Routed Row Schedule Self Some Strategy String Tensor TokenAxis \
    Vec Weight";

/// C++'s keywords and lower-case macros, and what kernels bind or call.
const KERNEL_WORDS: &str = "alignas alignof and and_eq asm assert auto bitand bitor bool case catch \
    char char16_t char32_t char8_t class co_await co_return co_yield compl concept const_cast \
    consteval constexpr constinit cosf decltype default delete divide double dynamic_cast erff errno \
    expf explicit export fabsf float floorf fmaxf fminf friend goto i infinity inline int linux \
    logf long mutable namespace new noexcept not not_eq nullptr operator or or_eq powf private \
    protected public register reinterpret_cast requires restrict row rsqrtf short signed sinf \
    sizeof sqrtf static_assert static_cast switch tanhf template this thread_local throw typedef \
    typeid typename union unix unsigned using void volatile wchar_t width xor xor_eq";

/// Hands out names within one scope.
#[derive(Clone)]
pub struct Namer {
    reserved: &'static [&'static str],
    is_type: bool,
    taken: HashSet<String>,
}

impl Namer {
    pub fn values() -> Self {
        Self {
            reserved: &[RUST_KEYWORDS, GENERATED_VALUES],
            is_type: false,
            taken: HashSet::new(),
        }
    }

    /// Names that are legal in both Rust and CUDA.
    pub fn kernel_values() -> Self {
        Self {
            reserved: &[RUST_KEYWORDS, GENERATED_VALUES, KERNEL_WORDS],
            ..Self::values()
        }
    }

    pub fn types() -> Self {
        Self {
            reserved: &[GENERATED_TYPES],
            is_type: true,
            ..Self::values()
        }
    }

    /// Names of the user's own types, which lie outside the generated module.
    pub fn outer_types() -> Self {
        Self {
            reserved: &["Self"],
            ..Self::types()
        }
    }

    pub fn name(&mut self, wish: &str) -> String {
        let (mut base, prefix, separator) = match self.is_type {
            true => (wish.to_upper_camel_case(), "Block", ""),
            false => (wish.to_snake_case(), "value", "_"),
        };
        if !base.starts_with(|first: char| first.is_ascii_alphabetic()) {
            base.insert_str(0, prefix);
        }
        let is_reserved = self
            .reserved
            .iter()
            .flat_map(|words| words.split_whitespace())
            .any(|word| word == base);
        let first = match (is_reserved, self.is_type) {
            (false, _) => base.clone(),
            (true, false) => format!("{base}_"),
            (true, true) => format!("{base}Block"),
        };
        let mut candidates = [first]
            .into_iter()
            .chain((2..).map(|n| format!("{base}{separator}{n}")));
        candidates
            .find(|name| self.taken.insert(name.clone()))
            .expect("numbers do not run out")
    }

    /// Lets a name be given out again.
    pub fn release(&mut self, name: &str) {
        self.taken.remove(name);
    }
}
