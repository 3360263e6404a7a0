//! The socket is for one user alone.

use moorage::backend::shm::LocalGroup;
use rustix::net::{self, RecvFlags};

use crate::joining::{address, connect, socket};
use crate::nobody::as_nobody;
use crate::ranks::{LONG, in_processes};
use crate::support::{assert_invalid, in_threads, unique_name};

#[test]
#[ignore = "needs root"]
fn a_caller_of_another_user_is_turned_away() {
    in_processes(&[1], |_| {
        let name = unique_name();
        let address = address(&name);
        in_threads(0..2, |rank| {
            if rank == 1 {
                let line = as_nobody(|| connect(&address));
                assert_eq!(net::recv(line, &mut [0; 64], RecvFlags::empty()), Ok((0, 0)));
            }
            LocalGroup::join(&name, rank, 2, LONG).unwrap();
        });
    });
}

#[test]
#[ignore = "needs root"]
fn a_listener_of_another_user_is_not_joined() {
    in_processes(&[1], |_| {
        let name = unique_name();
        let (address, listener) = (address(&name), socket());
        as_nobody(|| {
            net::bind(&listener, &address).and_then(|()| net::listen(&listener, 1)).unwrap()
        });
        assert_invalid(LocalGroup::join(&name, 1, 2, LONG), "another user");
    });
}
