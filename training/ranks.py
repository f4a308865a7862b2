"""The processes that train one run together, and the one way in which they talk."""

import importlib
import ipaddress
import itertools
import os
import pickle
import re
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

from ..common.errors import ResultbusError, first_few, in_words, report, warn

T = TypeVar("T")

# A step's message fits. A longer one takes a second round.
_MESSAGE_BYTES = 256
_LENGTH_BYTES = 8
# Rank 0 may evaluate or save alone for long. A rank that dies is noticed at once, by its connections.
_TIMEOUT = timedelta(hours=2)
# The others may be stuck in a collective of the script's, which a rank that has failed will never enter.
_TIMEOUT_AFTER_FAILURE = timedelta(seconds=30)
_TIMEOUT_ON_LEAVING = timedelta(seconds=5)
# A rank that has waited so long marks that in the store, from which the others can tell who has not come.
_MARK_AFTER = timedelta(seconds=1)
_REPORT_AFTER = timedelta(seconds=30)
_POLL_SECONDS = 0.02

_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# How torch, srun, Open MPI and MPICH say how many processes they have started.
_SIZE_VARIABLES = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")

_run_numbers = itertools.count()


class RankError(ResultbusError, RuntimeError):
    """Another rank has failed or is gone, or the ranks do not make the same calls."""


class Ranks:
    """This process's place among those of its run. This class is a run of one process."""

    rank = 0
    size = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def exchange(self, topic: str, task: Callable[[], T]) -> list[T]:
        """Run `task` on every rank, and give each the results of all. If it raises on one, this raises on all.

        All ranks must call it in the same order. `topic` says what for, and must be the same on each.
        """
        return [task()]

    def from_main(self, topic: str, task: Callable[[], T]) -> T:
        """Run `task` on rank 0, and give its result or its failure to all."""
        results: list[Any] = self.exchange(topic, task if self.is_main else lambda: None)
        return results[0]

    def ask_with_main(self, ask: Callable[[], bool], timeout: float | None) -> bool:
        """Whether `ask` says yes here, and within `timeout` seconds in the same call on rank 0.

        Any rank may make the call alone: rank 0 waits for nobody, and the others soon give up if it does not begin.
        """
        return ask()

    def require_all_joined(self) -> None:
        """Raise if this process has by now joined a group of which its run knows nothing. Call it before training."""

    def for_another_thread(self) -> "Ranks":
        """The same ranks on a line of their own, whose exchanges cannot mix with these. All ranks must call it."""
        return Ranks()

    def leave(self, failure: str | None = None) -> None:
        """End the talk, perhaps because of a `failure`. A rank that still waits for this one gets an error."""


class _Unjoined(Ranks):
    """One of several processes that a launcher has started. They count as separate runs until they form a group."""

    def require_all_joined(self) -> None:
        size = _size_of_default_group()
        if size is not None and size > 1:
            raise RankError(
                f"this process is one of {size} that train together, but its run was started before they formed a "
                "group, and would save and stop without the others. Call torch.distributed.init_process_group before "
                "start(); if this process alone has a run, set `distributed: false`"
            )


