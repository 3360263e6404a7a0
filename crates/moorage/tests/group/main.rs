//! `LocalGroup`, its launcher, and `CallbackGroup`.

mod callback;
mod contract;
mod environment;
mod failures;
mod joining;
mod launcher;
mod local;
mod nobody;
mod ranks;
mod support;
mod users;
