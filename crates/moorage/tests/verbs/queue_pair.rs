//! Two connected queue pairs on one protection domain: a peer inside the test's own process.

use std::ffi::c_void;
use std::time::{Duration, Instant};
use std::{io, mem, ptr, thread};

use rdma_mummy_sys::{self as sys, ibv_qp_attr_mask as Mask, ibv_qp_state as State};
use sys::{ibv_access_flags as Flags, ibv_wr_opcode as Opcode};

/// A failed completion's `ibv_wc_status`. After one, the pair is dead: make another.
pub(crate) type Status = sys::ibv_wc_status::Type;

/// What a peer gets for a wrong key, range or right.
pub(crate) const REFUSED: Status = sys::ibv_wc_status::IBV_WC_REM_ACCESS_ERR;

const PORT: u8 = 1;
/// Soft-RoCE lists the interface's link-local address first, and its IPv4 address second.
const GID_INDEX: u8 = 1;
const SCRATCH: usize = 1 << 20;

/// Each operation waits for its completion. Those that give no lkey move up to 1 MiB.
pub(crate) struct QueuePair {
    completions: *mut sys::ibv_cq,
    /// The requester, then the responder.
    ends: [*mut sys::ibv_qp; 2],
    /// The peer's own memory, registered without Moorage.
    scratch: *mut [u8],
    scratch_region: *mut sys::ibv_mr,
}

impl QueuePair {
    /// # Safety
    ///
    /// `pd` is an `ibv_pd` that outlives the result. The caller answers for what the operations do
    /// to the memory whose keys they are given.
    pub(crate) unsafe fn connect(pd: *mut c_void) -> Self {
        let pd = pd.cast::<sys::ibv_pd>();
        let scratch = Box::into_raw(vec![0_u8; SCRATCH].into_boxed_slice());
        // SAFETY: `pd` is valid, each object is checked before use, and zero suits the attributes.
        unsafe {
            let context = (*pd).context;
            let completions =
                made(sys::ibv_create_cq(context, 4, ptr::null_mut(), ptr::null_mut(), 0));
            let mut init: sys::ibv_qp_init_attr = mem::zeroed();
            (init.send_cq, init.recv_cq) = (completions, completions);
            (init.cap.max_send_wr, init.cap.max_send_sge) = (1, 1);
            (init.cap.max_recv_wr, init.cap.max_recv_sge) = (1, 1);
            init.qp_type = sys::ibv_qp_type::IBV_QPT_RC;
            init.sq_sig_all = 1;
            let ends = [(); 2].map(|()| made(sys::ibv_create_qp(pd, &mut init)));
            join(ends[0], ends[1]);
            join(ends[1], ends[0]);
            let local = Flags::IBV_ACCESS_LOCAL_WRITE.0 as i32;
            let scratch_region = made(sys::ibv_reg_mr(pd, scratch.cast(), SCRATCH, local));
            Self { completions, ends, scratch, scratch_region }
        }
    }

    pub(crate) fn write(&mut self, address: u64, rkey: u32, bytes: &[u8]) -> Result<(), Status> {
        self.scratch()[..bytes.len()].copy_from_slice(bytes);
        self.write_from(self.scratch_entry(bytes.len()), address, rkey)
    }

    /// Writes from memory that the caller registered.
    pub(crate) fn write_from(
        &mut self,
        source: sys::ibv_sge,
        address: u64,
        rkey: u32,
    ) -> Result<(), Status> {
        let rdma = sys::rdma_t { remote_addr: address, rkey };
        self.run(Opcode::IBV_WR_RDMA_WRITE, source, sys::wr_t { rdma })
    }

    pub(crate) fn read(&mut self, address: u64, rkey: u32, len: usize) -> Result<Vec<u8>, Status> {
        let rdma = sys::rdma_t { remote_addr: address, rkey };
        self.run(Opcode::IBV_WR_RDMA_READ, self.scratch_entry(len), sys::wr_t { rdma })?;
        Ok(self.scratch()[..len].to_vec())
    }

    /// Returns the word's earlier value.
    pub(crate) fn fetch_add(&mut self, address: u64, rkey: u32, add: u64) -> Result<u64, Status> {
        let atomic = sys::atomic_t { remote_addr: address, compare_add: add, swap: 0, rkey };
        self.run(Opcode::IBV_WR_ATOMIC_FETCH_AND_ADD, self.scratch_entry(8), sys::wr_t { atomic })?;
        Ok(u64::from_ne_bytes(self.scratch()[..8].try_into().unwrap()))
    }

    fn scratch(&mut self) -> &mut [u8] {
        // SAFETY: the card uses it only during `run`, which also borrows `self` mutably.
        unsafe { &mut *self.scratch }
    }

