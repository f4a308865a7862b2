"""Ranks that each hold a part of a tensor, that flush together, and that have to find each other's addresses."""

import socket
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from resultbus.training import RankError, ranks
from support.ranks import launch

pytestmark = pytest.mark.heavy


def test_a_part_of_a_dtensor_is_neither_logged_nor_saved_as_the_whole():
    first, _ = launch("""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import Replicate

        def refusal(call, *args, **kwargs):
            try:
                call(*args, **kwargs)
            except ValueError as error:
                return str(error)

        dist.init_process_group("gloo")
        torch.manual_seed(0)
        model = torch.nn.Linear(8, 8)
        say(whole=model.weight.norm().item())
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        part, replicated = model.weight.norm(), model.weight.redistribute(placements=[Replicate()])
        with start({"dir": "all", "trackers": ["memory"], "checkpoints": False}) as run:
            calls = [(run.log_metrics, {"a": part}), (run.average, {"a": part}), (run.log_histogram, "a", model.weight)]
            say(values=[refusal(*call) for call in calls])
            run.log_metrics({"norm": part.full_tensor()}, 1)
            run.log_metrics({"norm": replicated.norm()}, 2)
            run.log_histogram("weight", replicated)
            say(logged=run.is_main and run.trackers[0].history("norm"))
        if RANK == 0:
            with start({"dir": "alone", "trackers": [], "distributed": False}) as run:
                say(items=[refusal(run.register, model=item) for item in (model, sharded(model))])
                run.register(state={"weight": model.weight})
                say(state=refusal(run.checkpoint, 1, force=True), saved=list(run.checkpoints))
        dist.barrier()
    """)
    assert all("full_tensor()" in message for message in first["values"])
    assert [value for _, value in first["logged"]] == pytest.approx([first["whole"]] * 2)
    assert all("without `distributed: false`" in message for message in [*first["items"], first["state"]])
    assert first["saved"] == []


def test_flush_waits_for_rank_0_on_all_ranks_and_each_may_call_it_alone():
    first, second = launch("""
        import time
        from resultbus.trackers import ResultTracker
        from resultbus.training import ranks

        class Slow(ResultTracker):
            answers = [True, True, False]

            def write(self, event): ...

            def wait_until_stored(self, timeout):
                time.sleep(0.3)
                pathlib.Path(f"left-{len(self.answers)}").touch()
                return self.answers.pop(0) if self.answers else True

        with start({"dir": "run", "trackers": [Slow()], "checkpoints": False}) as run:
            if run.is_main:
                run.flush()
            run.log_rank_means({"loss": 1}, 1)
            say(answers=[run.flush(), os.path.exists("left-2"), run.flush()])
            ranks._REPORT_AFTER = ranks._MARK_AFTER * 1.1
            say(alone=run.is_main or [run.flush(0.05), run.flush()])
            run.log_rank_means({"loss": 1}, 2)
    """)
    assert first["answers"] == second["answers"] == [True, True, False]
    assert second["alone"] == [False, False]


@pytest.mark.parametrize(
    ("of_name", "to_store", "of_other_rank", "chosen"),
    [
        ("127.0.0.1", "10.0.0.2", "127.0.0.1", "10.0.0.2"),
        ("127.0.0.1", "127.0.0.1", "10.0.0.9", "route to 10.0.0.9"),
        ("", "10.0.0.2", "10.0.0.9", "route to 10.0.0.9"),
        ("127.0.0.1", "10.0.0.2", "10.0.0.2", None),
        ("127.0.0.1", "127.0.0.1", "127.0.0.1", None),
        ("10.1.0.2", "10.0.0.2", "10.0.0.9", None),
    ],
)
def test_gloo_leaves_loopback_only_if_the_job_spans_machines(monkeypatch, of_name, to_store, of_other_rank, chosen):
    class Gloo:
        _Options = SimpleNamespace
        create_device = staticmethod(lambda hostname: hostname)

        def __init__(self, store, rank, size, options):
            self.devices = getattr(options, "_devices", [None])

    routes = {socket.gethostname(): of_name, "master": to_store}
    monkeypatch.setattr(ranks, "_address_towards", lambda host: routes.get(host, f"route to {host}"))
    monkeypatch.setattr(ranks, "_run_numbers", iter([0]))
    monkeypatch.setattr(dist, "ProcessGroupGloo", Gloo)
    monkeypatch.setenv("MASTER_ADDR", "master")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    store = dist.HashStore()
    store.set("resultbus/0/0/address/1", of_other_rank)
    assert ranks._TorchRanks(store, 0, 2)._group.devices == [chosen]


def test_the_real_gloo_connects_on_the_chosen_addresses():
    """Two more loopback addresses stand for two machines."""
    said = launch("""
        import psutil
        from resultbus.training import ranks

        del os.environ["GLOO_SOCKET_IFNAME"]
        own = f"127.0.0.{RANK + 2}"
        ranks._address_towards = lambda host: own if host.startswith("127.0.0.") else "127.0.0.1"
        ranks._is_on_network = lambda address: address != "127.0.0.1"
        with start({"dir": "run", "trackers": [], "checkpoints": False}) as run:
            listening = [each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"]
            say(listening=sorted(set(listening)))
            run.log_rank_means({"rank": RANK}, 1)
    """)
    assert [each["listening"] for each in said] == [["127.0.0.2"], ["127.0.0.3"]]


def test_a_failure_of_gloo_names_the_variable(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    with pytest.raises(RankError, match="set GLOO_SOCKET_IFNAME to the network interface"):
        ranks._TorchRanks(dist.HashStore(), 0, 2)
