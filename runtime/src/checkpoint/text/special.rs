//! The special and added tokens that transformers gathers from the files beside `tokenizer.json`.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;
use tokenizers::AddedToken;

use super::class::Class;
use crate::checkpoint::{ADDED_TOKENS, ConfigFile, SPECIAL_TOKENS};
use crate::core::{Error, Result};

/// In the order in which those that the vocabulary lacks get their ids.
const USUAL_NAMES: [&str; 7] = [
    "bos_token",
    "eos_token",
    "unk_token",
    "sep_token",
    "pad_token",
    "cls_token",
    "mask_token",
];
const LISTED: &str = "added_tokens_decoder";
const ADDITIONAL: &str = "additional_special_tokens";
const EXTRA: &str = "extra_special_tokens";
const TOKEN: &str = "a string, or an object with a `content`";

#[derive(Clone)]
pub(super) struct SpecialTokens {
    /// By the names that a chat template knows them by. A null takes a class's default away.
    named: Vec<(String, Option<AddedToken>)>,
    /// Names of the model's own that no later file changes.
    pinned: Vec<(String, Option<AddedToken>)>,
    extra: Vec<AddedToken>,
    /// By id.
    added: BTreeMap<u32, AddedToken>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Token {
    Text(String),
    Detailed(Details),
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Details {
    content: String,
    id: u32,
    single_word: bool,
    lstrip: bool,
    rstrip: bool,
    normalized: Option<bool>,
    special: bool,
}

/// What is wanted of `tokenizer.json` even where a class rebuilds it.
#[derive(Deserialize)]
struct Stored {
    #[serde(default)]
    added_tokens: Vec<Details>,
    #[serde(default)]
    padding: Value,
}

impl Token {
    fn special(self) -> AddedToken {
        match self {
            Self::Text(content) => AddedToken::from(content, true),
            Self::Detailed(details) => Details {
                special: true,
                ..details
            }
            .into(),
        }
    }
}

impl From<Details> for AddedToken {
    fn from(it: Details) -> Self {
        Self {
            content: it.content,
            single_word: it.single_word,
            lstrip: it.lstrip,
            rstrip: it.rstrip,
            normalized: it.normalized.unwrap_or(!it.special),
            special: it.special,
        }
    }
}

impl SpecialTokens {
    /// `text` is that of the `tokenizer.json` at `path`.
    pub fn read(path: &Path, text: &str, settings: &ConfigFile, class: Class) -> Result<Self> {
        let stored: Stored =
            serde_json::from_str(text).map_err(|cause| Error::file(path, cause))?;
        let mut tokens = Self {
            named: USUAL_NAMES.map(|name| (name.into(), None)).into(),
            pinned: Vec::new(),
            extra: Vec::new(),
            added: BTreeMap::new(),
        };
        let padding = stored.padding["pad_token"]
            .as_str()
            .map(|token| ("pad_token", token));
        for (name, token) in padding.into_iter().chain(class.special_tokens()) {
            tokens.name(name, Some(AddedToken::from(token, true)));
        }
        tokens.take_from(settings, true)?;
        tokens.take_additional(settings)?;
        let wanted = "an object with a token for each id";
        match settings.decode::<BTreeMap<u32, Details>>(LISTED, wanted)? {
            Some(listed) => tokens
                .added
                .extend(listed.into_iter().map(|(id, token)| (id, token.into()))),
            None => tokens.take_older_files(path, stored)?,
        }
        // T5 has its sentinels, unless these settings list tokens in their place.
        let is_list = |key| settings.json(key).is_some_and(Value::is_array);
        if class == Class::T5
            && !is_list(EXTRA)
            && !is_list(ADDITIONAL)
            && !tokens
                .extra
                .iter()
                .any(|it| it.content.contains("<extra_id_"))
        {
            let count: u16 = settings.decode("extra_ids", "a count")?.unwrap_or(100);
            tokens
                .extra
                .extend((0..count).map(|n| AddedToken::from(format!("<extra_id_{n}>"), true)));
        }
        for (name, token) in std::mem::take(&mut tokens.pinned) {
            tokens.name(&name, token);
        }
        Ok(tokens)
    }

    /// They count only where `tokenizer_config.json` does not list the added tokens.
    fn take_older_files(&mut self, path: &Path, stored: Stored) -> Result<()> {
        let open = |name| ConfigFile::open_if_present(&path.with_file_name(name));
        let map = open(SPECIAL_TOKENS)?;
        map.iter()
            .try_for_each(|file| self.take_from(file, false))?;
        if let Some(file) = open(ADDED_TOKENS)? {
            let usual = self.named[..USUAL_NAMES.len()]
                .iter()
                .flat_map(|(_, token)| token);
            let special =
                HashSet::<&str>::from_iter(usual.chain(&self.extra).map(|it| &*it.content));
            for content in file.keys() {
                let token = AddedToken::from(content, special.contains(content));
                self.added.extend(
                    file.decode(content, "a token id")?
                        .map(|id: u32| (id, token)),
                );
            }
        }
        self.added
            .extend(stored.added_tokens.into_iter().map(|it| (it.id, it.into())));
        map.iter().try_for_each(|file| self.take_additional(file))
    }

    fn take_from(&mut self, file: &ConfigFile, pins_strings: bool) -> Result<()> {
        for key in file.keys().filter(|key| key.ends_with("_token")) {
            let is_usual = USUAL_NAMES.contains(&key);
            // Such a key may also be a switch, as `add_bos_token` is.
            match file.decode::<Token>(key, TOKEN) {
                Ok(Some(token @ Token::Text(_))) if pins_strings && !is_usual => {
                    self.pinned.push((key.into(), Some(token.special())))
                }
                Ok(token) => self.name(key, token.map(Token::special)),
                Err(error) if is_usual => return Err(error),
                Err(_) => {}
            }
        }
        if file.json(EXTRA).is_some_and(Value::is_object) {
            let section = file.section(EXTRA)?.expect("it is an object");
            for key in section.keys() {
                self.pinned
                    .push((key.into(), section.decode(key, TOKEN)?.map(Token::special)));
            }
        } else {
            self.extra.extend(
                file.one_or_many(EXTRA, TOKEN)?
                    .into_iter()
                    .map(Token::special),
            );
        }
        Ok(())
    }

    /// The older name of the extra tokens.
    fn take_additional(&mut self, file: &ConfigFile) -> Result<()> {
        if self.extra.is_empty() {
            let tokens = file.one_or_many(ADDITIONAL, TOKEN)?;
            self.extra.extend(tokens.into_iter().map(Token::special));
        }
        Ok(())
    }

    fn name(&mut self, name: &str, token: Option<AddedToken>) {
        match self.named.iter_mut().find(|(known, _)| known == name) {
            Some((_, place)) => *place = token,
            None => self.named.push((name.into(), token)),
        }
    }

    pub fn named(&self) -> impl Iterator<Item = (&str, &str)> {
        (self.named.iter())
            .filter_map(|(name, token)| Some((name.as_str(), token.as_ref()?.content.as_str())))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.named()
            .find(|(known, _)| *known == name)
            .map(|(_, token)| token)
    }

    fn all(&self) -> impl Iterator<Item = &AddedToken> {
        self.named
            .iter()
            .filter_map(|(_, token)| token.as_ref())
            .chain(&self.extra)
    }

    /// A token that the vocabulary lacks gets the next free id, whatever the files say.
    pub fn add_to(
        &self,
        codec: &mut tokenizers::Tokenizer,
        class: Class,
    ) -> tokenizers::Result<()> {
        let known = codec.get_added_vocabulary().get_added_tokens_decoder();
        let known =
            BTreeMap::from_iter(known.values().map(|token| (token.content.as_str(), token)));
        let is_new = |token: &&AddedToken| known.get(token.content.as_str()) != Some(token);
        let mut tokens = Vec::from_iter(self.added.values().filter(is_new).cloned());
        for token in &mut tokens {
            token.special |= self.named().any(|(_, content)| content == token.content);
        }
        let listed = HashSet::<&str>::from_iter(self.added.values().map(|it| &*it.content));
        let is_lacking = |token: &&AddedToken| {
            !known.contains_key(&*token.content) && !listed.contains(&*token.content)
        };
        // Of several spellings of one token, the last counts.
        for token in self.all().filter(is_lacking) {
            if !tokens.contains(token) {
                tokens.push(token.clone());
            }
        }
        let reset = self.all().filter(|_| class.resets_special_tokens());
        tokens.extend(reset.map(|token| AddedToken::from(&token.content, true)));
        codec.add_tokens(tokens).map(drop)
    }
}
