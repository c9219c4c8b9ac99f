"""Plug-ins that do not fit the program that finds them."""

import shutil

from harness import BUILD, Lab, skip_required


def test_a_plug_in_with_another_interface_is_refused(lab: Lab) -> None:
    other = BUILD / "libfarblock-rbd.so"
    if not other.exists():
        skip_required("the rbd plug-in is not built")
    shutil.copy(BUILD / "farblock", lab.path("farblock"))
    shutil.copy(other, lab.path("libfarblock-ucx.so"))
    done = lab.run_program(lab.path("farblock"), "info", "ucx://127.0.0.1:1/v", status=1)
    assert "is of another version of farblock; restart" in done.stderr
