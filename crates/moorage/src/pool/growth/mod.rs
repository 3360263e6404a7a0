//! Getting memory from a driver, and giving it back.

pub(super) mod accounts;
pub(super) mod grid;
pub(super) mod pages;
pub(super) mod reservation;
pub(super) mod segments;
