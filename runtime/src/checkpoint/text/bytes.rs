//! The vocabulary token by token, as grammars and logprobs need it.

use tokenizers::{Decoder, DecoderWrapper};

use super::Tokenizer;

impl Tokenizer {
    /// The bytes that each id adds to a text, which need not be whole characters. A special token has its name.
    pub fn token_bytes(&self) -> Vec<Vec<u8>> {
        let (codec, added) = (&self.0.codec, self.0.codec.get_added_tokens_decoder());
        let steps = codec.get_decoder().map(steps_of).unwrap_or_default();
        let is_byte_level = steps
            .iter()
            .any(|it| matches!(it, DecoderWrapper::ByteLevel(_)));
        let falls_back = steps
            .iter()
            .any(|it| matches!(it, DecoderWrapper::ByteFallback(_)));
        let unprintable = Vec::from_iter(
            (0..=u8::MAX).filter(|byte| !matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..)),
        );
        // A byte-level vocabulary spells those with the characters from U+0100 on.
        let byte_of = |letter: char| match u8::try_from(letter) {
            Ok(byte) => (!unprintable.contains(&byte)).then_some(byte),
            Err(_) => unprintable.get(letter as usize - 0x100).copied(),
        };
        let bytes_of = |piece: String| -> Option<Vec<u8>> {
            if is_byte_level {
                let bytes = Option::from_iter(piece.chars().map(byte_of));
                return bytes.or(Some(piece.into()));
            }
            let digits = piece
                .strip_prefix("<0x")
                .and_then(|it| it.strip_suffix('>'));
            if let Some(Ok(byte)) = digits
                .filter(|_| falls_back)
                .map(|it| u8::from_str_radix(it, 16))
            {
                return Some(vec![byte]);
            }
            // A first word would lose its space.
            let text = match codec.get_decoder() {
                Some(decoder) => decoder.decode(vec!["a".into(), piece]).ok()?,
                None => format!("a {piece}"),
            };
            Some(text.strip_prefix('a')?.into())
        };
        let vocabulary = codec.get_vocab(true);
        let mut all = vec![Vec::new(); vocabulary.values().max().map_or(0, |&id| id as usize + 1)];
        for (piece, id) in vocabulary {
            all[id as usize] = match added.get(&id).is_some_and(|token| token.special) {
                true => piece.into(),
                false => bytes_of(piece).unwrap_or_default(),
            };
        }
        all
    }

    /// The tokens that are matched whole before a text is split, such as `<think>`, with their ids.
    pub fn added_tokens(&self) -> impl Iterator<Item = (&str, u32)> {
        let added = self.0.codec.get_added_vocabulary().get_vocab();
        added.iter().map(|(text, &id)| (text.as_str(), id))
    }

    /// A token as the vocabulary spells it, such as `Ġthe`.
    pub fn id_to_token(&self, id: u32) -> Option<String> {
        self.0.codec.id_to_token(id)
    }
}

fn steps_of(decoder: &DecoderWrapper) -> Vec<&DecoderWrapper> {
    match decoder {
        DecoderWrapper::Sequence(all) => all.get_decoders().iter().flat_map(steps_of).collect(),
        one => vec![one],
    }
}
