//! Random calls, checked against a map of who owns each offset.

use moorage_range::{Block, Error, RangeAllocator, Realloc};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

const MAIN: u64 = 2048;
const SPAN: u64 = 256;
const SPANS: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Cell {
    Outside,
    Free,
    /// In the block that starts here.
    Used(u64),
}

#[derive(Clone, Debug)]
enum Call {
    Alloc { size: u64, alignment: u64 },
    Free(usize),
    FreeAt(u64),
    FreeRange { offset: u64, size: u64 },
    Resize(usize, u64),
    Realloc(usize, u64, u64),
    SetLimit(u64),
    AddSpan(u64),
    RemoveSpan(usize),
    AllocIn { hole: usize, skip: u64, size: u64 },
}

fn call(by_offset: bool) -> impl Strategy<Value = Call> {
    let size = || prop_oneof![1..40_u64, 1..400_u64, (1..8_u64).prop_map(|n| n * 16)];
    let alignment = || prop_oneof![Just(1), (0..9_u32).prop_map(|power| 1_u64 << power)];
    let offset = || 0..MAIN + SPAN * SPANS;
    let pick = any::<usize>;
    prop_oneof![
        12 => (size(), alignment()).prop_map(|(size, alignment)| Call::Alloc { size, alignment }),
        8 => pick().prop_map(Call::Free),
        1 => offset().prop_map(move |at| if by_offset { Call::FreeAt(at) } else { Call::Free(0) }),
        2 => (offset(), 1..90_u64).prop_map(move |(offset, size)| {
            if by_offset { Call::FreeRange { offset, size } } else { Call::Free(1) }
        }),
        2 => (pick(), size()).prop_map(|(block, size)| Call::Resize(block, size)),
        2 => (pick(), size(), alignment()).prop_map(|(b, size, align)| Call::Realloc(b, size, align)),
        1 => (0..=MAIN).prop_map(Call::SetLimit),
        1 => (0..SPANS).prop_map(Call::AddSpan),
        1 => pick().prop_map(Call::RemoveSpan),
        1 => (pick(), 0..30_u64, size()).prop_map(|(hole, skip, size)| Call::AllocIn { hole, skip, size }),
    ]
}

struct Pair {
    real: RangeAllocator,
    cells: Vec<Cell>,
    live: Vec<Block>,
    dead: Vec<Block>,
}

fn span_of(offset: u64) -> u64 {
    offset.checked_sub(MAIN).map_or(0, |past| 1 + past / SPAN)
}

impl Pair {
    fn cell(&self, offset: u64) -> Cell {
        self.cells.get(offset as usize).copied().unwrap_or(Cell::Outside)
    }

    fn set(&mut self, offset: u64, size: u64, cell: Cell) {
        self.cells[offset as usize..][..size as usize].fill(cell);
    }

    fn run_of(&self, offset: u64, cell: Cell) -> u64 {
        let alike = |at: &u64| self.cell(*at) == cell && span_of(*at) == span_of(offset);
        (offset..).take_while(alike).count() as u64
    }

    fn size(&self, offset: u64) -> u64 {
        self.run_of(offset, Cell::Used(offset))
    }

    fn room(&self, offset: u64) -> u64 {
        let end = offset + self.size(offset);
        end - offset
            + if span_of(end) == span_of(offset) { self.run_of(end, Cell::Free) } else { 0 }
    }

    fn holes(&self) -> Vec<(u64, u64)> {
        let (mut holes, mut offset) = (Vec::new(), 0);
        while offset < self.cells.len() as u64 {
            let size = self.run_of(offset, Cell::Free);
            holes.extend((size > 0).then_some((offset, size)));
            offset += size.max(1);
        }
        holes
    }

    fn pick(&self, number: usize) -> Option<Block> {
        self.live.get(number.checked_rem(self.live.len())?).copied()
    }

    fn allocated(&mut self, result: Result<Block, Error>, size: u64, alignment: u64) {
        let Ok(block) = result else {
            assert_eq!(result, Err(Error::Exhausted { size, alignment }));
            let fits = |&(at, len): &(u64, u64)| at.next_multiple_of(alignment) + size <= at + len;
            return assert_eq!(self.holes().into_iter().find(fits), None);
        };
        assert_eq!(block.offset() % alignment, 0);
        assert!(self.run_of(block.offset(), Cell::Free) >= size);
        self.set(block.offset(), size, Cell::Used(block.offset()));
        self.live.push(block);
    }

    fn freed(&mut self, offset: u64, size: u64) {
        let end = offset + size;
        if let Cell::Used(start) = self.cell(end)
            && start < end
        {
            self.set(end, self.run_of(end, Cell::Used(start)), Cell::Used(end));
            self.live.push(self.real.block_at(end).unwrap());
        }
        self.set(offset, size, Cell::Free);
        self.dead.extend(self.live.extract_if(.., |block| (offset..end).contains(&block.offset())));
    }

