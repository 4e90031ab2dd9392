//! A checkpoint's names, as the language can spell them.

const RESERVED: [&str; 10] = [
    "as", "else", "false", "for", "if", "in", "let", "true", "tokens", "x",
];
const MOST_LETTERS: usize = 100;

pub fn identifier(text: &str) -> String {
    let letters = text.chars().take(MOST_LETTERS);
    let name = String::from_iter(letters.map(|letter| {
        if letter.is_ascii_alphanumeric() {
            letter
        } else {
            '_'
        }
    }));
    let starts_well = name.starts_with(|first: char| first.is_ascii_alphabetic());
    if starts_well && !RESERVED.contains(&name.as_str()) {
        name
    } else {
        format!("the_{name}")
    }
}

/// `SelfAttn`, of `self_attn`.
pub fn type_name(text: &str) -> String {
    let name = identifier(text);
    let words = name.split('_').filter(|word| !word.is_empty());
    words
        .map(|word| word[..1].to_uppercase() + &word[1..])
        .collect()
}

/// The language's strings have no way to hold a line break, so one becomes a space.
pub fn quoted(text: &str) -> String {
    let text = text.replace('\\', r"\\").replace('"', "\\\"");
    format!("\"{}\"", text.replace(char::is_control, " "))
}

/// `name`, or if that is taken the first of `name_2` and so on that is not.
pub fn unique(name: String, taken: &mut Vec<String>) -> String {
    let mut free = name.clone();
    for number in 2.. {
        if !taken.contains(&free) {
            break;
        }
        free = format!("{name}_{number}");
    }
    taken.push(free.clone());
    free
}

/// A name, with `at` where the file spells it otherwise.
pub fn declared(name: &str, stored: &str) -> String {
    if name == stored {
        name.to_owned()
    } else {
        format!("{name} at {}", quoted(stored))
    }
}
