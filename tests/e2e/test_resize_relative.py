"""`farblock resize ADDRESS +SIZE`."""

from harness import MIB, Lab


def test_a_size_with_a_plus_is_added(lab: Lab) -> None:
    address = lab.target("--volume", "v=file:v.img,size=1MiB").address
    assert "1074790400 bytes" in lab.run("resize", address, "+1G").stdout
    lab.run("resize", f"{address}/v", "+512")
    assert lab.json("info", address)["size_bytes"] == 1025 * MIB + 512


def test_a_wrong_one_changes_nothing(lab: Lab) -> None:
    address = lab.target("--volume", "a=ram:1MiB", "--volume", "b=ram:2MiB").address
    assert "/VOLUME" in lab.run("resize", address, "+1M", status=1).stderr
    for size, status in (("+", 2), ("++1M", 2), ("+0", 2), ("+1", 1), (f"+{2**63 - 512}", 1)):
        lab.run("resize", f"{address}/a", size, status=status)
    assert [one["size_bytes"] for one in lab.json("list", address)["volumes"]] == [MIB, 2 * MIB]
