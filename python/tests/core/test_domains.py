import time
import weakref

import pytest
from support import MIB, Card, run_python, run_threads

import moorage


class Failing(Card):
    def __init__(self, method, error):
        super().__init__()
        self.error = error
        setattr(self, method, self.fail)

    def fail(self, _):
        raise self.error


@pytest.mark.parametrize("method", ["register", "key"])
@pytest.mark.parametrize(
    ("error", "raised"),
    [(OSError("no route"), moorage.DriverError), (MemoryError("no keys"), moorage.OutOfMemory)],
)
def test_a_domains_exception_is_the_cause_and_nothing_is_kept(method, error, raised):
    card = Failing(method, error)
    pool = moorage.Pool("host", domains=[card])
    with pytest.raises(raised, match=str(error)) as failure:
        pool.alloc(MIB)
    assert failure.value.__cause__ is error
    assert pool.stats().reserved == 0 and not card.spans


def test_ctrl_c_inside_a_domain_stays_what_it_is():
    with pytest.raises(KeyboardInterrupt):
        moorage.Pool("host", domains=[Failing("register", KeyboardInterrupt())]).alloc(MIB)


def test_memory_that_a_domain_will_not_let_go_of_is_kept():
    pool = moorage.Pool("host", domains=[Failing("deregister", OSError("stuck"))])
    pool.alloc(MIB)
    with pytest.raises(moorage.DriverError, match="stuck"):
        pool.trim()
    assert pool.stats().quarantined >= MIB


def test_a_domain_that_grows_its_own_pool_is_refused():
    class Greedy(Card):
        def register(self, span):
            pool.alloc("64MiB")

    pool = moorage.Pool("host", domains=[Greedy()])
    with pytest.raises(moorage.DriverError) as failure:
        pool.alloc(MIB)
    assert isinstance(failure.value.__cause__, moorage.Busy)


def test_a_pool_that_is_dropped_while_an_exception_rises_deregisters():
    card = Card()

    def used_pool():
        pool = moorage.Pool("host", domains=[card])
        pool.alloc(MIB)
        return pool

    with pytest.raises(ZeroDivisionError):
        [used_pool(), 1 / 0]
    assert card.serial == 1 and not card.spans


def test_a_domain_that_refers_to_its_pool_weakly_lets_it_go():
    card = Card()
    pool = moorage.Pool("host", domains=[card])
    card.pool = weakref.proxy(pool)
    pool.alloc(MIB)
    del pool
    assert card.serial == 1 and not card.spans


def test_threads_that_grow_and_trim_one_pool_do_not_deadlock():
    card = Card()
    pool = moorage.Pool("host", domains=[card])

    def churn():
        for size in range(1, 200):
            pool.alloc(size << 14).lend().ticket.complete()
            pool.trim()

    run_threads(*[churn] * 4)
    assert pool.stats().allocations == 4 * 199 and card.serial > 100


def test_a_domain_by_name_gives_keys():
    with moorage.Pool("sim", domains=["sim"]).alloc(64).lend() as loan:
        assert list(loan.descriptor.keys) == ["sim"]


def test_the_interpreter_ends_well_with_everything_alive():
    code = """
        import threading, moorage
        class Card(moorage.Domain):
            def register(self, span): pass
            def deregister(self, registration): pass
        pool = moorage.Pool("host", domains=[Card()])
        view, loan = memoryview(pool.alloc(64)), pool.alloc(64).lend()
        capsule, use = pool.alloc(64).__dlpack__(), pool.alloc(64).use_on(moorage.Stream("host"))
        threading.Thread(target=loan.wait, daemon=True).start()
        print("end")
    """
    assert run_python(code) == "end\n"


def test_ctrl_c_inside_deregister_loses_no_memory_and_is_not_lost():
    class Interrupted(Card):
        def deregister(self, registration):
            self.deregister = super().deregister
            raise KeyboardInterrupt

    card = Interrupted()
    pool = moorage.Pool("host", domains=[card])
    pool.alloc(MIB)
    with pytest.raises(KeyboardInterrupt):
        pool.trim()
        time.sleep(5)
    assert pool.stats().reserved == 0 and not card.spans


@pytest.mark.parametrize("attempt", range(5))
def test_the_interpreter_ends_well_while_a_daemon_thread_is_in_a_domain(attempt):
    code = """
        import threading, time, moorage
        class Slow(moorage.Domain):
            def register(self, span): time.sleep(0.001)
            def deregister(self, registration): time.sleep(0.001)
        pool = moorage.Pool("host", domains=[Slow()])
        def churn():
            while True: pool.alloc("1MiB"); pool.trim(); pool.stats()
        threading.Thread(target=churn, daemon=True).start()
        time.sleep(0.05)
        print("end")
    """
    assert run_python(code) == "end\n"
