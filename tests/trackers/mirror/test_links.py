"""Symbolic links in a checkpoint."""

import shutil
from pathlib import Path

import pytest

from resultbus.training import Saver, restore
from support import contents, quiet_run
from support.cli import resultbus


def linking(**links):
    def save(folder):
        (folder / "parts").mkdir()
        (folder / "parts/weights").write_text("weights")
        for name, target in links.items():
            (folder / name).symlink_to(target)

    return Saver(save, id)


def saved_with(saver, **settings):
    with quiet_run(dir="run", monitor=None, **settings)[0] as run:
        run.register(files=saver)
        return run.checkpoint(1, force=True).path / "files"


def fetched_texts(url):
    folder = restore(url, "last").path / "files"
    assert not any(path.is_symlink() for path in folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): data.decode() for path, data in contents(folder).items()}


def test_a_link_comes_back_as_a_copy_of_what_it_leads_to(s3):
    saved_with(linking(best="parts/weights", latest="parts", dangling="nothing", itself="itself"), mirror=s3.url)
    assert fetched_texts(s3.url) == dict.fromkeys(["parts/weights", "best", "latest/weights"], "weights")


@pytest.mark.parametrize(("target", "problem"), [("../../../../private", "out of its"), (".", "to a folder that it")])
def test_sync_refuses_a_link_out_of_the_checkpoint_and_one_without_an_end(s3, target, problem, reports):
    Path("private").write_text("private")
    saved = saved_with(linking(), mirror=s3.url)
    s3.bucket().delete(list(s3.all_keys()))
    (saved / "link").symlink_to(target)
    assert "lacks a part of the run" in resultbus("sync", "run", status=1).err
    assert (s3.steps(), s3.steps_moved("upload", "link")) == ([], [])
    assert f"link is a symbolic link {problem}" in reports()[0]
    (saved / "link").unlink()
    shutil.copy("private", saved / "link")
    resultbus("sync", "run")
    assert fetched_texts(s3.url)["link"] == "private"


def test_the_job_itself_copies_what_a_link_out_of_its_checkpoint_leads_to(s3):
    Path("vocabulary").write_text("words")
    saved_with(linking(vocabulary=Path("vocabulary").absolute()), mirror=s3.url)
    assert fetched_texts(s3.url)["vocabulary"] == "words"
