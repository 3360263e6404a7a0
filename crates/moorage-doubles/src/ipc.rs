//! The classic IPC handle. It names a file that the exporting process holds open.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use crate::access::Sort;
use crate::entry::{Out, entries};
use crate::mapping::Physical;
use crate::settings::is_hip_5;
use crate::state::{State, host_page, state};
use crate::status::*;

const MAGIC: u64 = u64::from_le_bytes(*b"a double");

/// As in C, it has 64 bytes and no alignment.
#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Handle {
    magic: u64,
    process: u32,
    descriptor: i32,
    /// Tells the file from a later one with the same descriptor.
    inode: u64,
    len: usize,
    _unused: [u8; 32],
}

/// A handle that one GPU has open. Opening it again gives the same address, and needs one more close.
pub(crate) struct Opened {
    start: usize,
    count: usize,
}

fn path(process: u32, descriptor: i32) -> String {
    format!("/proc/{process}/fd/{descriptor}")
}

impl State {
    /// Moves an allocation's bytes into a file, the first time. Most are never exported.
    fn share(&mut self, start: usize) -> Outcome<(i32, usize)> {
        let block = self.blocks.get(&start).filter(|block| block.sort == Sort::Device);
        let block = block.ok_or(INVALID_VALUE)?;
        if let Some(file) = &block.file {
            return Ok((file.as_raw_fd(), block.len));
        }
        let mut physical = Physical::shared(block.len.next_multiple_of(host_page()))?;
        let mut bytes = vec![0; block.len];
        self.read(start, &mut bytes);
        self.blocks.entry(start).and_modify(|block| {
            (block.bytes, block.file) = (physical.bytes, physical.file.take());
            block.owners.push(Box::new(physical));
        });
        self.write(start, &bytes);
        self.share(start)
    }
}

entries! {
    fn cuIpcGetMemHandle | hipIpcGetMemHandle(handle: Out<Handle>, start: usize) {
        let mut state = state();
        state.current()?;
        let (process, (descriptor, len)) = (std::process::id(), state.share(start)?);
        let inode = fs::metadata(path(process, descriptor)).or(Err(NOT_SUPPORTED))?.ino();
        handle.set(Handle { magic: MAGIC, process, descriptor, inode, len, _unused: [0; 32] })
    }

    fn cuIpcOpenMemHandle_v2 | hipIpcOpenMemHandle(start: Out<usize>, handle: Handle, flags: u32) {
        let Handle { magic, process, descriptor, inode, len, .. } = handle;
        let mut state = state();
        let gpu = state.current()?;
        // ROCm 6 renumbered the one flag, and each version demands its own.
        require(magic == MAGIC && flags == u32::from(!is_hip_5()), INVALID_VALUE)?;
        require(process != std::process::id(), INVALID_CONTEXT)?;
        if let Some(opened) = state.opened.get_mut(&(gpu, inode)) {
            opened.count += 1;
            return start.set(opened.start);
        }
        let path = path(process, descriptor);
        require(fs::metadata(&path).is_ok_and(|found| found.ino() == inode), INVALID_HANDLE)?;
        let file = File::options().read(true).write(true).open(path).or(Err(INVALID_HANDLE))?;
        let physical = Physical::import(file)?;
        require(len <= physical.len, INVALID_VALUE)?;
        let bytes = physical.bytes;
        state.opened.insert((gpu, inode), Opened { start: bytes.0, count: 1 });
        start.set(state.add_block(Sort::Opened, gpu, (bytes.0, len), bytes, physical))
    }

    fn cuIpcCloseMemHandle | hipIpcCloseMemHandle(start: usize) {
        let mut state = state();
        state.current()?;
        let opened = state.opened.values_mut().find(|it| it.start == start).ok_or(INVALID_VALUE)?;
        opened.count -= 1;
        if opened.count > 0 {
            return Ok(());
        }
        state.opened.retain(|_, it| it.count > 0);
        state.remove_block(start, &[Sort::Opened])
    }
}