class _TorchRanks(Ranks):
    """Talks through a gloo group of its own, on the CPU.

    So it waits for no accelerator, works beside NCCL, and outlives the script's own group.
    """

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._torch: Any = importlib.import_module("torch")
        distributed = self._torch.distributed
        # torchrun keeps its store when it restarts the workers.
        name = f"resultbus/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_run_numbers)}"
        self._store = store  # On rank 0 this may be the server that the others still talk to.
        self._own_store: Any = distributed.PrefixStore(name, store)
        try:
            self._group: Any = self._connect(distributed.ProcessGroupGloo)
        except RuntimeError as error:
            raise RankError(
                f"rank {rank} cannot reach the other ranks through gloo ({in_words(error)}). If all are running, set "
                "GLOO_SOCKET_IFNAME to the network interface that connects the machines, as in GLOO_SOCKET_IFNAME=eth0"
            ) from error
        self._rounds = 0
        self._questions = 0
        """The calls of `ask_with_main` since the last round."""
        self._reported_waits: set[tuple[str, str]] = set()

    def exchange(self, topic: str, task: Callable[[], T]) -> list[T]:
        try:
            message = pickle.dumps((topic, None, task()))
        except BaseException as error:
            with suppress(RankError):
                self._gather(topic, pickle.dumps((topic, in_words(error), None)), _TIMEOUT_AFTER_FAILURE)
            raise
        answers = [pickle.loads(data) for data in self._gather(topic, message, _TIMEOUT)]
        for rank, (their_topic, failure, _) in enumerate(answers):
            if failure is not None:
                raise RankError(f"rank {rank} failed while {their_topic}: {failure}")
        for rank, (their_topic, _, _) in enumerate(answers):
            if their_topic != topic:
                raise RankError(
                    f"rank {self.rank} is {topic}, but rank {rank} is {their_topic}; all must make the same calls"
                )
        return [result for _, _, result in answers]

    def ask_with_main(self, ask: Callable[[], bool], timeout: float | None) -> bool:
        if self._group is None:
            return ask()
        self._questions += 1
        asked, answered = (f"{stage}/{self._rounds}/{self._questions}" for stage in ("asked", "answered"))
        began, answer = time.monotonic(), False
        if self.is_main:
            self._tell(asked, "")
            try:
                answer = ask()
            finally:
                self._tell(answered, str(answer))
            return answer
        deadline = began + (_TIMEOUT.total_seconds() if timeout is None else timeout)
        return (
            ask()
            and self._hear(asked, min(deadline, began + _REPORT_AFTER.total_seconds())) is not None
            and self._hear(answered, deadline) == b"True"
        )

    def for_another_thread(self) -> Ranks:
        return _TorchRanks(self._store, self.rank, self.size)

    def leave(self, failure: str | None = None) -> None:
        # Closing is not enough: forked data loaders hold the connections open.
        if failure is not None:
            with suppress(RankError):
                self._gather("training", pickle.dumps(("training", failure, None)), _TIMEOUT_ON_LEAVING)
        self._group = None

    def _connect(self, gloo: Any) -> Any:
        """Gloo listens on the address of the host's name. That is often loopback, which no other machine reaches."""
        server = getattr(self._store, "_underlying_non_prefix_store", self._store)
        own = _address_towards(getattr(server, "host", None) or os.environ.get("MASTER_ADDR", ""))
        self._own_store.set(f"address/{self.rank}", own)
        if "GLOO_SOCKET_IFNAME" not in os.environ and not _is_on_network(_address_towards(socket.gethostname())):
            keys = [f"address/{rank}" for rank in range(self.size)]
            self._own_store.wait(keys, _TIMEOUT)
            addresses = [address.decode() for address in self._own_store.multi_get(keys)]
            # On the store's machine, `own` may be loopback too. So it is the route to another machine that counts.
            other = next((address for address in addresses if address != own and _is_on_network(address)), None)
            if other or (_is_on_network(own) and len(set(addresses)) > 1):
                options = gloo._Options()
                options._devices = [gloo.create_device(hostname=_address_towards(other) if other else own)]
                options._timeout = _TIMEOUT
                return gloo(self._own_store, self.rank, self.size, options)
        return gloo(self._own_store, self.rank, self.size, _TIMEOUT)

    def _tell(self, key: str, value: str) -> None:
        with suppress(RuntimeError):  # The store may be gone.
            self._own_store.set(key, value)

    def _hear(self, key: str, deadline: float) -> bytes | None:
        """What is told under `key` by then. The store's own wait would hold up the other threads that use it."""
        with suppress(RuntimeError):
            while not (is_told := self._own_store.check([key])) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            return self._own_store.get(key) if is_told else None
        return None

    def _gather(self, topic: str, data: bytes, timeout: timedelta) -> list[bytes]:
        heads = self._gather_equal(topic, len(data).to_bytes(_LENGTH_BYTES, "little") + data, _MESSAGE_BYTES, timeout)
        lengths = [int.from_bytes(head[:_LENGTH_BYTES], "little") for head in heads]
        if max(lengths) <= _MESSAGE_BYTES - _LENGTH_BYTES:
            return [head[_LENGTH_BYTES:] for head in heads]  # pickle ignores the padding.
        return self._gather_equal(topic, data, max(lengths), timeout)

    def _gather_equal(self, topic: str, data: bytes, length: int, timeout: timedelta) -> list[bytes]:
        """The first `length` bytes of each rank's data, padded."""
        if self._group is None:
            raise RankError(f"rank {self.rank} is {topic}, but its run has ended or has lost the other ranks")
        torch, received = self._torch, bytearray(length * self.size)
        sent = torch.frombuffer(bytearray(data[:length].ljust(length, b"\0")), dtype=torch.uint8)
        parts = list(torch.frombuffer(received, dtype=torch.uint8).split(length))
        options = torch.distributed.distributed_c10d.AllgatherOptions()
        options.timeout = timeout
        self._rounds += 1
        self._questions = 0
        try:
            work = self._group.allgather([parts], [sent], options)
            if timeout == _TIMEOUT and not _ends_within(work, _MARK_AFTER):
                with suppress(RuntimeError):  # The store may be gone, and the exchange does not need it.
                    self._explain_long_wait(topic, work)
            work.wait()
        except RuntimeError as error:
            self.leave()
            raise RankError(
                f"another rank has failed or has left the run while rank {self.rank} was {topic}"
            ) from error
        return [bytes(received[start : start + length]) for start in range(0, len(received), length)]

    def _explain_long_wait(self, topic: str, work: Any) -> None:
        """If `work` takes long, the first of the ranks that wait says for whom, once for each kind of wait."""
        self._own_store.set(f"waiting/{self.rank}", str(self._rounds))
        if _ends_within(work, _REPORT_AFTER - _MARK_AFTER):
            return
        absent: list[str] = []
        for rank in range(self.size):
            is_waiting = self._own_store.add(f"waiting/{rank}", 0) == self._rounds  # `get` would wait for the key.
            if not is_waiting:
                absent.append(str(rank))
            elif rank < self.rank:
                return
        whom = f"rank {first_few(absent)}" if absent else "the other ranks"
        kind = (re.sub(r"\d+", "", topic), whom)
        if kind not in self._reported_waits:
            self._reported_waits.add(kind)
            report(
                f"rank {self.rank} is {topic}, and has waited {_REPORT_AFTER.total_seconds():g} s for {whom}. "
                "It waits on, since a rank may just be busy. But all ranks must make the same calls of the run: "
                "one that stands under `if rank == 0` hangs the job"
            )