    fn resized(&mut self, offset: u64, size: u64) {
        self.set(offset, self.size(offset), Cell::Free);
        self.set(offset, size, Cell::Used(offset));
    }

    fn apply(&mut self, call: Call) -> Option<()> {
        match call {
            Call::Alloc { size, alignment } => {
                let result = self.real.alloc_aligned(size, alignment);
                self.allocated(result, size, alignment);
            }
            Call::Free(number) => {
                let block = self.pick(number)?;
                self.real.free(block).unwrap();
                self.freed(block.offset(), self.size(block.offset()));
            }
            Call::FreeAt(offset) => {
                let size = self.size(offset);
                assert_eq!(self.real.size_at(offset).ok(), (size > 0).then_some(size));
                self.real.free_at(offset).ok()?;
                self.freed(offset, size);
            }
            Call::FreeRange { offset, size } => {
                let gap =
                    (offset..offset + size).find(|&at| !matches!(self.cell(at), Cell::Used(_)));
                let expected = gap.map(|offset| Error::NotAllocated { offset });
                assert_eq!(self.real.free_range(offset, size).err(), expected);
                gap.is_none().then(|| self.freed(offset, size));
            }
            Call::Resize(number, size) => {
                let block = self.pick(number)?;
                let room = self.room(block.offset());
                assert_eq!(self.real.room_of(block), Ok(room));
                assert_eq!(self.real.resize(block, size).is_ok(), size <= room);
                (size <= room).then(|| self.resized(block.offset(), size));
            }
            Call::Realloc(number, size, alignment) => {
                let block = self.pick(number)?;
                let stays = size <= self.room(block.offset()) && block.offset() % alignment == 0;
                let result = self.real.realloc(block, size, alignment);
                assert_eq!(result == Ok(Realloc::InPlace), stays);
                match result {
                    Ok(Realloc::InPlace) => self.resized(block.offset(), size),
                    Ok(Realloc::Moved(new)) => self.allocated(Ok(new), size, alignment),
                    Err(error) => self.allocated(Err(error), size, alignment),
                }
            }
            Call::SetLimit(limit) => {
                let cuts = (limit..MAIN).any(|at| matches!(self.cell(at), Cell::Used(_)));
                assert_eq!(self.real.set_limit(limit).is_err(), cuts);
                if !cuts {
                    let outside = (0..limit).find(|&at| self.cell(at) == Cell::Outside);
                    outside.inspect(|&at| self.set(at, limit - at, Cell::Free));
                    self.set(limit, MAIN - limit, Cell::Outside);
                }
            }
            Call::AddSpan(number) => {
                let offset = MAIN + number * SPAN;
                let absent = self.cell(offset) == Cell::Outside;
                assert_eq!(self.real.add_span(offset, SPAN).is_ok(), absent);
                absent.then(|| self.set(offset, SPAN, Cell::Free));
            }
            Call::RemoveSpan(number) => {
                let hole = self.real.holes().nth(number % 8)?;
                let whole = hole.offset >= MAIN && hole.size == SPAN;
                assert_eq!(self.real.remove_span(hole).is_ok(), whole);
                whole.then(|| self.set(hole.offset, SPAN, Cell::Outside));
            }
            Call::AllocIn { hole, skip, size } => {
                let hole = self.real.holes().nth(hole % 8)?;
                let result = self.real.alloc_in(hole, hole.offset + skip, size);
                assert_eq!(result.is_ok(), skip + size <= hole.size);
                assert_eq!(result.ok()?.offset(), hole.offset + skip);
                self.allocated(result, size, 1);
            }
        }
        Some(())
    }

    fn compare(&mut self) {
        let mut holes: Vec<_> = self.real.holes().map(|hole| (hole.offset, hole.size)).collect();
        holes.sort_unstable();
        assert_eq!(holes, self.holes());
        let mut total = 0;
        for &block in &self.live {
            assert_eq!(self.real.size_of(block), Ok(self.size(block.offset())));
            total += self.size(block.offset());
        }
        assert_eq!(self.real.allocated(), total);
        for &block in self.dead.iter().rev().take(8) {
            assert_eq!(self.real.free(block), Err(Error::Stale { offset: block.offset() }));
        }
    }
}

proptest! {
    #![proptest_config(Config {
        cases: 128,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn agrees_with_a_map_of_owners(
        calls in any::<bool>().prop_flat_map(|by_offset| prop::collection::vec(call(by_offset), 1..250))
    ) {
        let mut cells = vec![Cell::Outside; (MAIN + SPAN * SPANS) as usize];
        cells[..MAIN as usize].fill(Cell::Free);
        let mut pair = Pair { real: RangeAllocator::new(MAIN), cells, live: vec![], dead: vec![] };
        for call in calls {
            pair.apply(call);
            pair.compare();
        }
    }
}
