//! The bounds that keep every input from overflowing the stack or running for long.
//! `docs/language.md` states them.

/// Bytes in a file.
pub const FILE_BYTES: usize = 256 * 1024;
/// Files in a model.
pub const FILES: usize = 64;
/// Bytes in a name.
pub const NAME_BYTES: usize = 128;
/// Brackets inside brackets.
pub const NESTING: usize = 32;
/// Operators, signs, casts, hints or `else if` arms in a row.
pub const CHAIN: usize = 64;
/// Calls, branches and loops inside each other.
pub const DEPTH: usize = 32;
/// Loops inside each other in one block.
pub const LOOP_DEPTH: usize = 4;
/// Terms in an expression of config values, items in a tuple, axes in a product or parts in a join,
/// once names are replaced.
pub const TERMS: usize = 64;
/// Axes that one hint splits together.
pub const NESTED_AXES: usize = 4;
/// Other names for one layer, by the `|` of its `at` and of the `in` around it.
pub const SPELLINGS: usize = 16;
/// Names in scope in a block or function, and at the top level of a file.
pub const NAMES: usize = 512;
/// Tensor operations in a block, once its functions are inlined.
pub const OPERATIONS: usize = 2_000;
/// Expressions in the whole model, once every call is expanded.
pub const EXPRESSIONS: usize = 100_000;
/// Errors shown.
pub const ERRORS: usize = 50;
/// Axes whose lengths the inputs give, not counting joins of them.
pub const TOKEN_AXES: usize = 16;