def _address_towards(host: str) -> str:
    """This machine's address on the route to `host`, or "" if there is none. No packet is sent."""
    with suppress(OSError, UnicodeError):
        for family, kind, _, _, target in socket.getaddrinfo(host or None, 1, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                return probe.getsockname()[0]
    return ""


def _is_on_network(address: str) -> bool:
    return bool(address) and not ipaddress.ip_address(address).is_loopback


def _ends_within(work: Any, time: timedelta) -> bool:
    """Whether a collective has succeeded or failed by then. If not, it goes on."""
    try:
        work.wait(time)
    except RuntimeError:
        return work.is_completed()
    return True


def find_ranks() -> Ranks:
    """Join the other ranks: those of torch's default group, or else those that the variables of torchrun describe."""
    size = _size_of_default_group()
    if size is None and (missing := [name for name in _RANK_VARIABLES if name not in os.environ]):
        return _alone(missing)
    if size == 1 or (size is None and os.environ["WORLD_SIZE"].strip() == "1"):
        return Ranks()
    distributed: Any = importlib.import_module("torch.distributed")
    rank = os.environ["RANK"] if size is None else distributed.get_rank()
    message = (
        f"rank {rank} has waited {_REPORT_AFTER.total_seconds():g} s for all other ranks to call start(), and waits "
        "on. If this rank alone has a run, set `distributed: false`"
    )
    reminder = threading.Timer(_REPORT_AFTER.total_seconds(), report, [message])
    reminder.start()
    try:
        if size is None:
            return _TorchRanks(*next(distributed.rendezvous("env://")))
        return _TorchRanks(distributed.distributed_c10d._get_default_store(), distributed.get_rank(), size)
    finally:
        reminder.cancel()


def _size_of_default_group() -> int | None:
    """None if the script has not set one up."""
    distributed: Any = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_world_size()
    return None


def _alone(missing: list[str]) -> Ranks:
    """Warn if a launcher has started several processes. They may be meant as separate runs, so they are not joined."""
    size_variable = next((name for name in _SIZE_VARIABLES if name in os.environ), "")
    size = os.environ.get(size_variable, "").strip()
    if not size.isdecimal() or int(size) <= 1:
        return Ranks()
    warn(
        f"this is one of {size} processes ({size_variable}), but it starts a run of its own, since the environment "
        f"lacks {', '.join(missing)}. For one run, set those (under srun, RANK=$SLURM_PROCID in each task), or "
        "call torch.distributed.init_process_group before start(). For separate runs, set `distributed: false`"
    )
    return _Unjoined()
