import dataclasses
import json
import time

from support import MIB, Card

import moorage


def test_peaks_stay_until_they_are_reset():
    pool = moorage.Pool("host")
    kept = pool.alloc(2 * MIB)
    pool.alloc(4 * MIB)
    pool.trim()
    assert (pool.stats().peak_live, pool.stats().peak_reserved) == (6 * MIB, 6 * MIB)
    pool.reset_peaks()
    assert (pool.stats().peak_live, pool.stats().peak_reserved) == (kept.nbytes, kept.nbytes)


def test_a_census_follows_a_loan_into_quarantine():
    pool = moorage.Pool("host", domains=[Card()])
    loan = pool.alloc(2 * MIB).lend()
    time.sleep(0.02)
    census = pool.census()
    assert (census.live, census.pending_on_tickets) == (0, 2 * MIB)
    [listed] = census.loans
    assert listed.nbytes == 2 * MIB and listed.age >= 0.02 and not listed.is_left_to_peer
    assert json.loads(json.dumps(dataclasses.asdict(census)))["loans"][0]["nbytes"] == 2 * MIB
    del loan
    assert (pool.census().loans, pool.census().quarantined_by_tickets) == ((), 2 * MIB)


def test_a_census_names_the_stream_that_holds_dropped_memory():
    pool, stream = moorage.Pool("sim"), moorage.Stream("sim")
    pool.alloc(2 * MIB, stream=stream, zeroed=True)
    waiting = moorage.PendingOnStream(stream.id, stream.raw, 2 * MIB)
    assert pool.census().pending_on_streams == (waiting,)
    stream.synchronize()
    assert (pool.census().pending_on_streams, pool.census().free) == ((), 2 * MIB)
