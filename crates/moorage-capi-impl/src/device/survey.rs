//! Every device of the machine, and why each other is absent.

use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;

use moorage::Device;

use crate::arguments::{create, required, write_versioned};
use crate::status::{Failure, destroy, guard, invalid, moorage_status};

/// A list of devices, from the highest priority down.
#[derive(Debug)]
pub struct moorage_survey(Vec<Entry>);

#[derive(Debug)]
struct Entry {
    name: CString,
    priority: u8,
    status: moorage_status,
    reason: CString,
}

/// One device, or one backend that has none. Its strings last as long as the survey.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_probe {
    /// sizeof(moorage_probe).
    pub struct_size: usize,
    /// What moorage_device_open takes, such as "cuda:0", or "cuda" for a backend without devices.
    pub name: *const c_char,
    /// Why it is absent, or "".
    pub reason: *const c_char,
    /// The best device is the highest that works, and never one with 0.
    pub priority: u32,
    /// What opening it returned.
    pub status: moorage_status,
}

/// Opens every device, which loads every driver that is installed.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_device_survey(
    survey: Option<&mut MaybeUninit<*mut moorage_survey>>,
) -> moorage_status {
    create(survey, || {
        let entries = Device::survey().into_iter().map(|probe| {
            let opened = Failure(moorage_status::MOORAGE_OK, String::new());
            let Failure(status, reason) = probe.outcome.err().map_or(opened, Failure::from);
            let [name, reason] =
                [probe.name, reason].map(|it| CString::new(it).unwrap_or_default());
            Entry { name, priority: probe.priority, status, reason }
        });
        Ok(moorage_survey(entries.collect()))
    })
}

/// Ends a survey.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_survey_destroy(survey: Option<Box<moorage_survey>>) {
    destroy(survey);
}

/// How many probes it has. Null gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_survey_count(survey: Option<&moorage_survey>) -> usize {
    survey.map_or(0, |survey| survey.0.len())
}

/// Fills `probe`, whose struct_size you set, with the one at `index`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_survey_probe(
    survey: Option<&moorage_survey>,
    index: usize,
    probe: *mut moorage_probe,
) -> moorage_status {
    guard(|| {
        let entries = &required(survey, "survey")?.0;
        let beyond = || invalid(format!("there is no probe {index} among {}", entries.len()));
        let entry = entries.get(index).ok_or_else(beyond)?;
        let found = moorage_probe {
            struct_size: 0,
            name: entry.name.as_ptr(),
            reason: entry.reason.as_ptr(),
            priority: entry.priority.into(),
            status: entry.status,
        };
        // SAFETY: `probe` is null or has the size that it states.
        unsafe { write_versioned(probe, &found) }
    })
}
