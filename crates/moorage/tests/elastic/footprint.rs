//! What registered pages cost in memory and in registrations.

use moorage::backend::sim::Sim;
use moorage::{Access, Buffer, Pool, Result};

use crate::registered::*;
use crate::support::*;

fn address_only() -> Result<(Rig, Pool)> {
    let rig = Rig::with(Sim::builder().address_only().build()?, |card| card);
    rig.builder().build().map(|pool| (rig, pool))
}

/// The share of its peak that a pool keeps after a spike and a trim. One in `every` temporaries is
/// followed by a result, and those come to a fiftieth of the temporaries.
fn kept_after_spike(temporary: usize, every: usize, touch: fn(&Buffer)) -> Result<f64> {
    let ((rig, pool), mut random) = (address_only()?, fastrand::Rng::with_seed(1));
    let (mut spike, mut results) = (Vec::new(), Vec::new());
    for step in 0..200 {
        spike.push(pool.alloc(random.usize(temporary / 2..temporary * 3 / 2))?);
        if step % every == 0 {
            results.push(pool.alloc(temporary * every / 50)?);
        }
        [spike.last(), results.last()].into_iter().flatten().for_each(touch);
    }
    drop(spike);
    pool.trim()?;
    rig.assert_keyed(&results);
    Ok(pool.reserved() as f64 / pool.stats().peak_reserved as f64)
}

#[test]
fn a_trim_after_a_spike_keeps_little() -> Result<()> {
    for (temporary, every) in [(32 * MIB, 1), (256 * MIB, 1), (16 * MIB, 10), (64 * MIB, 50)] {
        let kept = kept_after_spike(temporary, every, |_| ())?;
        assert!(kept <= 0.15, "{kept} with temporaries of {temporary}");
    }
    Ok(())
}

#[test]
fn it_keeps_little_even_if_every_buffer_has_given_out_its_key() -> Result<()> {
    // A small result then keeps about 10 MiB.
    for (temporary, every) in [(80 * MIB, 1), (256 * MIB, 1), (16 * MIB, 10), (64 * MIB, 50)] {
        let kept = kept_after_spike(temporary, every, |it| drop(it.describe(Access::REMOTE_READ)))?;
        assert!(kept <= 0.15, "{kept} with temporaries of {temporary}");
    }
    Ok(())
}

#[test]
fn it_keeps_little_if_the_results_give_out_their_keys_only_afterwards() -> Result<()> {
    let (_rig, pool) = address_only()?;
    let pairs = (0..200).map(|_| [32 * MIB, 640 * KIB].map(|len| pool.alloc(len).unwrap()));
    let results = Vec::from_iter(Vec::from_iter(pairs).into_iter().map(|[_, result]| result));
    let descriptors =
        Vec::from_iter(results.iter().flat_map(|it| it.describe(Access::REMOTE_READ)));
    pool.trim()?;
    assert!(pool.reserved() <= pool.stats().peak_reserved / 100 * 15, "{:?}", pool.stats());
    assert!(descriptors.len() == 200 && descriptors.iter().all(|it| pool.is_current(it)));
    Ok(())
}

#[test]
fn a_warm_loop_registers_nothing() -> Result<()> {
    for seed in 0..20 {
        let (rig, pool) = address_only()?;
        let pass = || {
            let (mut random, mut live) = (fastrand::Rng::with_seed(seed), Vec::new());
            for _ in 0..300 {
                let most = 512 << random.usize(..18);
                live.push(pool.alloc(random.usize(256..most)).unwrap());
                while !live.is_empty() && random.f64() < 0.45 {
                    live.swap_remove(random.usize(..live.len()));
                }
            }
            rig.sim.calls()
        };
        let [_, second, _, fourth] = [(); 4].map(|()| pass());
        assert_eq!(second, fourth, "with seed {seed}");
    }
    Ok(())
}

#[test]
fn sizes_that_creep_leave_nothing_behind() -> Result<()> {
    let ((rig, pool), mut notes) = (address_only()?, Vec::new());
    let mut caches = Vec::from_iter((0..24).map(|_| pool.alloc(MIB).unwrap()));
    for (step, layer) in (1..100).flat_map(|step| (0..24).map(move |layer| (step, layer))) {
        caches[layer] = pool.alloc(MIB + step * 400 * KIB)?;
        notes.push(pool.alloc(KIB)?);
    }
    let stats = pool.stats();
    assert!(stats.peak_reserved < stats.live + stats.live / 5, "{stats:?}");
    rig.assert_keyed(caches.iter().chain(&notes));
    Ok(())
}

#[test]
fn many_small_buffers_share_their_keys() -> Result<()> {
    let (rig, pool) = address_only()?;
    let all = Vec::from_iter((0..20_000).map(|_| pool.alloc(64 * KIB).unwrap()));
    let stats = pool.stats();
    assert!(
        stats.registrations < 400 && stats.reserved < stats.live + stats.live / 50,
        "{stats:?}"
    );
    rig.assert_keyed(&all);
    Ok(())
}

#[test]
fn keys_that_are_taken_only_for_loans_need_not_be_short() -> Result<()> {
    let (_rig, pool) = address_only()?;
    let (loan, ticket) = pool.alloc(GIB)?.lend(Access::REMOTE_READ)?;
    assert!(loan.handle::<PlainKey>().is_none(), "the card has keys of another type");
    complete(ticket);
    drop(loan.wait()?);
    let _all = Vec::from_iter((0..1000).map(|_| pool.alloc(MIB).unwrap()));
    assert_eq!(pool.stats().registrations, 1);
    Ok(())
}
