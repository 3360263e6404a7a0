//! The kernel's view of this process's memory.

use std::fs;

use moorage::Address;

pub(crate) fn page() -> usize {
    rustix::param::page_size()
}

/// How many of the bytes are backed.
pub(crate) fn resident(address: Address, len: usize) -> usize {
    let mut pages = vec![0u8; len / page()];
    // SAFETY: the kernel writes one byte for each page.
    assert_eq!(unsafe { libc::mincore(address.as_ptr(), len, pages.as_mut_ptr()) }, 0);
    pages.iter().filter(|&&state| state & 1 == 1).count() * page()
}

/// The end of the kernel's mapping that holds `address`, and its flags.
pub(crate) fn mapping(address: Address) -> (usize, Vec<String>) {
    let smaps = fs::read_to_string("/proc/self/smaps").unwrap();
    let mut lines = smaps.lines();
    let hex = |text| usize::from_str_radix(text, 16).ok();
    let end = lines.find_map(|line| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        (hex(start)?..hex(end)?).contains(&address.0).then(|| hex(end))?
    });
    let flags = lines.find_map(|line| line.strip_prefix("VmFlags:")).unwrap();
    (end.unwrap(), flags.split_whitespace().map(String::from).collect())
}

pub(crate) fn has_flag(address: Address, flag: &str) -> bool {
    mapping(address).1.iter().any(|found| found == flag)
}

/// A size in `/proc/self/status`, in bytes.
pub(crate) fn status(name: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    value.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
}
