"""The manual's links, and the messages and tests that it names, lead to things that exist."""

import re

from harness import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def prose(text: str) -> str:
    return re.sub(r"^```.*?^```$", "", text, flags=re.M | re.S)


def anchors(text: str) -> set[str]:
    headings = re.findall(r"^#+ (.*)", prose(text), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def text_of(*patterns: str) -> str:
    return "\n".join(path.read_text() for pattern in patterns for path in ROOT.glob(pattern))


def test_every_link_leads_to_a_file_and_a_heading() -> None:
    links = [(page, link) for page in PAGES
             for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page.read_text()))]
    assert len(links) > 100
    broken = []
    for page, link in links:
        name, _, anchor = link.partition("#")
        path = page.parent / name if name else page
        if not path.exists() or (anchor and anchor not in anchors(path.read_text())):
            broken.append(f"{page.name}: {link}")
    assert not broken


def test_the_messages_of_the_troubleshooting_page_are_in_the_source() -> None:
    # Joins the string literals that continue on the next line.
    source = re.sub(r'"\s*\n\s*"', "", text_of("src/**/*.cpp"))
    page = prose((ROOT / "docs/troubleshooting.md").read_text())
    messages = re.findall(r"(?:^\| |logs |log says )`(?!farblock )([^`]+)`(?! is )", page, re.M)
    assert len(messages) > 40
    patterns = {text: r"\{[^}]*\}".join(map(re.escape, text.split("…"))) for text in messages}
    assert not [text for text, pattern in patterns.items() if not re.search(pattern, source)]


def test_the_tests_that_the_guarantees_name_exist() -> None:
    tests = text_of("tests/*/*.cpp", "tests/e2e/*.py")
    known = set(re.findall(r"^def (test_\w+)", tests, re.M))
    known |= {".".join(name) for name in re.findall(r"^TEST\w*\(\s*(\w+),\s*(\w+)", tests, re.M)}
    named = set(re.findall(r"`(test_\w+|[A-Z]\w+\.\w+_\w+)`", text_of("docs/guarantees.md")))
    assert len(named) > 50
    assert not named - known
