# Keeping NIXL on this machine. Source it after lib.sh.

# A command that runs its arguments in a new network namespace.
with_only_loopback=(unshare --net)
[ "$(id -u)" = 0 ] || with_only_loopback+=(--user --map-root-user)
with_only_loopback+=(sh -c 'ip link set lo up && exec "$@"' sh)

# keep_only_nixl_ucx_plugin FOLDER: some of the others look for a cloud's services.
keep_only_nixl_ucx_plugin() {
  find "$1" \( -name 'libplugin_*' -o -name 'libtelemetry_*' \) ! -name libplugin_UCX.so -delete
}
