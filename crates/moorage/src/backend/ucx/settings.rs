//! What Moorage changes in UCX's settings. A variable that the user has set always wins.

use std::ffi::{CStr, c_uint};
use std::fs;
use std::path::Path;

use super::process::Bypass;

/// The changes for one context, and what follows from them.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Settings {
    /// Names and values for `ucp_config_modify`.
    pub(super) changes: Vec<(&'static CStr, &'static CStr)>,
    /// Whether a transfer from unregistered memory would register it with a card each time.
    pub(super) registers_each_transfer: bool,
    /// Whether mappings of host memory may share a key or pinned pages, as in a cache.
    pub(super) shares_keys: bool,
}

impl Settings {
    /// `variable` looks one up in the environment.
    pub(super) fn choose(
        version: [c_uint; 3],
        has_card: bool,
        detects_dead_peers: bool,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Self {
        let mut changes = Vec::new();
        // UCX also takes a transport's setting without the transport's prefix.
        let mut change = |prefix: &str, name: &str, key, value| {
            if [prefix, ""].iter().all(|it| variable(&format!("UCX_{it}{name}")).is_none()) {
                changes.push((key, value));
            }
        };
        // UCX's cache would keep keys alive, and pages pinned, after deregistration.
        change("", "RCACHE_ENABLE", c"RCACHE_ENABLE", c"n");
        let is_off = |name| variable(name).is_none_or(|it| means_off(&it));
        let is_cache_off = is_off("UCX_RCACHE_ENABLE");
        // With global addressing, one key opens the whole process.
        let mut shares_keys = !is_cache_off || !is_off("UCX_GVA_ENABLE");
        // Older releases warn about a setting that no transport took, hence the conditions.
        let registers_each_transfer = has_card && is_cache_off;
        if registers_each_transfer {
            // Without a cache UCX adds the price of a registration to that of zero-copy, even for
            // registered memory, and so always copies. Moorage sends from no other memory.
            match version {
                [1, ..=13, _] => {}
                [1, 14 | 15, _] => {
                    change("IB_", "MEM_REG_OVERHEAD", c"MEM_REG_OVERHEAD", c"0");
                    change("IB_", "MEM_REG_GROWTH", c"MEM_REG_GROWTH", c"0");
                }
                _ => {
                    change("IB_", "MEM_REG_OVERHEAD", c"IB_MEM_REG_OVERHEAD", c"0");
                    change("IB_", "MEM_REG_GROWTH", c"IB_MEM_REG_GROWTH", c"0");
                }
            }
            // These releases have a second cache, in their InfiniBand layer.
            if version < [1, 16, 0] {
                change("IB_", "REG_METHODS", c"REG_METHODS", c"direct");
                let methods =
                    variable("UCX_IB_REG_METHODS").or_else(|| variable("UCX_REG_METHODS"));
                shares_keys |= methods.is_some_and(|it| it != "direct");
            }
        }
        // Otherwise an endpoint that detects dead peers cannot use shared memory.
        if detects_dead_peers && variable("UCX_TLS").is_none_or(|it| allows_shared_memory(&it)) {
            change("MM_", "ERROR_HANDLING", c"MM_ERROR_HANDLING", c"y");
        }
        Self { changes, registers_each_transfer, shares_keys }
    }
}

/// Whether a value of `UCX_TLS` may allow a transport that any of `aliases` turns on, and any of
/// `exclusions` turns off. A leading `^` lists what is left out.
fn allows(transports: &str, aliases: &[&str], exclusions: &[&str]) -> bool {
    let names =
        |list: &str, wanted: &[&str]| list.split(',').any(|name| wanted.contains(&name.trim()));
    match transports.strip_prefix('^') {
        Some(excluded) => !names(excluded, exclusions),
        None => names(transports, &["all"]) || names(transports, aliases),
    }
}

fn allows_shared_memory(transports: &str) -> bool {
    allows(transports, &["sm", "shm", "mm", "posix", "sysv"], &["sm", "shm", "mm"])
}

/// The most that the transports may allow. A name that we do not know counts as a way round.
pub(super) fn bypass(has_gpu: bool, variable: impl Fn(&str) -> Option<String>) -> Bypass {
    const THROUGH_THE_WORKER: [&str; 20] = [
        "self",
        "tcp",
        "ib",
        "rc",
        "rc_v",
        "rc_x",
        "rc_verbs",
        "rc_mlx5",
        "ud",
        "ud_v",
        "ud_x",
        "ud_verbs",
        "ud_mlx5",
        "dc",
        "dc_x",
        "dc_mlx5",
        "srd",
        "cuda_copy",
        "gdr_copy",
        "rocm_copy",
    ];
    const CUDA_IPC: [&str; 2] = ["cuda", "cuda_ipc"];
    let transports = variable("UCX_TLS").unwrap_or("all".into());
    if transports.split(',').all(|name| THROUGH_THE_WORKER.contains(&name)) {
        return Bypass::None;
    }
    let is_nvlink_off = variable("UCX_CUDA_IPC_ENABLE_MNNVL").is_some_and(|it| means_off(&it));
    if has_gpu && !is_nvlink_off && allows(&transports, &CUDA_IPC, &CUDA_IPC) {
        Bypass::Anywhere
    } else {
        Bypass::OnThisMachine
    }
}

fn means_off(value: &str) -> bool {
    ["n", "no", "off", "0"].contains(&&*value.to_lowercase())
}

/// How many RDMA cards this process can see. UCX may use fewer.
pub(super) fn count_cards() -> usize {
    let files = fs::read_dir("/dev/infiniband").into_iter().flatten().flatten();
    files.filter(|file| file.file_name().as_encoded_bytes().starts_with(b"uverbs")).count()
}

/// Whether UCX may copy through the kernel module KNEM, for which it has one more cache before 1.16.
pub(super) fn has_knem_cache(version: [c_uint; 3]) -> bool {
    version < [1, 16, 0] && Path::new("/dev/knem").exists()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(minor: c_uint, has_card: bool, set: &[(&str, &str)]) -> Settings {
        let variable = |name: &str| set.iter().find(|it| it.0 == name).map(|it| it.1.to_owned());
        Settings::choose([1, minor, 0], has_card, false, variable)
    }

    fn changed(minor: c_uint, has_card: bool, set: &[(&str, &str)]) -> String {
        let changes = chosen(minor, has_card, set).changes;
        changes.iter().map(|it| it.0.to_str().unwrap()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn each_release_gets_the_settings_that_it_has() {
        assert_eq!(changed(13, false, &[]), "RCACHE_ENABLE");
        assert_eq!(changed(13, true, &[]), "RCACHE_ENABLE REG_METHODS");
        assert_eq!(
            changed(15, true, &[]),
            "RCACHE_ENABLE MEM_REG_OVERHEAD MEM_REG_GROWTH REG_METHODS"
        );
        assert_eq!(changed(16, true, &[]), "RCACHE_ENABLE IB_MEM_REG_OVERHEAD IB_MEM_REG_GROWTH");
    }

    #[test]
    fn the_users_variables_win() {
        assert_eq!(changed(13, true, &[("UCX_RCACHE_ENABLE", "y")]), "");
        assert_eq!(changed(13, true, &[("UCX_RCACHE_ENABLE", "No")]), "REG_METHODS");
        assert_eq!(changed(13, true, &[("UCX_IB_REG_METHODS", "rcache")]), "RCACHE_ENABLE");
        let growth = [("UCX_MEM_REG_GROWTH", "1ns")];
        assert_eq!(changed(22, true, &growth), "RCACHE_ENABLE IB_MEM_REG_OVERHEAD");
    }

    #[test]
    fn keys_are_shared_only_if_the_user_turns_a_cache_on() {
        assert!(!chosen(13, true, &[]).shares_keys && !chosen(22, true, &[]).shares_keys);
        assert!(!chosen(13, true, &[("UCX_IB_REG_METHODS", "direct")]).shares_keys);
        assert!(chosen(13, true, &[("UCX_REG_METHODS", "rcache,direct")]).shares_keys);
        assert!(chosen(22, false, &[("UCX_RCACHE_ENABLE", "try")]).shares_keys);
        assert!(chosen(22, true, &[("UCX_GVA_ENABLE", "auto")]).shares_keys);
    }

    #[test]
    fn only_a_list_of_network_transports_keeps_peers_to_the_worker() {
        let of = |has_gpu, set: &[(&str, &str)]| {
            bypass(has_gpu, |name| set.iter().find(|it| it.0 == name).map(|it| it.1.to_owned()))
        };
        assert_eq!(of(true, &[("UCX_TLS", "self,rc,tcp,cuda_copy")]), Bypass::None);
        for transports in ["tcp,cma", "^sm", "all", "", "tcp,new"] {
            assert_eq!(of(false, &[("UCX_TLS", transports)]), Bypass::OnThisMachine);
        }
        assert_eq!(of(true, &[]), Bypass::Anywhere);
        assert_eq!(of(true, &[("UCX_TLS", "^cuda_ipc")]), Bypass::OnThisMachine);
        assert_eq!(of(true, &[("UCX_CUDA_IPC_ENABLE_MNNVL", "n")]), Bypass::OnThisMachine);
    }

    #[test]
    fn a_list_of_transports_may_allow_or_exclude() {
        let lists = ["self,sm", "tcp", "^tcp", "^sm,rc"];
        assert_eq!(lists.map(allows_shared_memory), [true, false, true, false]);
    }
}
