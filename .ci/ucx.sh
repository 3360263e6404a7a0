# Picks a UCX release and a transport for the commands that follow. Source it after lib.sh.
# Only UCX's own settings may start with UCX_: it warns about any other such variable.

ucx_releases=(1.13 1.22)
ucx_transports=(shm tcp)

# use_ucx RELEASE: installs it and has Moorage load it. Its headers are then under
# $MOORAGE_TEST_UCX_PREFIX/include.
use_ucx() {
  case $1 in
    1.13)
      apt_install libucx-dev
      MOORAGE_TEST_UCX_PREFIX=/usr
      unset MOORAGE_UCX_LIBRARY
      ;;
    1.22)
      MOORAGE_TEST_UCX_PREFIX=$(conda_prefix ucx-1.22 ucx=1.22) || return
      export MOORAGE_UCX_LIBRARY=$MOORAGE_TEST_UCX_PREFIX/lib/libucp.so.0
      ;;
    *) echo "use_ucx: '$1' is not one of: ${ucx_releases[*]}" >&2 && return 2 ;;
  esac
  export MOORAGE_TEST_UCX_PREFIX
}

# use_ucx_transport TRANSPORT: keeps UCX to shared memory, or to TCP on the loopback interface.
use_ucx_transport() {
  case $1 in
    shm) export UCX_TLS=self,sm && unset UCX_NET_DEVICES ;;
    tcp) export UCX_TLS=tcp UCX_NET_DEVICES=lo ;;
    *) echo "use_ucx_transport: '$1' is not one of: ${ucx_transports[*]}" >&2 && return 2 ;;
  esac
}
