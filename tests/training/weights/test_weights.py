"""`resultbus weights`, on what the real writers save."""

import os
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from resultbus.training import Saver, export_weights, sharded, start
from support import LOSS, change_a_byte, contents, run_python
from support.cli import resultbus
from support.trainer import TEXTS, Plain, gpt2, run_with, trainer_for

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")]

LOSSES = [3, 1, 4, 2, 5]


def run_of(change=lambda step: None, *, background=False, **items):
    checkpoints = {"keep": [{"type": "best", "keep": 3}, "last"], "background": background}
    with start({"dir": "run", "trackers": [], "monitor": LOSS, "checkpoints": checkpoints}) as run:
        run.register(**items)
        for step in run.steps(len(LOSSES)):
            with torch.no_grad():
                change(step)
            run.log_metrics({"loss": LOSSES[step - 1]})
    return run


def filling(model):
    return lambda step: [tensor.fill_(step) for tensor in model.state_dict().values()]


def values_in(path="out.safetensors"):
    return {key: set(tensor.flatten().tolist()) for key, tensor in load_file(path).items()}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for key, tensor in expected.items():
        assert (found[key].dtype, found[key].shape) == (tensor.dtype, tensor.shape), key
        assert found[key].tolist() == tensor.tolist(), key


@pytest.mark.parametrize(
    ("options", "value", "said"),
    [
        ([], 2, "model of step 2"),
        (["--which", "last"], 5, "model of step 5"),
        (["--which", "4"], 4, "model of step 4"),
        (["--item", "critic"], -2, "critic of step 2"),
        (["--average", "2"], 3, "the mean model of steps 2, 4"),
    ],
)
def test_it_writes_the_one_that_is_asked_for_and_changes_nothing(options, value, said):
    model, critic = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    run_of(lambda step: (filling(model)(step), filling(critic)(-step)), model=model, critic=critic)
    before = contents("run")
    assert (
        resultbus("weights", "run", "-o", "new/out.safetensors", *options).out == f"Wrote new/out.safetensors: {said}\n"
    )
    assert values_in("new/out.safetensors") == {"weight": {value}, "bias": {value}}
    assert (contents("run"), [path.name for path in Path("new").iterdir()]) == (before, ["out.safetensors"])
    assert Path("new/out.safetensors").stat().st_mode == Path("run/journal.jsonl").stat().st_mode


@pytest.mark.parametrize("background", [False, True])
def test_tensors_of_each_type_and_layout_come_out_as_they_are(background):
    base = torch.arange(24.0).reshape(4, 6)
    types = [torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.int8, torch.uint16, torch.bool]
    tensors = {str(dtype): base.to(dtype) for dtype in types}
    tensors |= {
        "whole": base,
        "tied": base,
        "transposed": base.T,
        "part": base[1:3, 2::2],
        "spread": base[0].expand(3, 6),
    }
    tensors |= {"scalar": torch.tensor(7), "empty": torch.zeros(0, 3), "parameter": torch.nn.Parameter(base + 1)}
    run_of(model={**tensors, "nested": {"list": [np.arange(6, dtype="int32").reshape(2, 3).T]}}, background=background)
    export_weights("run", "out.safetensors")
    assert_same(load_file("out.safetensors"), tensors | {"nested.list.0": torch.arange(6).reshape(2, 3).T.int()})


def test_the_mean_is_taken_in_a_wide_type_and_counts_are_the_bests():
    state = {"half": torch.zeros(1).half(), "brain": torch.zeros(1).bfloat16(), "count": torch.tensor(0)}
    state |= {"mask": torch.tensor([-torch.inf, 0.1]), "flag": torch.tensor(False)}

    def change(step):
        state["half"].fill_(60_000)  # A sum of two would overflow.
        state["brain"].fill_({2: 256, 4: 1, 1: 1}.get(step, 0))  # 256 + 1 is 256 in this type.
        state["count"].fill_(step)
        state["flag"].fill_(step == 2)

    run_of(change, model=state)
    assert [each.step for each in export_weights("run", "out.safetensors", average=3)] == [2, 4, 1]
    change(2)
    assert_same(load_file("out.safetensors"), state | {"brain": torch.tensor([86.0]).bfloat16()})


def test_a_wrapped_models_weights_fit_the_plain_one():
    model = Plain()
    run_of(model=torch.nn.DataParallel(torch.compile(model, backend="eager")), sharded=sharded(model))
    for item in ("model", "sharded"):
        export_weights("run", "out.safetensors", item=item, average=2)
        assert_same(load_file("out.safetensors"), model.state_dict())


class Bomb:
    def __reduce__(self):
        return os.mkdir, ("went off",)


@pytest.mark.parametrize("weights", [torch.ones(2), np.ones(2, "float32")], ids=["torch", "pickle"])
def test_no_pickled_code_is_run_and_neither_is_torch_imported(weights):
    run_of(model={"weights": weights, "name": "tiny"}, other={"weights": weights, "extra": Bomb()})
    said = run_python("""
        import sys
        from resultbus.training import CheckpointError, export_weights
        export_weights("run", "out.safetensors", average=2)
        try:
            export_weights("run", "out.safetensors", item="other")
        except CheckpointError as error:
            print(error, file=sys.stderr)
        assert "torch" not in sys.modules
    """).stderr
    assert ("are left out: name" in said, "extra is a mkdir, which safetensors cannot hold" in said) == (True, True)
    assert (values_in(), Path("went off").exists()) == ({"weights": {1}}, False)


