//! Finding and opening devices.

use std::{fs, thread};

use moorage::backend::opencl::{DeviceType, OpenCl};
use moorage::memory::Vendor;
use moorage::stream::Queue;
use moorage::{Error, Kind, MemoryType};

use crate::layer::{self, with_layer};
use crate::raw::Gate;
use crate::support::*;

#[track_caller]
fn assert_unavailable(reason: &str) {
    for error in [OpenCl::count().unwrap_err(), OpenCl::open(0).unwrap_err()] {
        assert!(matches!(error, Error::Unavailable { .. }), "{error:?}");
        assert_says(error, reason);
    }
}

#[test]
fn a_loader_that_does_not_load_is_named() {
    let folder = scratch("empty-loader");
    fs::write(folder.join("libOpenCL.so.1"), "").unwrap();
    alone(&[("LD_LIBRARY_PATH", folder.as_os_str())], || {
        assert_unavailable("tried libOpenCL.so.1")
    });
}

#[test]
#[ignore = "needs PoCL"]
fn a_loader_without_platforms_says_so() {
    let vendors = scratch("no-vendors");
    alone(&[("OCL_ICD_VENDORS", vendors.as_os_str())], || assert_unavailable("finds no platform"));
}

#[test]
#[ignore = "needs PoCL"]
fn a_device_without_svm_gets_no_number() {
    with_layer(|| {
        layer::set("hidden_svm_bits", -1);
        assert_unavailable("no device has shared virtual memory");
    });
}

#[test]
#[ignore = "needs PoCL"]
fn a_device_older_than_svm_gets_no_number() {
    with_layer(|| {
        layer::set("is_version_1", 1);
        assert_unavailable("2.0 is needed");
    });
}

#[test]
#[ignore = "needs PoCL"]
fn a_number_out_of_range_names_the_last_device() {
    let count = OpenCl::count().unwrap();
    for number in [count, u32::MAX] {
        let error = OpenCl::open(number).unwrap_err();
        assert_says(&error, &format!("opencl:{number} is not available"));
        assert_says(&error, &format!("is opencl:{}", count - 1));
    }
}

#[test]
#[ignore = "needs PoCL"]
fn a_device_describes_itself() {
    let device = device();
    assert_eq!(device.device_type(), DeviceType::Cpu);
    assert!(!device.name().is_empty() && !device.name().contains('\0'));
    assert!((1 << 20..=device.total_memory()).contains(&device.largest_allocation()));
}

#[test]
#[ignore = "needs PoCL"]
fn a_gpu_that_is_also_the_default_device_is_a_gpu() {
    with_layer(|| {
        layer::set("device_type", 0b101);
        assert_eq!(device().device_type(), DeviceType::Gpu);
    });
}

#[test]
#[ignore = "needs PoCL"]
fn racing_opens_share_one_context() {
    alone(&[], || {
        let opens: Vec<_> = (0..8).map(|_| thread::spawn(|| device().raw_context())).collect();
        for open in opens {
            assert_eq!(open.join().unwrap(), device().raw_context());
        }
    });
}

#[test]
#[ignore = "needs PoCL"]
fn two_devices_keep_their_memory_apart_and_wait_on_the_cpu() {
    alone(&[("POCL_DEVICES", "pthread pthread".as_ref())], || {
        assert_eq!(OpenCl::count(), Ok(2));
        let [first, second] = [0, 1].map(|number| OpenCl::open(number).unwrap());
        assert_ne!(first.raw_context(), second.raw_context());

        let (a, b) = (first.stream().unwrap(), second.stream().unwrap());
        assert_eq!(queue(&b).device_name(), "opencl:1");
        for kind in KINDS {
            let memory = second.source(kind).unwrap().memory_type();
            assert_eq!(memory, MemoryType::new(kind, Vendor::OpenCl, 1));
            assert!(queue(&b).reaches(memory) && !queue(&a).reaches(memory));
        }
        assert!(queue(&a).reaches(MemoryType::HOST));
        assert!(!queue(&a).reaches(MemoryType::new(Kind::Device, Vendor::Cuda, 0)));

        let gate = Gate::hold(&first, &a);
        let fence = a.fence().unwrap();
        thread::scope(|scope| {
            let waiter = scope.spawn(|| b.wait(&fence));
            thread::sleep(A_WHILE);
            assert!(!waiter.is_finished());
            drop(gate);
            waiter.join().unwrap().unwrap();
        });
    });
}
