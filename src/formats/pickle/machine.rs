//! The stack machine that turns opcodes into nodes.

use super::{Id, Pickle, PickleNode, PickleObject};
use crate::error::bail;
use crate::{Error, Result, host};

const OPCODES_PER_CHECK: usize = 1 << 16;

pub(super) fn run<'a>(bytes: &mut &'a [u8], most_opcodes: usize) -> Result<Pickle<'a>> {
    let length = bytes.len();
    let mut machine = Machine { rest: bytes, ..Machine::default() };
    for count in 1..=most_opcodes.min(Id::MAX as usize) {
        if count.is_multiple_of(OPCODES_PER_CHECK) {
            host::check()?;
        }
        if machine.nodes.try_reserve(1).is_err() {
            bail!(NoSpace, "a pickle of {length} bytes does not fit in memory; free some");
        }
        let at = length - machine.rest.len();
        let damaged = || Error::Format(format!("it is cut short or damaged at byte {at}"));
        let [opcode] = machine.array().ok_or_else(damaged)?;
        if opcode == b'.' {
            let root = machine.stack.pop().ok_or_else(damaged)?;
            *bytes = machine.rest;
            return Ok(Pickle { nodes: machine.nodes, root });
        }
        machine.execute(opcode).ok_or_else(damaged)?;
    }
    bail!(Format, "it has more than the {most_opcodes} parts that a file of this size can hold")
}

#[derive(Default)]
struct Machine<'a> {
    rest: &'a [u8],
    nodes: Vec<PickleNode<'a>>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: Vec<Id>,
}

impl<'a> Machine<'a> {
    /// Each arm has the opcode's name in `pickletools`. `None` is any fault.
    fn execute(&mut self, opcode: u8) -> Option<()> {
        let node = match opcode {
            0x80 => return self.take(1).map(drop), // PROTO
            0x95 => return self.take(8).map(drop), // FRAME
            b'N' => PickleNode::None,
            0x88 => PickleNode::Bool(true),
            0x89 => PickleNode::Bool(false),
            b'K' => PickleNode::Int(self.unsigned(1)? as i64), // BININT1
            b'M' => PickleNode::Int(self.unsigned(2)? as i64), // BININT2
            b'J' => PickleNode::Int(i32::from_le_bytes(self.array()?).into()), // BININT
            0x8a => long(self.counted(1)?),                    // LONG1
            0x8b => long(self.counted(4)?),                    // LONG4
            b'G' => PickleNode::Float(f64::from_be_bytes(self.array()?)), // BINFLOAT
            0x8c | b'U' => text(self.counted(1)?),             // SHORT_BINUNICODE, SHORT_BINSTRING
            b'X' | b'T' => text(self.counted(4)?),             // BINUNICODE, BINSTRING
            0x8d => text(self.counted(8)?),                    // BINUNICODE8
            b'C' => PickleNode::Bytes(self.counted(1)?),       // SHORT_BINBYTES
            b'B' => PickleNode::Bytes(self.counted(4)?),       // BINBYTES
            0x8e | 0x96 => PickleNode::Bytes(self.counted(8)?), // BINBYTES8, BYTEARRAY8
            b')' | b']' | 0x8f => PickleNode::List(Vec::new()), // EMPTY_TUPLE, EMPTY_LIST, EMPTY_SET
            b't' | b'l' | 0x91 => PickleNode::List(self.pop_marked()?), // TUPLE, LIST, FROZENSET
            0x85..=0x87 => PickleNode::List(self.pop_many(usize::from(opcode - 0x84))?), // TUPLE1 to 3
            b'}' => PickleNode::Dict(Vec::new()), // EMPTY_DICT
            b'c' => self.line().and_then(|_module| self.line()).map(PickleNode::Global)?, // GLOBAL
            0x93 => self.stack_global()?,
            b'R' | 0x81 => self.object(2)?, // REDUCE, NEWOBJ
            0x92 => self.object(3)?,        // NEWOBJ_EX
            _ => return self.rearrange(opcode),
        };
        self.stack.push(self.nodes.len() as Id);
        self.nodes.push(node);
        Some(())
    }

