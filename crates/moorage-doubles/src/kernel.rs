//! Modules, and the one kernel that has a twin in Rust.

use std::ffi::{CStr, c_char, c_void};

use crate::entry::{Out, entries};
use crate::graph::Footprint;
use crate::state::state;
use crate::status::*;

/// The PTX of `add_u32(data: *mut u32, value: u32, count: u32)`, which adds `value` to `count`
/// words with one thread for each. The double runs its twin for any entry of that name.
pub const ADD_U32_PTX: &str = include_str!("add_u32.ptx");

fn add_u32(data: usize, value: u32, count: usize) {
    let (state, mut bytes) = (state(), vec![0; count * 4]);
    state.read(data, &mut bytes);
    for word in bytes.as_chunks_mut().0 {
        *word = u32::from_ne_bytes(*word).wrapping_add(value).to_ne_bytes();
    }
    state.write(data, &bytes);
}

entries! {
    fn cuModuleLoadData(out: Out<usize>, image: *const c_char) {
        let mut state = state();
        state.current()?;
        require(!image.is_null(), INVALID_VALUE)?;
        // SAFETY: PTX is a C string, and a binary image has a zero in its header.
        let text = unsafe { CStr::from_ptr(image) }.to_string_lossy().into_owned();
        require(text.contains(".version"), INVALID_IMAGE)?;
        let module = state.handle();
        state.modules.insert(module, text);
        out.set(module)
    }

    fn cuModuleUnload(module: usize) {
        require(state().modules.remove(&module).is_some(), INVALID_HANDLE)
    }

    fn cuModuleGetFunction(function: Out<usize>, module: usize, name: *const c_char) {
        require(!name.is_null(), INVALID_VALUE)?;
        // SAFETY: the caller passes a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let state = state();
        let text = state.modules.get(&module).ok_or(INVALID_HANDLE)?;
        require(text.contains(&format!(".entry {name}(")), NOT_FOUND)?;
        require(name == "add_u32", NOT_SUPPORTED)?;
        // With one kernel, the module's handle can stand for it.
        function.set(module)
    }

    fn cuLaunchKernel(
        function: usize,
        blocks: u32,
        blocks_y: u32,
        blocks_z: u32,
        threads: u32,
        threads_y: u32,
        threads_z: u32,
        _shared_bytes: u32,
        stream: usize,
        arguments: Option<&[*const c_void; 3]>,
        _extra: usize,
    ) {
        let mut state = state();
        let gpu = state.current()?;
        require(state.modules.contains_key(&function), INVALID_HANDLE)?;
        require(state.line(stream)?.gpu == gpu, INVALID_HANDLE)?;
        require(blocks > 0 && (1..=1024).contains(&threads), INVALID_VALUE)?;
        require([blocks_y, blocks_z, threads_y, threads_z] == [1; 4], NOT_SUPPORTED)?;
        let [data, value, count] = *arguments.ok_or(INVALID_VALUE)?;
        // SAFETY: each points to the kernel's parameter in that place.
        let (data, value, count) =
            unsafe { (*data.cast::<usize>(), *value.cast::<u32>(), *count.cast::<u32>()) };
        let count = count.min(blocks.saturating_mul(threads)) as usize;
        let len = count * 4;
        if state.check_access(1 << gpu, data, len).and(state.check_writable(gpu, data, len)).is_err() {
            crash(format!("a kernel on GPU {gpu} cannot reach {count} words at {data:#x}"));
        }
        let footprint = Footprint::writing(data, count * 4);
        state.enqueue_touching(stream, footprint, move || add_u32(data, value, count))
    }
}
