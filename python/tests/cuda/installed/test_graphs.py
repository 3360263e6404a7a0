import time

import torch
from stalls import needs_gpu
from support import MIB, run_python

import moorage

DATA = torch.arange(MIB, dtype=torch.int32)


def capture(source, layers=16, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        output = source
        for _ in range(layers):
            output = output.clone()
    return graph, output


def held(pool):
    stats = pool.stats()
    return stats.live + stats.pending


def assert_all_comes_back(pool, to):
    # The driver says that a graph is gone from a thread of its own.
    for _ in range(100):
        torch.cuda.empty_cache()
        if held(pool) <= to + MIB:
            return
        time.sleep(0.02)
    raise AssertionError(pool.stats())


def test_a_graph_reuses_its_temporaries_and_nobody_else_does(pool):
    source = DATA.cuda()
    before = held(pool)
    graph, output = capture(source)
    assert held(pool) - before < 4 * DATA.nbytes
    torch.cuda.empty_cache()
    bystanders = [DATA.cuda() for _ in range(8)]
    for offset in (1, 2):
        source.copy_(DATA + offset)
        graph.replay()
        assert torch.equal(output.cpu(), DATA + offset)
    assert all(torch.equal(it.cpu(), DATA) for it in bystanders)
    del graph, output, bystanders
    assert_all_comes_back(pool, before)


def test_a_graph_keeps_an_output_that_was_dropped(pool):
    source = (DATA + 1).cuda()
    graph, output = capture(source, layers=1)
    del output
    torch.cuda.empty_cache()
    bystanders = [DATA.cuda() for _ in range(8)]
    graph.replay()
    assert all(torch.equal(it.cpu(), DATA) for it in bystanders)


def test_the_graphs_of_a_pool_share_temporaries_and_dropped_outputs(pool):
    source, shared = DATA.cuda(), torch.cuda.graph_pool_handle()
    before = held(pool)
    graphs = [capture(source, pool=shared)[0] for _ in range(8)]
    last, output = capture(source, pool=graphs[0].pool())
    assert held(pool) - before < 4 * DATA.nbytes
    for graph in (*graphs, last):
        graph.replay()
    assert torch.equal(output.cpu(), DATA)
    del graphs, graph, last, output
    assert_all_comes_back(pool, before)


def test_a_graph_forks_to_a_second_stream(pool):
    source, side, graph = DATA.cuda(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    before = held(pool)
    with torch.cuda.graph(graph):
        main, first = torch.cuda.current_stream(), source.clone()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            branch = first.clone().clone().clone()
        first.record_stream(side)
        del first
        trunk = torch.empty_like(source).copy_(source.clone())
        main.wait_stream(side)
        output = branch.clone()
        del branch
    source.copy_(DATA + 1)
    graph.replay()
    assert torch.equal(output.cpu(), DATA + 1) and torch.equal(trunk.cpu(), DATA + 1)
    del graph, output, trunk
    assert_all_comes_back(pool, before)


def test_a_graph_keeps_the_inputs_that_are_dropped_in_its_capture():
    on_gpu, pinned, graph = DATA.cuda(), DATA.pin_memory(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [on_gpu.clone(), pinned.cuda(non_blocking=True)]
        del on_gpu, pinned
    bystanders = [torch.zeros_like(DATA).pin_memory().cuda() for _ in range(8)]
    graph.replay()
    assert all(torch.equal(it.cpu(), DATA) for it in outputs) and not bystanders[0].cpu().any()


def test_a_mem_pool_names_a_graph_pool_and_holds_up_no_sleep():
    source, mem_pool = DATA.cuda(), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(mem_pool):
        assert mem_pool.use_count() == 2
        moorage.Pool("cuda:0", suspendable=True, patience=5).suspend()
    graph, output = capture(source, pool=mem_pool.id)
    graph.replay()
    assert torch.equal(output.cpu(), DATA)


def test_a_graph_runs_again_after_its_weights_have_slept():
    sleeper = moorage.Pool("cuda:0", suspendable=True)
    with moorage.torch.use(sleeper):
        weights = DATA.cuda()
    graph, output = capture(weights)
    sleeper.suspend()
    sleeper.resume()
    graph.replay()
    assert torch.equal(output.cpu(), DATA)


@needs_gpu
def test_a_captured_training_step_computes_what_an_eager_one_does():
    def losses(is_captured):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(512, 512), torch.nn.GELU(), torch.nn.Linear(512, 512)]
        model, batch = torch.nn.Sequential(*layers).cuda(), torch.randn(256, 512, device="cuda")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step():
            optimizer.zero_grad()
            loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()
        torch.cuda.synchronize()
        if not is_captured:
            return [step().item() for _ in range(5)]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            loss = step()
        return [graph.replay() or loss.item() for _ in range(5)]

    assert losses(True) == losses(False)


def test_a_backward_graph_reuses_what_its_forward_graph_has_saved(pool):
    source, forward, backward = DATA.cuda(), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    before = held(pool)
    with torch.cuda.graph(forward):
        saved = [source.clone() for _ in range(8)]
    with torch.cuda.graph(backward, pool=forward.pool()):
        gradients = [saved.pop().clone() for _ in range(8)]
    assert held(pool) - before < 10 * DATA.nbytes
    forward.replay()
    backward.replay()
    assert all(torch.equal(it.cpu(), DATA) for it in gradients)


def test_a_capture_that_fails_leaves_nothing_open():
    # PyTorch's own state does not always survive that, so it has a process of its own.
    code = """
        import contextlib, torch, moorage
        moorage.torch.install(cuda=True)
        source = torch.empty(64, device="cuda")
        with contextlib.suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph()):
            source.clone()
            torch.cuda.synchronize()
        torch.empty(1 << 26, device="cuda")
        torch.cuda.empty_cache()
        moorage.Pool("cuda:0", suspendable=True, patience=5).suspend()
        print(torch.cuda.memory_reserved() < 1 << 27)
    """
    assert run_python(code) == "True\n"
