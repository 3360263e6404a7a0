//! Python's pickle format, read as plain data. Nothing in a file is ever run or looked up.
//!
//! A snapshot is mostly references to stack frames that it has already given. Values here are
//! indices, so a reference costs nothing, where a reader that builds a tree would copy each one.

use anyhow::{Context, Result, bail, ensure};

const DEEPEST_NESTING: usize = 1000;
/// Real snapshots have one for each few bytes. This bounds the memory that a file can claim.
const MOST_VALUES: usize = 1 << 27;

/// It has eight bytes, since most of a snapshot's memory is lists of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Value {
    /// A small integer, or a boolean.
    Short(i32),
    /// The others are indices into the pickle's tables.
    Long(u32),
    Text(u32),
    /// A list or a tuple.
    Sequence(u32),
    /// Its keys and values alternate.
    Dictionary(u32),
    /// A value that no trace needs, such as a float.
    Other,
}

#[derive(Default)]
pub(super) struct Pickle<'a> {
    longs: Vec<i64>,
    texts: Vec<&'a [u8]>,
    containers: Vec<Vec<Value>>,
}

impl<'a> Pickle<'a> {
    /// Also gives the outermost value.
    pub(super) fn parse(bytes: &'a [u8]) -> Result<(Self, Value)> {
        let mut machine = Machine { rest: bytes, ..Machine::default() };
        for _ in 0..MOST_VALUES {
            let offset = bytes.len() - machine.rest.len();
            if let Some(root) = machine.step().with_context(|| format!("byte {offset}"))? {
                return Ok((machine.made, root));
            }
        }
        bail!("it has more than {MOST_VALUES} values")
    }

    pub(super) fn integer(&self, value: Value) -> Option<i64> {
        match value {
            Value::Short(it) => Some(it.into()),
            Value::Long(index) => Some(self.longs[index as usize]),
            _ => None,
        }
    }

    pub(super) fn text(&self, value: Value) -> Option<&'a [u8]> {
        let Value::Text(index) = value else { return None };
        Some(self.texts[index as usize])
    }

    pub(super) fn items(&self, value: Value) -> Option<&[Value]> {
        let Value::Sequence(index) = value else { return None };
        Some(&self.containers[index as usize])
    }

    /// Looks at the first entries only, so that a shared, huge dictionary cannot make reading slow.
    pub(super) fn get(&self, value: Value, key: &str) -> Option<Value> {
        let Value::Dictionary(index) = value else { return None };
        let mut pairs = self.containers[index as usize].chunks_exact(2).take(64);
        pairs.find(|pair| self.text(pair[0]) == Some(key.as_bytes())).map(|pair| pair[1])
    }
}

#[derive(Default)]
struct Machine<'a> {
    rest: &'a [u8],
    stack: Vec<Value>,
    marks: Vec<usize>,
    /// By their numbers, which Python gives in order, from 0 or from 1.
    memo: Vec<Option<Value>>,
    made: Pickle<'a>,
}

/// Adds to a table, and gives the index. There are fewer than `MOST_VALUES`.
fn enter<T>(table: &mut Vec<T>, item: T) -> u32 {
    table.push(item);
    table.len() as u32 - 1
}

impl<'a> Machine<'a> {
    /// Runs one opcode, and gives the result at the last.
    fn step(&mut self) -> Result<Option<Value>> {
        let value = match self.bytes(1)?[0] {
            b'.' => return self.top().map(Some),
            b'N' => Value::Other,
            opcode @ (0x88 | 0x89) => Value::Short((opcode == 0x88).into()),
            b'G' => self.bytes(8).map(|_| Value::Other)?,
            b'K' => Value::Short(self.unsigned(1)? as i32),
            b'M' => Value::Short(self.unsigned(2)? as i32),
            b'J' => Value::Short(self.unsigned(4)? as i32),
            0x8A => long(self.counted(1)?)
                .map_or(Value::Other, |it| Value::Long(enter(&mut self.made.longs, it))),
            0x8C | b'C' | b'U' => self.text(1)?,
            b'X' | b'B' | b'T' => self.text(4)?,
            0x8D | 0x8E => self.text(8)?,
            b'}' => Value::Dictionary(enter(&mut self.made.containers, Vec::new())),
            b']' | b')' | 0x8F => Value::Sequence(enter(&mut self.made.containers, Vec::new())),
            opcode @ (b't' | 0x85..=0x87) => {
                let items = self.pop((opcode != b't').then(|| usize::from(opcode - 0x84)))?;
                Value::Sequence(enter(&mut self.made.containers, items))
            }
            b'h' => self.recall(1)?,
            b'j' => self.recall(4)?,
            opcode => return self.act(opcode).map(|()| None),
        };
        self.stack.push(value);
        Ok(None)
    }

