# Runs commands under Open MPI, on this machine alone. Source it after lib.sh.

# use_mpi: installs Open MPI, and what the mpi crate needs to build against it.
use_mpi() { apt_install openmpi-bin libopenmpi-dev libclang-dev gcc libc6-dev pkg-config; }

# mpi_run RANKS COMMAND...: runs a job whose own messages stay in shared memory, or on loopback
# TCP with MOORAGE_TEST_MPI_BTL=tcp. Exported variables reach the ranks. A job that hangs is ended.
mpi_run() {
  timeout 600 mpirun --allow-run-as-root --oversubscribe --host localhost -n "$1" \
    --mca oob_tcp_if_include lo --mca btl_tcp_if_include lo \
    --mca pml ob1 --mca osc pt2pt --mca btl "self,${MOORAGE_TEST_MPI_BTL:-vader}" "${@:2}"
}