def test_a_registered_hugging_face_model_becomes_a_folder():
    model = gpt2().bfloat16()
    run_of(filling(model), model=torch.compile(model, backend="eager"))
    resultbus("weights", "run", "-o", "best", "--average", 2)
    loaded = transformers.AutoModelForCausalLM.from_pretrained("best", dtype="auto")
    filling(model)(3)
    assert_same(loaded.state_dict(), model.state_dict())
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    resultbus("weights", "run", "-o", "best")
    assert values_in("best/model.safetensors")["transformer.wte.weight"] == {2}
    resultbus("weights", "run", "-o", "out.safetensors")
    assert values_in()["transformer.wte.weight"] == {2}


def test_a_savers_sharded_folder_becomes_one_file():
    model = gpt2()
    run_of(filling(model), model=Saver(lambda folder: model.save_pretrained(folder, max_shard_size=300), id))
    assert Path("run/checkpoints/step-00000002/model/model.safetensors.index.json").exists()
    export_weights("run", "best")
    filling(model)(2)
    assert_same(transformers.AutoModelForCausalLM.from_pretrained("best").state_dict(), model.state_dict())


@pytest.mark.parametrize("with_adapters", [False, True])
def test_the_trainers_best_opens_with_from_pretrained(with_adapters):
    model = gpt2()
    model.save_pretrained("base")
    if with_adapters:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
    with run_with() as run:
        trainer_for(run, model, TEXTS).fit()
    run.restore("best")
    resultbus("weights", "run", "-o", "best")
    loaded = transformers.AutoModelForCausalLM.from_pretrained("base" if with_adapters else "best")
    loaded = peft.PeftModel.from_pretrained(loaded, "best") if with_adapters else loaded
    assert_same(loaded.state_dict(), model.state_dict())
    assert {path.suffix for path in Path("best").iterdir()} <= {".json", ".safetensors", ".md"}
    assert not Path("best/trainer_state.json").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "is neither a run folder nor a checkpoint"),
        (["run", "--item", "modle"], "unknown item 'modle'"),
        (["run", "--item", "counts"], "holds no tensors"),
        (["run", "--item", "words"], "holds no tensors that can be read; copy what you need of it (words.txt)"),
        (["run", "--item", "sparse"], "is sparse, quantized or of another kind"),
        (["run", "--item", "growing", "--average", 2], "cannot average rows: it has the shapes (2,) and (4,)"),
        (["run", "--which", 3], "one of the steps 1, 2, 4, 5"),
        (["run", "--which", "last", "--average", 2], "--average: takes the best checkpoints"),
        (["run", "--average", 5], "has 4 with a score; to keep that many"),
        (["run/checkpoints/step-00000002", "--average", 2], "has 1 with a score"),
        (["run", "-o", "run/checkpoints/step-00000002/model.pt"], "--output: "),
        (["run", "-o", "run"], "is a folder; name a file"),
        (["run", "-o", "run/config.yaml/out"], "cannot write"),
        (["run", "--which", 1], "is damaged: model.pt"),
    ],
)
def test_what_cannot_be_done_is_explained_and_leaves_nothing(arguments, message):
    growing, words = {}, Saver(lambda folder: (folder / "words.txt").touch(), id)
    others = {"counts": {"tokens": 1}, "words": words, "sparse": {"table": torch.eye(2).to_sparse()}}
    run_of(lambda step: growing.update(rows=torch.ones(step)), model=Plain(), growing=growing, **others)
    change_a_byte("run/checkpoints/step-00000001/model.pt")
    before = contents(".")
    assert message in resultbus("weights", "-o", "out", *arguments, status=2).err
    assert (contents("."), list(Path().iterdir())) == (before, [Path("run")])


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 cut", bytes(100)])
def test_a_file_that_is_not_what_its_name_says(content):
    run_of(
        model=Saver(lambda folder: (folder / "model.ckpt").write_bytes(content), id),
        other=Saver(lambda folder: (folder / "model.safetensors").write_bytes(content), id),
    )
    for item in ("model", "other"):
        assert "cannot read the tensors of" in resultbus("weights", "run", "-o", "out", "--item", item, status=2).err


def test_a_name_that_torch_load_would_be_given_is_refused():
    run_of(model=torch.nn.Linear(2, 2))
    assert "call it best.safetensors" in resultbus("weights", "run", "-o", "best.pt", status=2).err
    assert not Path("best.pt").exists()


def test_it_says_when_the_runs_best_was_never_saved():
    checkpoints = {"save": {"type": "explicit", "steps": [1]}, "keep": "last"}
    with start({"dir": "run", "trackers": [], "monitor": LOSS, "checkpoints": checkpoints}) as run:
        run.register(model=torch.nn.Linear(2, 2))
        for step in run.steps(3):
            run.log_metrics({"loss": LOSSES[step - 1]})
    said = resultbus("weights", "run", "-o", "out.safetensors")
    assert ("of step 1" in said.out, "the run's best, 1 at step 2, has no checkpoint" in said.err) == (True, True)
