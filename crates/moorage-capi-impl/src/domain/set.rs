//! Sets of domains.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::sync::Arc;

use moorage::region::{Domain, Domains};

use super::{MOORAGE_ACCESS_LOCAL, access_of, moorage_domain};
use crate::arguments::{create, required, text};
use crate::status::{destroy, guard, invalid, moorage_status};

/// Up to 64 domains, each with its rights. Adding a domain again keeps its place and its name, and
/// the last call says whether it may refuse and what rights it gives.
#[derive(Debug)]
pub struct moorage_domains(pub(crate) Domains);

/// `add` is `Domains::require` or `Domains::prefer`.
fn add_with_rights(
    domains: Option<&mut moorage_domains>,
    domain: Option<&moorage_domain>,
    access: u32,
    add: fn(Domains, Arc<dyn Domain>) -> Domains,
) -> moorage_status {
    guard(|| {
        let (set, domain) = (&mut required(domains, "domains")?.0, &required(domain, "domain")?.0);
        let added = add(set.clone(), Arc::clone(domain));
        // SAFETY: the header asks that peers touch only what is on loan to them.
        *set = unsafe { added.expose(Arc::clone(domain), access_of(access)?) };
        Ok(())
    })
}

/// Makes an empty set.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_domains_create(
    domains: Option<&mut MaybeUninit<*mut moorage_domains>>,
) -> moorage_status {
    create(domains, || Ok(moorage_domains(Domains::new())))
}

/// Adds a domain whose refusal is an error, with MOORAGE_ACCESS rights. A key exposes a whole
/// segment or run of pages, so peers must touch only what is on loan to them.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_domains_require(
    domains: Option<&mut moorage_domains>,
    domain: Option<&moorage_domain>,
    access: u32,
) -> moorage_status {
    add_with_rights(domains, domain, access, Domains::require)
}

/// Adds a domain for local access, which may refuse.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_domains_prefer(
    domains: Option<&mut moorage_domains>,
    domain: Option<&moorage_domain>,
) -> moorage_status {
    add_with_rights(domains, domain, MOORAGE_ACCESS_LOCAL, Domains::prefer)
}

/// As moorage_domains_require, for a domain that may refuse. A descriptor has the keys of those that
/// agreed, and lending for remote rights fails if none did.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_domains_prefer_with(
    domains: Option<&mut moorage_domains>,
    domain: Option<&moorage_domain>,
    access: u32,
) -> moorage_status {
    add_with_rights(domains, domain, access, Domains::prefer)
}

/// Has descriptors carry the keys of a domain of the set under `name`, of 1 to 255 bytes, to tell two
/// cards of a kind apart.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_domains_rename(
    domains: Option<&mut moorage_domains>,
    domain: Option<&moorage_domain>,
    name: *const c_char,
) -> moorage_status {
    guard(|| {
        let (set, domain) = (&mut required(domains, "domains")?.0, &required(domain, "domain")?.0);
        // SAFETY: `name` is null or a C string.
        let name = required(unsafe { text(name) }?, "name")?;
        if !(1..=255).contains(&name.len()) {
            return Err(invalid(format!("the name {name:?} is not 1 to 255 bytes long")));
        }
        if set.id_of(domain).is_none() {
            return Err(invalid("the domain is not in the set; require or prefer it first"));
        }
        *set = set.clone().rename(Arc::clone(domain), name);
        Ok(())
    })
}

/// Ends a set. Those who were given it have their own copy.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_domains_destroy(domains: Option<Box<moorage_domains>>) {
    destroy(domains);
}
