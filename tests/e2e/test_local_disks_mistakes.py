"""Mistakes with a local disk's paths that could pass for success, or get misleading advice."""

import pytest
from harness import MIB
from test_config_reload import Configured
from test_local_disks_config import disk, file_disk


@pytest.mark.parametrize(("flag", "status", "words"), [
    ("v.sock=file:~/v.img", 2, "~ in '~/v.img'; write $HOME"),
    ("~/v.sock=file:v.img,size=1M", 2, "~ in '~/v.sock'; write $HOME"),
    ("v.sock=file:none/v.img", 1, "its folder is missing"),
    ("v.sock=file:none/v.img,size=1M", 1, "its folder is missing"),
    ("v.sock=file:link", 1, "a link to a missing file"),
])
def test_a_path_that_leads_nowhere_is_explained(lab, flag, status, words):
    lab.path("link").symlink_to("none/v.img")
    assert words in lab.run("bridge", "--disk", flag, status=status).stderr
    assert not list(lab.folder.glob("*.img"))


def test_a_folder_that_is_named_tilde_still_works(lab):
    lab.path("~").mkdir()
    lab.bridge("--disk", "v.sock=file:~/v.img,size=1M")
    assert lab.path("~/v.img").stat().st_size == MIB


def test_a_spec_in_the_file_key_makes_no_blank_disk(lab):
    lab.path("b.toml").write_text(disk("v", 'file = "file:v.img"', 'size = "1M"'))
    said = lab.run("bridge", "--config", "b.toml", status=2).stderr
    assert "b.toml:3: " in said and "give the path alone" in said
    assert not lab.path("file:v.img").exists()
    lab.random_file("file:v.img", MIB)
    lab.run("bridge", "--config", "b.toml", "--check")


@pytest.mark.parametrize("spec", ["file:v.img", "ram:1M", "rbd:image"])
def test_a_copy_to_a_spec_makes_no_file_of_that_name(lab, spec):
    lab.random_file("source", MIB)
    assert "write vhost:SOCKET" in lab.run("copy", "source", spec, status=2).stderr
    assert not lab.path(spec).exists()
    lab.run("copy", "source", f"./{spec}")
    lab.run("copy", spec, "back")
    assert lab.path("back").read_bytes() == lab.path("source").read_bytes()


def test_a_reload_says_whether_a_disk_becomes_writable(lab):
    lab.random_file("ro.img", MIB)
    read_only = "read-only = true"
    bridge = Configured(lab, "bridge", file_disk("ro", read_only) + file_disk("v"))
    bridge.reload(file_disk("ro", read_only) + file_disk("v", read_only))
    said = bridge.reload(file_disk("ro") + file_disk("v"))
    assert "v.sock (read-only = false from its next client on)" in said
    assert "ro.sock stays read-only" in said and "v.sock stays" not in said
    assert lab.json("info", "vhost:ro.sock")["read_only"]
    assert not lab.json("info", "vhost:v.sock")["read_only"]