    /// The opcodes that make no node.
    fn rearrange(&mut self, opcode: u8) -> Option<()> {
        match opcode {
            b'(' => self.marks.push(self.stack.len()), // MARK
            b'0' => _ = self.stack.pop()?,             // POP
            b'1' => _ = self.pop_marked()?,            // POP_MARK
            b'2' => self.stack.push(self.top()?),      // DUP
            0x94 => self.memo.push(self.top()?),       // MEMOIZE
            b'q' => self.put(1)?,                      // BINPUT
            b'r' => self.put(4)?,                      // LONG_BINPUT
            b'h' => self.get(1)?,                      // BINGET
            b'j' => self.get(4)?,                      // LONG_BINGET
            b'Q' | 0x98 => _ = self.top()?,            // BINPERSID, READONLY_BUFFER: left as is
            b'a' => self.pop_many(1).and_then(|ids| self.append(ids))?, // APPEND
            b'e' | 0x90 => self.pop_marked().and_then(|ids| self.append(ids))?, // APPENDS, ADDITEMS
            b's' => self.pop_many(2).and_then(|ids| self.set(ids))?, // SETITEM
            b'u' => self.pop_marked().and_then(|ids| self.set(ids))?, // SETITEMS
            b'b' => self.build()?,
            _ => return None,
        }
        Some(())
    }

    fn stack_global(&mut self) -> Option<PickleNode<'a>> {
        let module_and_name = self.pop_many(2)?;
        let PickleNode::Text(name) = self.nodes[module_and_name[1] as usize] else { return None };
        Some(PickleNode::Global(name))
    }

    fn object(&mut self, operands: usize) -> Option<PickleNode<'a>> {
        let operands = self.pop_many(operands)?;
        let (callee, args) = (operands[0], operands[1]);
        let (state, items, entries) = Default::default();
        Some(PickleNode::Object(Box::new(PickleObject { callee, args, state, items, entries })))
    }

    fn build(&mut self) -> Option<()> {
        let state = self.stack.pop()?;
        let PickleNode::Object(object) = self.target()? else { return None };
        object.state = Some(state);
        Some(())
    }

    fn append(&mut self, ids: Vec<Id>) -> Option<()> {
        match self.target()? {
            PickleNode::List(items) => items.extend(ids),
            PickleNode::Object(object) => object.items.extend(ids),
            _ => return None,
        }
        Some(())
    }

    fn set(&mut self, ids: Vec<Id>) -> Option<()> {
        match self.target().filter(|_| ids.len().is_multiple_of(2))? {
            PickleNode::Dict(entries) => entries.extend(ids),
            PickleNode::Object(object) => object.entries.extend(ids),
            _ => return None,
        }
        Some(())
    }

    /// Picklers number the memo upwards from 0, so a gap is a fault and not an allocation.
    fn put(&mut self, width: usize) -> Option<()> {
        let (at, id) = (self.unsigned(width)?, self.top()?);
        if at == self.memo.len() {
            self.memo.push(id);
        }
        *self.memo.get_mut(at)? = id;
        Some(())
    }

    fn get(&mut self, width: usize) -> Option<()> {
        let at = self.unsigned(width)?;
        self.stack.push(*self.memo.get(at)?);
        Some(())
    }

    fn top(&self) -> Option<Id> {
        self.stack.last().copied()
    }

    fn target(&mut self) -> Option<&mut PickleNode<'a>> {
        let id = self.top()?;
        self.nodes.get_mut(id as usize)
    }

    fn pop_many(&mut self, count: usize) -> Option<Vec<Id>> {
        let start = self.stack.len().checked_sub(count)?;
        Some(self.stack.drain(start..).collect())
    }

    fn pop_marked(&mut self) -> Option<Vec<Id>> {
        let mark = self.marks.pop()?;
        self.pop_many(self.stack.len().checked_sub(mark)?)
    }

    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..count)
    }

    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N)?.try_into().ok()
    }

    fn unsigned(&mut self, width: usize) -> Option<usize> {
        let mut bytes = [0; 8];
        bytes[..width].copy_from_slice(self.take(width)?);
        u64::from_le_bytes(bytes).try_into().ok()
    }

    /// Bytes that follow their count.
    fn counted(&mut self, width: usize) -> Option<&'a [u8]> {
        let count = self.unsigned(width)?;
        self.take(count)
    }

    fn line(&mut self) -> Option<&'a str> {
        let end = self.rest.iter().position(|&byte| byte == b'\n')?;
        str::from_utf8(&self.take(end + 1)?[..end]).ok()
    }
}

/// Python's strings may hold lone surrogates, which UTF-8 may not.
fn text(bytes: &[u8]) -> PickleNode<'_> {
    str::from_utf8(bytes).map_or(PickleNode::Bytes(bytes), PickleNode::Text)
}

/// A little-endian integer in two's complement.
fn long(bytes: &[u8]) -> PickleNode<'static> {
    let is_negative = bytes.last().is_some_and(|&byte| byte >= 0x80);
    let mut wide = [if is_negative { 0xff } else { 0 }; 8];
    let Some(low) = wide.get_mut(..bytes.len()) else { return PickleNode::Opaque };
    low.copy_from_slice(bytes);
    PickleNode::Int(i64::from_le_bytes(wide))
}