    /// Runs an opcode that makes no value.
    fn act(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            0x80 => self.bytes(1).map(drop),
            0x95 => self.bytes(8).map(drop),
            b'(' => {
                ensure!(
                    self.marks.len() < DEEPEST_NESTING,
                    "it nests more than {DEEPEST_NESTING} deep"
                );
                self.marks.push(self.stack.len());
                Ok(())
            }
            0x94 => self.remember(self.memo.len() as u64),
            b'q' => self.unsigned(1).and_then(|key| self.remember(key)),
            b'r' => self.unsigned(4).and_then(|key| self.remember(key)),
            b'a' => self.extend(Some(1)),
            b's' => self.extend(Some(2)),
            b'e' | b'u' | 0x90 => self.extend(None),
            b'c' | b'i' | b'o' | b'R' | b'b' | b'P' | b'Q' | 0x81..=0x84 | 0x92 | 0x93 => {
                bail!("it asks for a class or a function, and a pickle is only read as plain data")
            }
            _ => bail!("the opcode {opcode:#04x} is not one that a snapshot uses"),
        }
    }

    fn bytes(&mut self, count: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..count).context("it ends early")
    }

    fn unsigned(&mut self, width: usize) -> Result<u64> {
        Ok(self.bytes(width)?.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    fn counted(&mut self, width: usize) -> Result<&'a [u8]> {
        let count = self.unsigned(width)?;
        self.bytes(count as usize)
    }

    fn text(&mut self, width: usize) -> Result<Value> {
        self.counted(width).map(|text| Value::Text(enter(&mut self.made.texts, text)))
    }

    fn top(&self) -> Result<Value> {
        self.stack.last().copied().context("its stack is empty")
    }

    /// Takes `count` values, or with `None` those since the last mark.
    fn pop(&mut self, count: Option<usize>) -> Result<Vec<Value>> {
        let start =
            count.map_or_else(|| self.marks.pop(), |count| self.stack.len().checked_sub(count));
        let start =
            start.filter(|&start| start <= self.stack.len()).context("its stack is too short")?;
        Ok(self.stack.split_off(start))
    }

    fn extend(&mut self, count: Option<usize>) -> Result<()> {
        let items = self.pop(count)?;
        let (Value::Sequence(index) | Value::Dictionary(index)) = self.top()? else {
            bail!("it adds to a value that is no list or dictionary");
        };
        match &mut self.made.containers[index as usize] {
            empty if empty.is_empty() => *empty = items,
            begun => begun.extend(items),
        }
        Ok(())
    }

    fn remember(&mut self, key: u64) -> Result<()> {
        let (key, value) = (key as usize, self.top()?);
        ensure!(key <= self.memo.len() + 1, "it numbers its values out of order");
        self.memo.resize(self.memo.len().max(key + 1), None);
        self.memo[key] = Some(value);
        Ok(())
    }

    fn recall(&mut self, width: usize) -> Result<Value> {
        let key = self.unsigned(width)? as usize;
        self.memo.get(key).copied().flatten().context("it refers to a value that it never gave")
    }
}

/// Little-endian two's complement. An unsigned 64-bit value keeps its bits.
fn long(bytes: &[u8]) -> Option<i64> {
    let bytes = if let [low @ .., 0] = bytes
        && low.len() == 8
    {
        low
    } else {
        bytes
    };
    if bytes.len() > 8 {
        return None;
    }
    let sign = if bytes.last().is_some_and(|&byte| byte >= 0x80) { -1 } else { 0 };
    Some(bytes.iter().rev().fold(sign, |value, &byte| value << 8 | i64::from(byte)))
}
