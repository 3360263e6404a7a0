//! Tasks and timed waits, which sleep until the driver calls back.

use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use moorage::{Fence, Kind};

use crate::MIB;
use crate::machine::{Machine, Sort};
use crate::streams::MOMENT;

/// It ends midway between two of the looks that a task takes each second unasked.
const WORK: Duration = Duration::from_millis(1500);

struct Bell(mpsc::Sender<()>);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

/// Awaits `fence`, and counts the polls.
fn polls_to_await(fence: &Fence) -> Result<usize> {
    let ((bell, wakes), mut future) = (mpsc::channel(), pin!(fence.into_future()));
    let (waker, mut polls) = (Waker::from(Arc::new(Bell(bell))), 1);
    while future.as_mut().poll(&mut Context::from_waker(&waker))? == Poll::Pending {
        wakes.recv_timeout(10 * WORK).context("the task was not woken")?;
        polls += 1;
    }
    Ok(polls)
}

/// The time for which the process has run, the driver's threads included.
fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a local.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Runs `wait` on a fence behind [`WORK`]. Gives the share of a core that this took, in percent, and
/// how long after the work it returned.
fn measure(
    machine: &Machine,
    sort: Sort,
    wait: impl Fn(&Fence) -> Result<()>,
) -> Result<(f64, Duration)> {
    let stream = machine.stream(sort)?;
    let (stall, fence) = (machine.driver.stall(&stream)?, stream.fence()?);
    let (start, cpu) = (Instant::now(), cpu_time());
    let opener = thread::spawn(move || {
        thread::sleep(WORK);
        let end = Instant::now();
        drop(stall);
        end
    });
    wait(&fence)?;
    let (woken, share) = (Instant::now(), (cpu_time() - cpu).div_duration_f64(start.elapsed()));
    let end = opener.join().ok().filter(|&end| end <= woken).context("the wait ended early")?;
    Ok((100.0 * share, woken - end))
}

pub(crate) fn task(machine: &Machine) -> Result<String> {
    let as_task = |fence: &Fence| {
        let polls = polls_to_await(fence)?;
        ensure!(polls <= 5, "a task was polled {polls} times, so the driver did not call back");
        Ok(())
    };
    let mut seen = Vec::new();
    for sort in Sort::ALL {
        let (share, delay) = measure(machine, sort, as_task)?;
        seen.push(format!("{sort:?} {share:.2}% and {delay:.1?}"));
    }
    let (share, delay) =
        measure(machine, Sort::Owned, |it| Ok(it.wait_timeout(10 * WORK).map(drop)?))?;
    seen.push(format!("with a timeout {share:.2}% and {delay:.1?}"));
    Ok(format!("a wait's share of a core, and its delay: {}", seen.join(", ")))
}

/// A callback waits on a side stream, which must hold up no other.
pub(crate) fn beside_other_streams(machine: &Machine) -> Result<String> {
    let (pool, awaited) = (machine.pool(Kind::Device)?, machine.gpu.stream()?);
    let (others, mut buffer) = ([machine.gpu.stream()?, machine.gpu.stream()?], pool.alloc(MIB)?);
    // A driver may wait for all streams when it first loads its fill.
    buffer.fill(1, &awaited)?;
    buffer.wait()?;

    let stall = machine.driver.stall(&awaited)?;
    let mut sleeper = pin!(awaited.fence()?.into_future());
    let polled = sleeper.as_mut().poll(&mut Context::from_waker(Waker::noop()));
    ensure!(polled.is_pending(), "the fence passed early");
    for other in &others {
        buffer.fill(2, other)?;
        ensure!(other.fence()?.wait_timeout(20 * MOMENT)?, "a task held up another stream");
    }
    drop(stall);
    awaited.synchronize()?;
    Ok("a sleeping task holds up no other stream".into())
}
