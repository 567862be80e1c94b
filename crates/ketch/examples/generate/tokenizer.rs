//! Just enough of SmolLM2's byte-pair encoding for this example. An application would use the `tokenizers` crate.

use std::collections::HashMap;

use serde_json::Value;

use crate::Result;

pub struct Tokenizer {
    ids: HashMap<String, i64>,
    spellings: HashMap<i64, String>,
    /// The earlier a pair of pieces is listed, the sooner it is joined.
    merges: HashMap<(String, String), usize>,
    /// The character that stands for each byte in a piece.
    alphabet: Vec<char>,
}

impl Tokenizer {
    pub fn new(file: &Value) -> Result<Self> {
        let merges: Vec<(String, String)> = serde_json::from_value(file["model"]["merges"].clone())?;
        let mut spare = '\u{100}'..;
        let is_visible = |c: char| !c.is_control() && !c.is_whitespace() && c != '\u{ad}';
        let alphabet = ('\0'..='\u{ff}').flat_map(|c| if is_visible(c) { Some(c) } else { spare.next() }).collect();
        let ids: HashMap<String, i64> = serde_json::from_value(file["model"]["vocab"].clone())?;
        let spellings = ids.iter().map(|(piece, &id)| (id, piece.clone())).collect();
        Ok(Self { ids, spellings, merges: merges.into_iter().zip(0..).collect(), alphabet })
    }

    /// A user's turn, and the start of the assistant's.
    pub fn chat(&self, question: &str) -> Result<Vec<i64>> {
        let text = |text: &str| words(text).into_iter().flat_map(|word| self.pieces(word)).collect::<Vec<_>>();
        let (start, end) = (vec!["<|im_start|>".to_owned()], vec!["<|im_end|>".to_owned()]);
        let pieces = [start.clone(), text("user\n"), text(question), end, text("\n"), start, text("assistant\n")];
        let id = |piece: &String| Ok(*self.ids.get(piece).ok_or(format!("no token stands for {piece:?}"))?);
        pieces.iter().flatten().map(id).collect()
    }

    fn pieces(&self, word: &str) -> Vec<String> {
        let mut pieces: Vec<_> = word.bytes().map(|byte| self.alphabet[usize::from(byte)].to_string()).collect();
        let rank = |pair: &[String]| self.merges.get(&(pair[0].clone(), pair[1].clone()));
        while let Some((_, first)) = pieces.windows(2).zip(0..).filter_map(|(pair, at)| Some((rank(pair)?, at))).min() {
            let second = pieces.remove(first + 1);
            pieces[first] += &second;
        }
        pieces
    }

    pub fn bytes(&self, token: i64) -> Vec<u8> {
        let piece = self.spellings.get(&token).map_or("", String::as_str);
        piece.chars().flat_map(|c| self.alphabet.iter().position(|&known| known == c)).map(|byte| byte as u8).collect()
    }
}

/// Single digits, and runs of letters or of signs with the space or apostrophe before them.
fn words(text: &str) -> Vec<&str> {
    let joins = |a: char, b: char| match a {
        _ if a.is_numeric() || b.is_numeric() || b.is_whitespace() => false,
        ' ' => true,
        '\'' if b.is_alphabetic() => true,
        _ => !a.is_whitespace() && a.is_alphabetic() == b.is_alphabetic(),
    };
    let characters: Vec<_> = text.char_indices().collect();
    let word = |run: &[(usize, char)]| &text[run[0].0..][..run.iter().map(|(_, c)| c.len_utf8()).sum()];
    characters.chunk_by(|a, b| joins(a.1, b.1)).map(word).collect()
}
