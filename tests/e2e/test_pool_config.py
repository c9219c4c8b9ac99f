"""--pool and [pool], --check, and what a reload does to a pool."""

from folder_rig import FolderTarget
from harness import KIB, Lab, eventually

SIZE = 64 * KIB


def test_a_mistake_in_a_pool_s_settings_gets_its_remedy(lab):
    lab.path("pool").mkdir()
    for spec, words in [
        ("pool", "write dir:PATH or rbd:POOL"),
        ("rbd:a/b/c", "rbd:POOL/NAMESPACE"),
        ("dir:pool,manager=a", "they are managers, readers"),
        ("dir:pool,managers=a,b", "join keys with +"),
        ("dir:pool,managers=", "managers=KEY+KEY"),
        ("dir:pool,managers=admin", "no key has that name"),
        ("dir:pool,direct=no", "with no value"),
        ("dir:pool,user=a", "for rbd: pools only"),
        ("rbd:p,direct", "for dir: pools only"),
    ]:
        assert words in lab.run("target", "--pool", spec, "--check", status=2).stderr
    for table, words in [
        ('dir = "pool"\nrbd = "p"', "t.toml:1: pool: give a pool exactly one"),
        ('dir = "dir:pool"', "t.toml:2: dir: leave out"),
        ('dir = "pool"\nblock-size = 100', "t.toml:3: block-size"),
    ]:
        lab.path("t.toml").write_text(f"[pool]\n{table}\n")
        assert words in lab.run("target", "--config", "t.toml", "--check", status=2).stderr

    lab.run("target", "--pool", "dir:pool,block-size=4K,direct,iops=10,bandwidth=1MiB", "--check")
    assert not any(lab.path("pool").iterdir()) and not lab.state_folder.exists()
    assert "no folder" in lab.run("target", "--pool", "dir:none", "--check", status=1).stderr
    start = ("target", "--listen", "tcp://127.0.0.1:0", "--pool")
    assert "no folder" in lab.run(*start, "dir:none", status=1).stderr
    assert "state folder; give" in lab.run(*start, f"dir:{lab.state_folder}", status=1).stderr


class ConfiguredPool(FolderTarget):
    HEAD = 'listen = "tcp://127.0.0.1:0"\nkey-file = ["admin.key", "alice.key"]\n'

    def __init__(self, lab: Lab, text: str) -> None:
        self.admin, self.alice = lab.key("admin"), lab.key("alice")
        lab.path("t.toml").write_text(self.HEAD + text)
        super().__init__(lab, "--config", "t.toml")

    def reload(self, text: str | None = None, status: int = 0) -> str:
        if text is not None:
            self.lab.path("t.toml").write_text(self.HEAD + text)
        done = self.lab.run("reload", status=status)
        return str(done.stdout + done.stderr)


def test_a_reload_applies_managers_and_defaults_but_no_other_folder(lab):
    table = '[pool]\ndir = "pool"\n'
    pool = ConfiguredPool(lab, table + 'managers = "admin"')
    lab.random_file("pool/copied", SIZE)
    assert not pool.volumes(*pool.alice)

    said = pool.reload(table + 'readers = "alice"\niops = 70')
    assert "changed the pool's managers, changed the pool's defaults" in said
    assert pool.volumes(*pool.alice)["copied"]["read_only"]
    assert pool.status()["volumes"][0]["limits"]["iops"] == 70
    assert "may not manage" in pool.refusal("delete", "copied", *pool.admin)

    # A configured volume takes its file from the pool, and gives it back.
    table += 'readers = "alice"\n'
    volume = '[[volume]]\nname = "own"\nfile = "pool/copied"\nwriters = "admin"\n'
    assert "the pool no longer has copied" in pool.reload(table + volume)
    assert not pool.volumes(*pool.alice)
    assert "the pool now has copied" in pool.reload(table)

    reader = lab.spawn("bench", pool.at("copied"), "--depth", 1, "--seconds", 600, *pool.alice)
    assert eventually(lambda: pool.status()["volumes"][0]["sessions"])
    volume = '[[volume]]\nname = "copied"\nram = "1MiB"\nwriters = "admin"\n'
    assert "would cut off the clients" in pool.reload(table + volume, status=1)
    reader.kill()
    lab.run("reload", "--force")
    assert "hides the pool's volume" in pool.process.log() and not pool.volumes(*pool.alice)

    said = pool.reload('[pool]\ndir = "other"\nmanagers = "alice"\nwriters = "alice"')
    assert "unchanged until a restart: pool" in said
    assert pool.volumes(*pool.alice)["copied"]["read_only"]
    assert "may not manage" in pool.refusal("delete", "copied", *pool.alice)


