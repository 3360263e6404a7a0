//! A Bloom filter of the requests that a heap has had. Each call takes constant time.
//!
//! It errs for under 1% of new keys, by taking them for old. That costs a pool one trade.

const WORDS: usize = 1 << 13;
/// It starts afresh after this many keys, so a loop with more in a pass is not recognised.
const MOST_KEYS: usize = 4 * WORDS;

#[derive(Default)]
pub(super) struct Seen {
    /// Empty until the first key comes.
    words: Vec<u64>,
    /// The new keys until it starts afresh.
    room: usize,
}

/// A key's word, and its three bits there.
#[inline(always)]
fn bits_of(key: u64) -> (usize, u64) {
    let product = u128::from(key) * 0x9e37_79b9_7f4a_7c15;
    let hash = (product >> 64) as u64 ^ product as u64;
    let bit = |shift: u32| 1 << (hash >> shift & 63);
    ((hash >> 51) as usize % WORDS, bit(45) | bit(39) | bit(33))
}

impl Seen {
    /// Returns whether it had the key already.
    #[inline(always)]
    pub(super) fn insert(&mut self, key: u64) -> bool {
        if self.room == 0 {
            self.start_afresh();
        }
        let (word, bits) = bits_of(key);
        let had = self.words[word] & bits == bits;
        if !had {
            self.words[word] |= bits;
            self.room -= 1;
        }
        had
    }

    #[cold]
    fn start_afresh(&mut self) {
        *self = Self { words: vec![0; WORDS], room: MOST_KEYS };
    }

    pub(super) fn contains(&self, key: u64) -> bool {
        let (word, bits) = bits_of(key);
        self.words.get(word).is_some_and(|word| word & bits == bits)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_knows_every_old_key_and_mistakes_few_new_ones() {
        // Sizes and live bytes are multiples of a page, as a rule.
        let key = |n: u64| (n % 7 + 1) << 45 | n << 13;
        let (mut seen, count) = (Seen::default(), MOST_KEYS as u64 - 1);
        (0..count).for_each(|n| _ = seen.insert(key(n)));
        assert!((0..count).all(|n| seen.contains(key(n))));
        let mistaken = (count..2 * count).filter(|&n| seen.contains(key(n))).count();
        assert!(mistaken < MOST_KEYS / 100, "{mistaken}");
    }
}
