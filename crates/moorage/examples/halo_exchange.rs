//! Heat spreads over a plate whose rows are dealt out among ranks.
//!
//! At each step a rank puts its edge rows into its neighbours' halos on the symmetric heap. The
//! result is the same to the last bit on any number of ranks.
//!
//! ```text
//! cargo run --example halo_exchange                 # runs 1 rank, then 4, and compares
//! mpirun -n 4 target/debug/examples/halo_exchange   # joins the job
//! ```

use std::error::Error;
use std::io::Read;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use moorage::backend::shm::{Job, LocalGroup, Shm, launch};
use moorage::symmetric::{Symmetric, SymmetricHeap};

const ROWS: usize = 64;
const COLUMNS: usize = 64;
const STEPS: u64 = 200;
const TIMEOUT: Duration = Duration::from_secs(60);

type Row = [f64; COLUMNS];
type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    if Job::from_env()?.is_some() {
        return join_job();
    }
    let (alone, together) = (run_job(1)?, run_job(4)?);
    print!("1 rank:  {alone}4 ranks: {together}");
    if alone != together {
        return Err("the results differ".into());
    }
    println!("the results are equal");
    Ok(())
}

/// Runs this program as a job, and returns what it printed.
fn run_job(ranks: usize) -> Result<String> {
    let (mut reader, writer) = std::io::pipe()?;
    let mut command = Command::new(std::env::current_exe()?);
    command.stdout(writer);
    launch(command, ranks)?;
    let mut output = String::new();
    reader.read_to_string(&mut output)?;
    Ok(output)
}

fn join_job() -> Result<()> {
    let group = Arc::new(LocalGroup::from_env()?);
    let mut heap = SymmetricHeap::on_shared(group, Shm::sharing()).build()?;
    let (rank, ranks) = (heap.rank(), heap.ranks());
    if ranks > ROWS {
        return Err(format!("{ranks} ranks cannot share {ROWS} rows").into());
    }
    let (first, end) = (rank * ROWS / ranks, (rank + 1) * ROWS / ranks);
    let mut rows: Vec<Row> = (first..end).map(initial_row).collect();

    let halos = [Halo::new(&mut heap)?, Halo::new(&mut heap)?];
    let neighbours = [rank.checked_sub(1), Some(rank + 1).filter(|&below| below < ranks)];
    for step in 1..=STEPS {
        // The top row is the lower halo of the rank above, and the other way round.
        for (side, edge) in [rows[0], rows[rows.len() - 1]].into_iter().enumerate() {
            if let Some(neighbour) = neighbours[side] {
                halos[1 - side].send(&heap, step, edge, neighbour)?;
            }
        }
        let receive = |side: usize| match neighbours[side] {
            Some(_) => halos[side].receive(&heap, step),
            None => Ok([0.0; COLUMNS]),
        };
        rows = relax(&[&[receive(0)?], &rows[..], &[receive(1)?]].concat());
    }

    let plate = heap.malloc::<Row>(ROWS)?;
    heap.put(plate.view(first..end)?, &rows, 0)?;
    heap.barrier()?;
    if rank == 0 {
        let cells = heap.to_vec(plate.cast::<f64>()?, 0)?;
        let mix = |hash: u64, cell: &f64| (hash.rotate_left(5) ^ cell.to_bits()).wrapping_mul(31);
        let (heat, checksum) = (cells.iter().sum::<f64>(), cells.iter().fold(0, mix));
        println!("heat {heat:.6}, checksum {checksum:016x}");
    }
    Ok(heap.destroy()?)
}

/// Where one neighbour's edge arrives.
struct Halo {
    /// For even and odd steps, since a neighbour can be one step ahead.
    rows: Symmetric<Row>,
    /// The last step whose row has arrived.
    arrived: Symmetric<u64>,
}

impl Halo {
    fn new(heap: &mut SymmetricHeap) -> Result<Self> {
        Ok(Self { rows: heap.malloc(2)?, arrived: heap.calloc(1)? })
    }

    fn send(&self, heap: &SymmetricHeap, step: u64, row: Row, rank: usize) -> Result<()> {
        heap.put(self.rows.view(step as usize % 2..)?, &[row], rank)?;
        // The row must be there before the word that announces it.
        heap.flush()?;
        heap.put(self.arrived, &[step], rank)?;
        Ok(heap.flush()?)
    }

    fn receive(&self, heap: &SymmetricHeap, step: u64) -> Result<Row> {
        heap.wait_until(self.arrived, TIMEOUT, |arrived| arrived >= step)?;
        let mut row = [[0.0; COLUMNS]];
        heap.get(self.rows.view(step as usize % 2..)?, &mut row, heap.rank())?;
        Ok(row[0])
    }
}

fn initial_row(row: usize) -> Row {
    std::array::from_fn(|column| ((row * 7 + column * column) % 100) as f64)
}

/// One Jacobi step on all rows but the first and last. Beyond the plate it is cold.
fn relax(rows: &[Row]) -> Vec<Row> {
    let relax_row = |near: &[Row]| {
        let beside = |column: usize| near[1].get(column).copied().unwrap_or(0.0);
        std::array::from_fn(|at| {
            (near[0][at] + near[2][at] + beside(at.wrapping_sub(1)) + beside(at + 1)) / 4.0
        })
    };
    rows.windows(3).map(relax_row).collect()
}
