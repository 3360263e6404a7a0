"""A KV cache of tensors that another process reads through NIXL, before and after it has slept.

    UCX_TLS=tcp,self UCX_NET_DEVICES=lo python examples/nixl_kv_cache.py

It needs PyTorch and `nixl-cu12`. The owner tells the reader nothing but each loan's descriptor.
"""

import multiprocessing
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

# NIXL's wheel crashes if it is imported after conda's PyTorch.
from nixl_cu12._api import nixl_agent, nixl_agent_config

# isort: split
import torch

import moorage

LAYERS, BLOCKS, BLOCK_SHAPE = 4, 64, (2, 16, 8, 64)
REQUEST = [3, 17, 18, 40]
"""The blocks that the reader gets, of each layer."""


def new_domain(name: str) -> moorage.nixl.Domain:
    return moorage.nixl.Domain(nixl_agent(name, nixl_agent_config(backends=["UCX"])))


def checksum(blocks: list[torch.Tensor]) -> float:
    return float(torch.stack(blocks).double().sum())


def wait_until(is_over: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 60
    while not is_over():
        if time.monotonic() > deadline:
            raise TimeoutError("the transfer has not ended")
        time.sleep(0.001)


def read(nixl: moorage.nixl.Domain, theirs: moorage.ListDescriptor) -> float:
    """Reads the lent blocks into tensors of this process, and returns their checksum."""
    with moorage.torch.use(moorage.Pool("host", domains=[nixl])):
        blocks = [torch.empty(BLOCK_SHAPE, dtype=torch.bfloat16) for _ in range(len(theirs))]
    with moorage.torch.lend(blocks, "local") as ours:
        transfer = nixl.agent.initialize_xfer(
            "READ", nixl.local(ours), *nixl.remote(theirs), b"done"
        )
        nixl.agent.transfer(transfer)
        wait_until(lambda: bool(nixl.agent.check_xfer_state(transfer) == "DONE"))
        transfer.release()
    return checksum(blocks)


def reader(owner: Connection) -> None:
    nixl = new_domain("reader")
    while (descriptor := owner.recv()) is not None:
        owner.send(read(nixl, descriptor))


def serve(nixl: moorage.nixl.Domain, cache: list[torch.Tensor], peer: Connection) -> None:
    blocks = [layer[block] for layer in cache for block in REQUEST]
    # Leaving the block completes the loan's ticket, so it waits for the reader's note.
    with moorage.torch.lend(blocks, "read") as loan:
        peer.send(loan.descriptor)
        wait_until(lambda: bool(nixl.agent.get_new_notifs()))
    if peer.recv() != checksum(blocks):
        raise RuntimeError("the reader got other bytes")
    print(f"the reader got {len(blocks)} blocks")


def main() -> None:
    context = multiprocessing.get_context("spawn")
    peer, theirs = context.Pipe()
    process = context.Process(target=reader, args=(theirs,), daemon=True)
    process.start()

    nixl = new_domain("owner")
    pool = moorage.Pool("host", domains=[nixl], suspendable=True)
    with moorage.torch.use(pool):
        cache = [torch.randn(BLOCKS, *BLOCK_SHAPE, dtype=torch.bfloat16) for _ in range(LAYERS)]
    serve(nixl, cache, peer)

    pool.suspend()
    print(f"asleep, with {pool.stats().reserved} bytes reserved")
    pool.resume()
    serve(nixl, cache, peer)

    peer.send(None)
    process.join()


if __name__ == "__main__":
    main()