def test_an_edited_settings_file_is_applied_and_a_damaged_one_closes_its_volume(lab):
    pool = ConfiguredPool(lab, '[pool]\ndir = "pool"\nmanagers = "admin"\nwriters = "alice"')
    pool.do("create", "v", "--size", SIZE, "--writers", "admin", *pool.admin)
    path = pool.settings("v")
    good = path.read_text()

    edited = f"# Slower.\n{good}readers = 'alice'\niops = 50\nbandwidth = \"2 MiB\""
    path.write_text(edited, encoding="utf-8-sig", newline="\r\n")
    assert "applied the settings of v" in pool.reload()
    assert pool.do("info", "v", *pool.alice)["read_only"]
    limits = pool.status()["volumes"][0]["limits"]
    assert (limits["iops"], limits["bytes_per_second"]) == (50, 2048 * KIB)

    for text, words in [
        (b"", "holds no setting"),
        (good.encode("utf-16"), "UTF-16"),
        (good.encode()[:-9], "line 4"),
        (good.replace("writers", "writer").encode(), "the nearest valid one is writers"),
        (good.replace("512", "500").encode(), "line 2: block-size"),
        (f"{good}snapshot = true".encode(), "needs read-only"),
        (b"a." * 30000, "too many dots"),
    ]:
        path.write_bytes(text)
        assert words in pool.reload(status=1)
    path.write_text(good + "iops = fast")
    assert ".farblock/v: line 5" in lab.run("target", *pool.flags, "--check", status=1).stderr
    pool.restart()
    assert "volume v is not served" in pool.process.log()
    for key in (pool.admin, pool.alice):
        pool.refusal("info", "v", *key)

    # Settings that an operator writes for a copied file replace the defaults.
    path.write_text(good)
    lab.random_file("pool/copied", SIZE)
    pool.settings("copied").write_text('readers = ["alice"]')
    pool.reload()
    assert not pool.do("info", "v", *pool.admin)["read_only"]
    assert pool.do("info", "copied", *pool.alice)["read_only"]
    lab.path("pool/copied").unlink()
    lab.random_file("pool/copied", SIZE)
    assert "copied" not in pool.volumes(*pool.alice)
    pool.settings("copied").unlink()
    assert not pool.volumes(*pool.alice)["copied"]["read_only"]


def test_a_reload_needs_no_configuration_file_and_a_slip_cuts_off_no_client(lab):
    pool = FolderTarget(lab)
    pool.do("create", "v", "--size", SIZE)
    lab.spawn("bench", pool.at("v"), "--depth", 1, "--seconds", 600)
    assert eventually(lambda: pool.status()["volumes"][0]["sessions"])
    good = pool.settings("v").read_text()
    pool.settings("v").write_text(good + "iops = 50")
    assert "applied the settings of v" in lab.run("reload").stdout
    pool.settings("v").write_text(good + "iops = fast")
    assert "line 4" in lab.run("reload", pool.process.pid, status=1).stdout
    (volume,) = pool.status()["volumes"]
    assert volume["sessions"] and volume["limits"]["iops"] == 50
    assert pool.do("info", "v")["size_bytes"] == SIZE
