//! Python's pickle format, read as plain data. Nothing in a file is ever run or looked up.
//!
//! A snapshot is mostly references to stack frames that it has already given. Values here are
//! indices, so a reference costs nothing, where a reader that builds a tree would copy each one.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

const DEEPEST_NESTING: usize = 1000;
/// Real snapshots have one for each few bytes. This bounds the memory that a file can claim.
const MOST_VALUES: usize = 1 << 27;

#[derive(Clone, Copy, Debug)]
pub(super) enum Value<'a> {
    Integer(i64),
    Text(&'a [u8]),
    /// A list or a tuple, by its index.
    Sequence(u32),
    /// Its keys and values alternate.
    Dictionary(u32),
    /// A value that no trace needs, such as a float.
    Other,
}

pub(super) struct Pickle<'a> {
    containers: Vec<Vec<Value<'a>>>,
    pub(super) root: Value<'a>,
}

impl<'a> Pickle<'a> {
    pub(super) fn parse(bytes: &'a [u8]) -> Result<Self> {
        let mut machine = Machine { rest: bytes, ..Machine::default() };
        for _ in 0..MOST_VALUES {
            let offset = bytes.len() - machine.rest.len();
            if let Some(root) = machine.step().with_context(|| format!("byte {offset}"))? {
                return Ok(Self { containers: machine.containers, root });
            }
        }
        bail!("it has more than {MOST_VALUES} values")
    }

    pub(super) fn items(&self, value: Value<'a>) -> Option<&[Value<'a>]> {
        let Value::Sequence(index) = value else { return None };
        Some(&self.containers[index as usize])
    }

    /// Looks at the first entries only, so that a shared, huge dictionary cannot make reading slow.
    pub(super) fn get(&self, value: Value<'a>, key: &str) -> Option<Value<'a>> {
        let Value::Dictionary(index) = value else { return None };
        let mut pairs = self.containers[index as usize].chunks_exact(2).take(64);
        pairs
            .find(|pair| matches!(pair[0], Value::Text(it) if it == key.as_bytes()))
            .map(|it| it[1])
    }
}

#[derive(Default)]
struct Machine<'a> {
    rest: &'a [u8],
    stack: Vec<Value<'a>>,
    marks: Vec<usize>,
    memo: HashMap<u64, Value<'a>>,
    containers: Vec<Vec<Value<'a>>>,
}

impl<'a> Machine<'a> {
    /// Runs one opcode, and gives the result at the last.
    fn step(&mut self) -> Result<Option<Value<'a>>> {
        let value = match self.bytes(1)?[0] {
            b'.' => return self.top().map(Some),
            b'N' | 0x88 | 0x89 => Value::Other,
            b'G' => self.bytes(8).map(|_| Value::Other)?,
            b'K' => Value::Integer(self.unsigned(1)? as i64),
            b'M' => Value::Integer(self.unsigned(2)? as i64),
            b'J' => Value::Integer((self.unsigned(4)? as i32).into()),
            0x8A => long(self.counted(1)?),
            0x8C | b'C' | b'U' => Value::Text(self.counted(1)?),
            b'X' | b'B' | b'T' => Value::Text(self.counted(4)?),
            0x8D | 0x8E => Value::Text(self.counted(8)?),
            b'}' => Value::Dictionary(self.container(Vec::new())),
            b']' | b')' | 0x8F => Value::Sequence(self.container(Vec::new())),
            opcode @ (b't' | 0x85..=0x87) => {
                let items = self.pop((opcode != b't').then(|| usize::from(opcode - 0x84)))?;
                Value::Sequence(self.container(items))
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

    fn container(&mut self, items: Vec<Value<'a>>) -> u32 {
        self.containers.push(items);
        self.containers.len() as u32 - 1
    }

    fn top(&self) -> Result<Value<'a>> {
        self.stack.last().copied().context("its stack is empty")
    }

    /// Takes `count` values, or with `None` those since the last mark.
    fn pop(&mut self, count: Option<usize>) -> Result<Vec<Value<'a>>> {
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
        self.containers[index as usize].extend(items);
        Ok(())
    }

    fn remember(&mut self, key: u64) -> Result<()> {
        self.memo.insert(key, self.top()?);
        Ok(())
    }

    fn recall(&mut self, width: usize) -> Result<Value<'a>> {
        let key = self.unsigned(width)?;
        self.memo.get(&key).copied().context("it refers to a value that it never gave")
    }
}

/// Little-endian two's complement. An unsigned 64-bit value keeps its bits.
fn long(bytes: &[u8]) -> Value<'static> {
    let bytes = if let [low @ .., 0] = bytes
        && low.len() == 8
    {
        low
    } else {
        bytes
    };
    if bytes.len() > 8 {
        return Value::Other;
    }
    let sign = if bytes.last().is_some_and(|&byte| byte >= 0x80) { -1 } else { 0 };
    Value::Integer(bytes.iter().rev().fold(sign, |value, &byte| value << 8 | i64::from(byte)))
}