    fn scratch_entry(&self, len: usize) -> sys::ibv_sge {
        assert!(len <= SCRATCH);
        // SAFETY: the region lives until our drop.
        let lkey = unsafe { (*self.scratch_region).lkey };
        sys::ibv_sge { addr: self.scratch.addr() as u64, length: len as u32, lkey }
    }

    fn run(
        &mut self,
        opcode: Opcode::Type,
        mut local: sys::ibv_sge,
        remote: sys::wr_t,
    ) -> Result<(), Status> {
        let deadline = Instant::now() + Duration::from_secs(60);
        // SAFETY: the queues live until our drop, posting copies the request, and zero suits both
        // structures. The caller of `connect` answers for the memory.
        let status = unsafe {
            let mut request: sys::ibv_send_wr = mem::zeroed();
            (request.sg_list, request.num_sge) = (&raw mut local, 1);
            (request.opcode, request.wr) = (opcode, remote);
            assert_eq!(sys::ibv_post_send(self.ends[0], &mut request, &mut ptr::null_mut()), 0);
            let mut completion: sys::ibv_wc = mem::zeroed();
            loop {
                match sys::ibv_poll_cq(self.completions, 1, &mut completion) {
                    0 => assert!(Instant::now() < deadline, "no completion"),
                    1 => break completion.status,
                    error => panic!("ibv_poll_cq gave {error}"),
                }
                thread::sleep(Duration::from_millis(1));
            }
        };
        if status == sys::ibv_wc_status::IBV_WC_SUCCESS { Ok(()) } else { Err(status) }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: all are ours, and each goes before what it uses.
        unsafe {
            for end in self.ends {
                sys::ibv_destroy_qp(end);
            }
            sys::ibv_destroy_cq(self.completions);
            sys::ibv_dereg_mr(self.scratch_region);
            drop(Box::from_raw(self.scratch));
        }
    }
}

#[track_caller]
fn made<T>(object: *mut T) -> *mut T {
    assert!(!object.is_null(), "{}", io::Error::last_os_error());
    object
}

/// Takes `end` from reset to ready-to-send, with `peer` as its destination.
///
/// # Safety
///
/// Both are valid.
unsafe fn join(end: *mut sys::ibv_qp, peer: *mut sys::ibv_qp) {
    // SAFETY: zero suits the attributes.
    let mut attr: sys::ibv_qp_attr = unsafe { mem::zeroed() };
    attr.port_num = PORT;
    // The queue pair allows everything, so that any refusal is the memory region's.
    attr.qp_access_flags = Flags::IBV_ACCESS_REMOTE_READ.0
        | Flags::IBV_ACCESS_REMOTE_WRITE.0
        | Flags::IBV_ACCESS_REMOTE_ATOMIC.0;
    attr.path_mtu = sys::ibv_mtu::IBV_MTU_1024;
    (attr.max_rd_atomic, attr.max_dest_rd_atomic) = (1, 1);
    // About a second for each try, since the guest is emulated.
    (attr.timeout, attr.retry_cnt) = (18, 7);
    (attr.ah_attr.is_global, attr.ah_attr.port_num) = (1, PORT);
    (attr.ah_attr.grh.sgid_index, attr.ah_attr.grh.hop_limit) = (GID_INDEX, 1);
    // SAFETY: the caller vouches for both queue pairs.
    unsafe {
        attr.dest_qp_num = (*peer).qp_num;
        let gid = &mut attr.ah_attr.grh.dgid;
        assert_eq!(sys::ibv_query_gid((*end).context, PORT, GID_INDEX.into(), gid), 0);
    }

    let init = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
    let receive = Mask::IBV_QP_AV
        | Mask::IBV_QP_PATH_MTU
        | Mask::IBV_QP_DEST_QPN
        | Mask::IBV_QP_RQ_PSN
        | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
        | Mask::IBV_QP_MIN_RNR_TIMER;
    let send = Mask::IBV_QP_TIMEOUT
        | Mask::IBV_QP_RETRY_CNT
        | Mask::IBV_QP_RNR_RETRY
        | Mask::IBV_QP_SQ_PSN
        | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
    for (state, mask) in
        [(State::IBV_QPS_INIT, init), (State::IBV_QPS_RTR, receive), (State::IBV_QPS_RTS, send)]
    {
        attr.qp_state = state;
        let mask = (mask | Mask::IBV_QP_STATE).0 as i32;
        // SAFETY: as above.
        assert_eq!(unsafe { sys::ibv_modify_qp(end, &mut attr, mask) }, 0, "state {state}");
    }
}
