//! Random use of a shadow pool on two streams, against two plain vectors for each object.

use moorage::Result;
use moorage::typed::Shadow;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::support::*;

#[derive(Clone, Copy, Debug)]
enum Step {
    Alloc(usize),
    Free,
    Edit(u8),
    Kernel(u8),
    Upload,
    UploadChanged,
    Download,
    DownloadAll,
    Look,
}

struct Object {
    shadow: Shadow<[u8]>,
    twin: Vec<u8>,
    device: Vec<u8>,
    changed: bool,
}

impl Object {
    fn upload(&mut self) {
        (self.device, self.changed) = (self.twin.clone(), false);
    }

    fn download(&mut self) {
        (self.twin, self.changed) = (self.device.clone(), false);
    }
}

fn play(steps: Vec<(Step, Index, bool)>) -> Result<()> {
    let rig = Rig::new()?;
    let (mut pool, foreign) = (rig.shadows()?, rig.sim.foreign_stream()?);
    let mut objects: Vec<Object> = Vec::new();
    for (step, which, on_foreign) in steps {
        let stream = if on_foreign { &foreign } else { &rig.stream };
        let place = which.index(objects.len().max(1));
        match (step, objects.get_mut(place)) {
            (Step::Alloc(len), _) => {
                let (shadow, zeros) = (pool.alloc_bytes(len, 4, stream)?, vec![0; len]);
                objects.push(Object { shadow, twin: zeros.clone(), device: zeros, changed: false });
            }
            (_, None) => {}
            (Step::Free, _) => pool.free(objects.swap_remove(place).shadow, stream)?,
            (Step::Edit(byte), Some(object)) => {
                pool.twin_mut(object.shadow.address())?.fill(byte);
                object.twin.fill(byte);
                object.changed = true;
            }
            (Step::Kernel(byte), Some(object)) => {
                let _guard = pool.use_on(stream)?;
                object.device.fill(byte);
                rig.launch_write(stream, object.shadow.address(), object.device.clone());
            }
            (Step::Upload, Some(it)) => pool.upload(it.shadow, stream).map(|()| it.upload())?,
            (Step::Download, Some(it)) => {
                pool.download(it.shadow, stream).map(|()| it.download())?
            }
            (Step::UploadChanged, _) => {
                let changed = objects.iter().filter(|object| object.changed).count();
                assert_eq!(pool.upload_changed(stream)?, changed);
                objects.iter_mut().filter(|object| object.changed).for_each(Object::upload);
            }
            (Step::DownloadAll, _) => {
                pool.download_all(stream)?;
                objects.iter_mut().for_each(Object::download);
            }
            (Step::Look, Some(it)) => assert!(pool.twin(it.shadow.address())? == it.twin),
        }
        assert_eq!(pool.len(), objects.len());
    }
    for Object { shadow, twin, device, .. } in objects {
        assert!(pool.twin(shadow.address())? == twin);
        assert!(rig.settled(shadow.address(), device.len()) == device);
    }
    Ok(())
}

#[test]
fn both_halves_agree_with_the_model() {
    use Step::*;
    let len = prop_oneof![3 => 1..40usize, 1 => 7000..9000usize];
    let step = prop_oneof![
        3 => len.prop_map(Alloc),
        3 => any::<u8>().prop_map(Edit),
        2 => any::<u8>().prop_map(Kernel),
        7 => prop::sample::select(&[Free, Upload, UploadChanged, Download, DownloadAll, Look][..]),
    ];
    let steps = prop::collection::vec((step, any::<Index>(), any::<bool>()), 0..100);
    let config =
        Config { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() };
    TestRunner::new(config).run(&steps, |steps| Ok(play(steps)?)).unwrap();
}
