"""Local disks in a bridge's configuration file, and reloading them."""

import pytest
from harness import MIB
from pages import block
from test_config_reload import NO_DISK, Configured
from test_local_disks import BLOCK, disks, guest_on, serial_of
from vhost_guest import OK
from volume_rig import assert_goes_on


def disk(name: str, *lines: str) -> str:
    return "\n".join(["[[disk]]", f'socket = "{name}.sock"', *lines, ""])


def file_disk(name: str, *lines: str) -> str:
    return disk(name, f'file = "{name}.img"', 'size = "1M"', *lines)


def test_paths_are_relative_to_the_file_and_both_forms_take_options(lab):
    lab.path("etc").mkdir()
    lab.random_file("etc/ro.img", MIB)
    lab.path("etc/b.toml").write_text(
        block("local-disks.md", "Volumes", "toml").replace("direct = true", "direct = false")
        + disk("a", 'file = "a,b.img"', "size = 1048576", 'block-size = "4k"')
        + disk("b", 'address = "file:c,,d.img,size=1M"', "block-size = 4096")
        + disk("ro", 'file = "ro.img"', "read-only = true")
        + disk("ro2", 'address = "file:ro.img"', "read-only = true"))
    lab.run("bridge", "--config", "etc/b.toml", "--check")
    assert len(list(lab.path("etc").iterdir())) == 2 and not lab.state_folder.exists()
    lab.bridge("--config", "etc/b.toml")
    shown = {name: each["volume"] for name, each in disks(lab).items()}
    assert [shown[f"etc/{name}.sock"]["block_size_bytes"] for name in "ab"] == [4096, 4096]
    assert shown["etc/ro.sock"]["read_only"] and shown["etc/ro2.sock"]["read_only"]
    assert lab.path("etc/a,b.img").stat().st_size == lab.path("etc/c,d.img").stat().st_size == MIB
    assert serial_of(guest_on(lab, "etc/vm.sock")).startswith(b"system\0")


@pytest.mark.parametrize(("lines", "line", "words"), [
    (['file = "a"', 'address = "shm:t"'], 4, "either one volume of its own or"),
    (['file = "a"', 'ram = "1M"'], 4, "exactly one of ram, file and rbd"),
    (['address = ["file:a", "file:b"]'], 3, "give each volume its own disk"),
    (['address = "shm:t"', "direct = true"], 4, "that is for a local disk"),
    (['address = "a.img"'], 3, "file:PATH"),
    (['path = "a.img"'], 3, "the nearest valid one is 'file'"),
    (['file = "a"', 'size = "1000"'], 4, "whole blocks"),
    (['address = "file:a,read-only"', "force = true"], 1, "remove force or read-only"),
    (['file = "a"', 'key-file = "a.key"'], 1, "remove its key-file"),
], ids=lambda value: str(value)[:24])
def test_an_error_in_a_local_disk_gives_the_line_and_the_remedy(lab, lines, line, words):
    lab.key("a")
    lab.path("a.toml").write_text(disk("v", *lines))
    said = lab.run("bridge", "--config", "a.toml", "--check", status=2).stderr
    assert said.startswith(f"farblock bridge: a.toml:{line}: ") and words in said


def test_local_disks_come_and_go_beside_one_that_stays(lab):
    bridge = Configured(lab, "bridge", NO_DISK)
    assert not lab.state_folder.exists()
    stays = disk("v", 'ram = "1M"')
    assert "added disk v.sock" in bridge.reload(stays)
    guest = guest_on(lab)
    assert guest.write(0, BLOCK) == OK

    assert "added disk a.sock" in bridge.reload(stays + file_disk("a"))
    assert_goes_on(guest_on(lab, "a.sock"))
    assert list(lab.state_folder.glob("volume-*"))
    renamed = stays + disk("b", 'file = "a.img"')
    assert "is served as a.sock" in bridge.reload(renamed, status=1)
    assert "removed disk a.sock" in bridge.reload(stays)
    assert not lab.path("a.sock").exists() and lab.path("a.img").exists()
    bridge.reload(renamed)
    assert_goes_on(guest_on(lab, "b.sock"))
    assert guest.read(0, 4096) == BLOCK


@pytest.mark.parametrize("faulty", [disk("b", 'file = "none.img"'), disk("no/b", 'ram = "1M"')],
                         ids=["volume", "socket"])
def test_a_reload_that_fails_leaves_no_disk_and_no_file(lab, faulty):
    bridge = Configured(lab, "bridge", file_disk("v"))
    new = file_disk("a", 'id = "mine"')
    assert "nothing changed" in bridge.reload(new + faulty, status=1)
    assert not list(lab.folder.glob("a.*"))
    assert_goes_on(guest_on(lab))
    assert "added disk a.sock" in bridge.reload(file_disk("v") + new)


def test_a_reload_destroys_a_ram_disk_only_with_force(lab):
    bridge = Configured(lab, "bridge", disk("v", 'ram = "1M"'))
    guest = guest_on(lab)
    assert guest.write(0, BLOCK) == OK
    assert "would destroy the data of RAM volume v.sock" in bridge.reload(NO_DISK, status=1)
    assert guest.read(0, 4096) == BLOCK
    assert "removed disk v.sock" in lab.run("reload", "--force").stdout


def test_a_reload_puts_no_other_volume_behind_a_socket(lab):
    far = disk("far", 'address = "shm:t.sock"')
    bridge = Configured(lab, "bridge", disk("v", 'ram = "1M"') + file_disk("a") + far)
    guests = [guest_on(lab), guest_on(lab, "a.sock")]
    assert [guest.write(0, BLOCK) for guest in guests] == [OK, OK]
    said = bridge.reload(disk("v", 'address = "shm:t.sock"') + file_disk("far")
                         + disk("a", 'file = "other.img"', 'size = "1M"'))
    assert "nothing changed" in said and said.count("the volume or transport of disk") == 3
    assert not lab.path("far.img").exists() and not lab.path("other.img").exists()

    said = bridge.reload(disk("v", 'ram = "2M"', 'serial = "new"') + far
                         + file_disk("a", "block-size = 4096"))
    assert "run `farblock resize vhost:v.sock 2097152`" in said
    assert "changed disk v.sock (serial" in said and "until a restart: volume a.sock" in said
    assert [guest.read(0, 4096) for guest in guests] == [BLOCK, BLOCK]
